"""A LoRA adapter that was trained elsewhere is a model: its base, with the adapter merged in."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import tunelathe
from tests.support.projects import document
from tests.support.training import relative_error
from tunelathe.errors import InputError
from tunelathe.files import read_json, write_json
from tunelathe.models.fetch import pin_model
from tunelathe.recipe.model import Model
from tunelathe.site.access import Access

IDS = torch.arange(10, 30)[None]


def save_adapter(folder, base, *, grow=0, **settings):
    """Returns PEFT's logits."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base)
    if grow:
        model.resize_token_embeddings(model.config.vocab_size + grow)
    settings = {"target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"} | settings
    adapted = get_peft_model(model, LoraConfig(**settings)).eval()
    with torch.no_grad():
        for weight in (each for each in adapted.parameters() if each.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder, save_embedding_layers=bool(grow))
    return adapted(IDS).logits


def imported_logits(folder):
    tunelathe.import_model(folder, "adapted")
    return tunelathe.load_model("adapted@latest")[0](IDS).logits


def rename_base(folder, name):
    path = folder / "adapter_config.json"
    write_json(path, read_json(path) | {"base_model_name_or_path": str(name)})


@pytest.fixture
def tied(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base)
    model.config.tie_word_embeddings = True
    model.lm_head.weight = model.get_input_embeddings().weight
    model.save_pretrained(base)
    return base


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True, "use_rslora": True, "rank_pattern": {"q_proj": 2}},
        {"target_modules": ["q_proj", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "grow": 8},
        {"trainable_token_indices": [11, 12]},
    ],
    ids=["plain", "variants", "tied head", "more tokens", "some tokens"],
)
def test_the_merged_model_gives_pefts_logits(tied, tmp_path, settings):
    expected = save_adapter(tmp_path / "adapter", tied, **settings)
    assert relative_error(imported_logits(tmp_path / "adapter"), expected) < 1e-5


def test_an_adapter_beside_a_model_is_applied_to_that_model(tied):
    expected = save_adapter(tied, tied)
    rename_base(tied, "/somewhere/else")
    assert relative_error(imported_logits(tied), expected) < 1e-5


def test_a_recipe_can_be_planned_on_an_adapter_whose_base_is_named_from_beside_it(project, tied, tmp_path):
    save_adapter(tmp_path / "adapter", tied)
    rename_base(tmp_path / "adapter", "base")
    assert document("plan", project.recipe, "--set", f"model={tmp_path / 'adapter'}")["ok"]


def test_a_base_that_is_missing_forbidden_or_another_is_named(tied, tmp_path):
    adapter = tmp_path / "adapter"
    save_adapter(adapter, tied)
    with pytest.raises(InputError, match=f"does not let API callers read {tied}"):
        pin_model(Model(source=str(adapter)), [], None, Access(sources=[str(adapter)], trusted=[]))

    write_json(tied / "config.json", read_json(tied / "config.json") | {"num_hidden_layers": 1})
    with pytest.raises(InputError, match="does not fit its base model"):
        imported_logits(adapter)

    rename_base(adapter, tmp_path / "gone")
    with pytest.raises(InputError, match=f"its base model, {tmp_path}/gone, cannot be used"):
        imported_logits(adapter)
