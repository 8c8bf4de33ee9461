"""An exported adapter, loaded by PEFT from nothing but its own files, is the merged model."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import tunelathe
from tests.support.projects import command, document, rows, write_jsonl
from tests.support.training import relative_error
from tunelathe.files import read_json
from tunelathe.pipeline.records import find_run
from tunelathe.runs import export
from tunelathe.store.store import open_store

PAIRS = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": "number"} for row in rows(range(10, 14))]


@pytest.mark.parametrize(
    "train", [{}, {"added_tokens": [f"<t{n}>" for n in range(9)]}, {"objective": "rm"}], ids=["sft", "tokens", "rm"]
)
def test_peft_gives_the_merged_models_logits(train, project, local_runner, tiny_model, tmp_path):
    kinds = AutoPeftModelForCausalLM, AutoModelForCausalLM
    if "objective" in train:
        kinds = AutoPeftModelForSequenceClassification, AutoModelForSequenceClassification
        for name, pairs in (("train", PAIRS[5:]), ("eval", PAIRS[:5])):
            write_jsonl(project.folder / f"{name}.jsonl", pairs)
    run = project.run({"train": train | {"epochs": 1}}, until="convert")["run"]

    adapter, merged = (tunelathe.export(run, name, tmp_path / name) for name in ("adapter", "model"))

    assert read_json(adapter / "adapter_config.json")["base_model_name_or_path"] == str(tiny_model)
    ids = torch.tensor([AutoTokenizer.from_pretrained(adapter).encode("7 Is the <t8> apple")])
    adapted = kinds[0].from_pretrained(adapter, **{"num_labels": 1} if "objective" in train else {})
    expected = kinds[1].from_pretrained(merged)(ids).logits
    assert relative_error(adapted(ids).logits, expected) < 1e-5
    with adapted.disable_adapter():
        assert relative_error(adapted(ids).logits, expected) > 0.1


def test_it_names_a_hub_models_commit(project, local_runner, tmp_path, monkeypatch):
    run = project.run({"train": {"epochs": 1}}, until="finetune")["run"]
    record = find_run(open_store(), run)
    record.recipe["model"]["source"] = "org/model"
    record.pins["model"]["hub"] = {"repository": "org/model", "commit": "a" * 40, "files": []}
    monkeypatch.setattr(export, "find_run", lambda *_: record)

    config = read_json(tunelathe.export(record.run, "adapter", tmp_path / "out") / "adapter_config.json")

    assert (config["base_model_name_or_path"], config["revision"]) == ("org/model", "a" * 40)
    assert 'base_model: "org/model"' in (tmp_path / "out" / "README.md").read_text()


def test_a_second_stages_adapter_brings_its_base_along(project, local_runner, tmp_path):
    first = project.run({"train": {"epochs": 1}}, until="convert")["run"]
    document("promote", first)
    second = project.run({"model": "kinds@1", "train": {"epochs": 1}}, until="convert")["run"]

    adapter, merged = (tunelathe.export(second, name, tmp_path / name) for name in ("adapter", "model"))

    ids = torch.arange(10, 20)[None]
    expected = AutoModelForCausalLM.from_pretrained(merged)(ids).logits
    assert relative_error(AutoPeftModelForCausalLM.from_pretrained(adapter)(ids).logits, expected) < 1e-5

    shutil.unpack_archive(tunelathe.export(second, "adapter", tmp_path / "packed.tar.gz"), tmp_path)
    assert read_json(tmp_path / "packed/adapter_config.json")["base_model_name_or_path"] == "base"
    assert (tmp_path / "packed/base/model.safetensors").exists()

    for place in ("gs://bucket/out", "hf://owner/name", "out.zip"):
        refused = command("export", second, "model", place)
        assert (refused.returncode, Path(place.partition("/")[0]).exists()) == (2, False)
