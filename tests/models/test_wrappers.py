"""Multimodal wrappers, mixtures of experts and folders with leftovers are exported as what was trained, and whole."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.support import needs
from tests.support.architectures import tiny_architecture
from tests.support.engines import Workbench
from tests.support.models import VOCABULARY, random_model, save_tiny_model, save_tokenizer
from tests.support.projects import Project, document
from tests.support.stages import run_stage
from tests.support.training import examples_for, inputs_for, relative_error, row, tensors_in, train_and_merge
from tunelathe.inference.agreement import agreement
from tunelathe.inference.session import Capacity
from tunelathe.inference.torch_session import torch_next_tokens
from tunelathe.models.fetch import pin_model
from tunelathe.models.load import load_model
from tunelathe.models.text_model import WRAPPERS, text_model_folder
from tunelathe.recipe.engines import Gguf, Onnx
from tunelathe.recipe.model import Model

IDS = examples_for("sft")[3][0].input_ids
SHALLOW = {"text_config.num_hidden_layers": 6}
OWN = {"gemma4": {"text_config.per_layer_config": {}}}


def wrapper(name, folder):
    tiny_architecture(name, **SHALLOW | OWN.get(name, {})).save_pretrained(folder)
    return save_tokenizer(folder)


@torch.no_grad()
def assert_scores_as_trained(training, merged, ids=IDS):
    scores = load_model(merged)(input_ids=torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    assert relative_error(scores[range(len(ids) - 1), ids[1:]], training.passes.scorer([row(ids, len(ids) - 1)])) < 1e-5


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_5", "mistral3"])
def test_only_the_text_model_changes_and_nothing_is_lost(name, method, tmp_path):
    base = wrapper(name, tmp_path / "base")
    before = tensors_in(base) | {"mtp.fc.weight": torch.ones(4, 4)}  # transformers loads no such tensor
    save_file(before, base / "model.safetensors", {"format": "pt"})
    processor = {"preprocessor_config.json": '{"size": 28}', "processor_config.json": "{}"}
    for file, content in processor.items():
        (base / file).write_text(content)
    fetched = run_stage(pin_model(Model(source=str(base)), []), {}, tmp_path)[0].outputs

    training, merged = train_and_merge(
        inputs_for(tmp_path, base, examples_for("sft")) | fetched, method=method, epochs=1
    )

    assert_scores_as_trained(training, merged)
    after = tensors_in(merged)
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert (after.keys(), bool(changed)) == (before.keys(), True)
    assert [key for key in changed if "language_model" not in key and "lm_head" not in key] == []
    assert {file: (merged / file).read_text() for file in processor} == processor


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "mistral3", "gemma4"])
def test_a_wrappers_vocabulary_grows(name, method, tmp_path):
    base = wrapper(name, tmp_path / "base")
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    added = [f"<{number}>" for number in range(tokenizer.get_vocab_size(), VOCABULARY + 1)]
    if name == "gemma4":  # it has a second table of tokens, for its layers
        problems = document("plan", Project(tmp_path, base, train={"added_tokens": added}).recipe, code=2)["problems"]
        assert "cannot take train.added_tokens" in problems[0]
        return
    tokenizer.add_tokens(added)
    tokenizer.save(str(shutil.copytree(base, tmp_path / "grown") / "tokenizer.json"))
    ids = [1, 30, VOCABULARY, 40, 2]
    inputs = inputs_for(tmp_path, base, [[row(ids, 3)]]) | {"tokenizer": tmp_path / "grown"}
    assert_scores_as_trained(*train_and_merge(inputs, method=method, added_tokens=added), ids)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_a_wrapper_is_a_reward_model(name, tmp_path):
    inputs = inputs_for(tmp_path, wrapper(name, tmp_path / "base"), examples_for("rm"))
    training, merged = train_and_merge(inputs, objective="rm", epochs=1)
    (pair,) = training.splits["train"].examples([0])
    model = load_model(merged, classifier=True)
    scores = torch.cat([model(input_ids=torch.tensor([side.input_ids[:-1]])).logits[0] for side in pair])
    assert relative_error(scores, training.passes.sides([pair])[0]) < 1e-4


@pytest.mark.parametrize("name", WRAPPERS)
@torch.no_grad()
def test_the_text_model_alone_computes_what_its_wrapper_does(name, tmp_path):
    whole = load_model(base := wrapper(name, tmp_path / "base"))
    text, ids = load_model(text_model_folder(base, tmp_path / "text")), torch.tensor([IDS])
    assert type(text).__name__.endswith("ForCausalLM")
    assert relative_error(text(input_ids=ids).logits, whole(input_ids=ids).logits) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "engine"),
    [(name, Gguf(quantization="f16")) for name in ("gemma3", "mistral3")]
    + [(name, Onnx(quantization="none")) for name in ("gemma3", "mistral3", "qwen3_5")],
)
def test_a_wrappers_text_model_is_built(name, engine, tmp_path, builder_in_this_process):
    if engine.backend == "gguf":
        needs.program("llama-server")
    base = wrapper(name, tmp_path / "base")
    assert document("plan", Project(tmp_path / "project", base, engines=[engine.model_dump()]).recipe)["ok"]
    _, merged = train_and_merge(inputs_for(tmp_path, base, examples_for("sft")))
    bench = Workbench(engine, merged, tmp_path)
    bench.build()
    with bench.session(Capacity(2, 64)) as session:
        prompts = [IDS[:3], IDS[:14]]
        assert session.generate(prompts, 4) == [session.generate([prompt], 4)[0] for prompt in prompts]
        assert len(session.timed(prompts, 2)) == 2
        actual = session.next_tokens(IDS[:8], IDS[8:])
    ours, untuned = (agreement([(torch_next_tokens(load_model(m), IDS[:8], IDS[8:]), actual)]) for m in (merged, base))
    assert ours["kl"] < 1e-4 < untuned["kl"] / 10


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen2_moe", "mixtral"])
def test_experts_are_refused_with_the_targets_that_work(name, tmp_path):
    tiny_architecture(name, num_hidden_layers=2).save_pretrained(tmp_path / "base")
    base = save_tokenizer(tmp_path / "base")
    recipe = Project(tmp_path, base, train={"lora": {"targets": ["q_proj", "up_proj", "down_proj"]}}).recipe
    (problem,) = document("plan", recipe, code=2)["problems"]
    assert "'up_proj' cannot be adapted, because it is a layer of the experts" in problem
    offered = problem.partition("These can: ")[2].partition(".")[0].split(", ")
    inputs = inputs_for(tmp_path, base, examples_for("sft"))
    assert_scores_as_trained(*train_and_merge(inputs, lora={"targets": offered}))


def test_full_training_keeps_a_routers_buffers(tmp_path):
    tiny_architecture("deepseek_v3", num_hidden_layers=4).save_pretrained(tmp_path / "base")
    base = save_tokenizer(tmp_path / "base")
    training, merged = train_and_merge(inputs_for(tmp_path, base, examples_for("sft")), method="full", epochs=1)
    assert tensors_in(merged).keys() == tensors_in(base).keys()
    assert_scores_as_trained(training, merged)


@pytest.mark.parametrize("kept", ["index", "single file", "named file"])
def test_only_the_weights_that_transformers_loads_are_used(kept, tmp_path):
    base = save_tiny_model(tmp_path / "base")
    if kept == "index":
        (base / "model.safetensors").unlink()
        random_model().save_pretrained(base, max_shard_size="300KB")
    random_model(seed=1).save_pretrained(tmp_path / "old", max_shard_size="100KB")
    for path in (tmp_path / "old").glob("model-*" if kept == "index" else "model*"):
        shutil.move(path, base)
    stale = load_file(next(base.glob("model-00001-*")))
    save_file(stale, base / "model.z.safetensors")
    if kept == "named file":
        (base / "model.safetensors").rename(base / "final.safetensors")
        config = json.loads((base / "config.json").read_text()) | {"transformers_weights": "final.safetensors"}
        (base / "config.json").write_text(json.dumps(config))
    fetched = run_stage(pin_model(Model(source=str(base)), []), {}, tmp_path)[0].outputs

    training, merged = train_and_merge(inputs_for(tmp_path, base, examples_for("sft")) | fetched)

    assert_scores_as_trained(training, merged)
    assert torch.equal(tensors_in(merged)["lm_head.weight"], random_model().lm_head.weight)
    assert len(list(merged.glob("*.safetensors"))) == (2 if kept == "index" else 1)
