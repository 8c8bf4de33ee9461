import json
import signal
import subprocess
import sys

import pytest
import torch

from tests.support.cluster import eventually
from tests.support.projects import steps
from tests.support.training import examples_for, flat_weights, inputs_for, train
from tunelathe.errors import TransientError
from tunelathe.files import read_json
from tunelathe.models.folder import FACTS
from tunelathe.pipeline.execute import Request, execute
from tunelathe.recipe.train import Train
from tunelathe.store.checkpoints import StoredCheckpoints
from tunelathe.store.store import open_store
from tunelathe.train import precision
from tunelathe.work.kinds import Finetune

EIGHT_STEPS = {"epochs": 3, "batch_size": 3, "max_steps": 8, "learning_rate": 1e-2, "warmup": 2}


class Died(BaseException):
    pass


def with_checkpoints(store=None, at_step=None, then=None):
    def progress(event):
        if (event.unit, event.done) == ("step", at_step):
            then()

    notices = []
    return {
        "checkpoints": StoredCheckpoints(open_store(store), "key", notices),
        "progress": progress,
        "notices": notices,
    }


def die():
    raise Died


@pytest.mark.parametrize(("objective", "method"), [("sft", "lora"), ("kto", "lora"), ("dpo", "full"), ("rm", "lora")])
def test_four_steps_and_four_more_give_the_weights_of_eight(objective, method, tiny_model, tmp_path):
    inputs = inputs_for(tmp_path, tiny_model, examples_for(objective), examples_for(objective, 10)[7:])
    settings = EIGHT_STEPS | {
        "objective": objective,
        "method": method,
        "eval_steps": 2,
        "keep_best": objective == "dpo",
    }
    expected, wanted = train(inputs, **settings)
    with pytest.raises(Died):
        train(inputs, with_checkpoints(at_step=5, then=die), checkpoint_steps=4, **settings)

    metrics, folder = train(inputs, with_checkpoints(), **settings)

    assert metrics["resumed_from_step"] == 4
    for name in ("losses", "evaluations", "tokens", "computed_tokens"):
        assert metrics[name] == expected[name]
    assert torch.equal(flat_weights(folder), flat_weights(wanted))


@pytest.mark.parametrize("began_with", ["bfloat16", "float32"])
def test_it_keeps_its_type_on_another_processor(began_with, tiny_model, tmp_path, monkeypatch):
    inputs = inputs_for(tmp_path, tiny_model, examples_for("sft"))
    monkeypatch.setattr(precision, "_NARROWEST", 1)
    monkeypatch.setattr(precision, "cpu_has_bfloat16", lambda: began_with == "bfloat16")
    expected, wanted = train(inputs, dtype=began_with, **EIGHT_STEPS)
    with pytest.raises(Died):
        train(inputs, with_checkpoints(at_step=5, then=die), checkpoint_steps=4, **EIGHT_STEPS)
    monkeypatch.setattr(precision, "cpu_has_bfloat16", lambda: began_with != "bfloat16")

    metrics, folder = train(inputs, with_checkpoints(), **EIGHT_STEPS)

    assert (metrics["resumed_from_step"], metrics["cpu_dtype"]) == (4, began_with)
    assert metrics["losses"] == expected["losses"]
    assert torch.equal(flat_weights(folder), flat_weights(wanted))
    assert any("emulate" in notice for notice in metrics["notices"]) == (began_with == "bfloat16")
    assert read_json(folder / FACTS)["dtype"] == "float32"  # the merged model is not rounded


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tiny_model, tmp_path, store_url):
    inputs = inputs_for(tmp_path, tiny_model, examples_for("sft"))
    with pytest.raises(Died):
        train(inputs, with_checkpoints(store_url, 7, die), checkpoint_steps=2, **EIGHT_STEPS)
    storage = open_store(store_url).storage
    names = storage.names("checkpoints/key")
    assert {int(name[:12]) for name in names} == {4, 6}
    storage.write(f"checkpoints/key/{names[-1]}", storage.read(f"checkpoints/key/{names[-1]}")[:-1] + b"?")

    metrics, folder = train(inputs, with_checkpoints(store_url), **EIGHT_STEPS)

    assert (metrics["resumed_from_step"], metrics["notices"]) == (
        4,
        ["The checkpoint of step 6 was damaged, and was passed over."],
    )
    assert torch.equal(flat_weights(folder), flat_weights(train(inputs, **EIGHT_STEPS)[1]))


def test_sigterm_saves_a_checkpoint_and_is_then_delivered(tiny_model, tmp_path):
    inputs, delivered = inputs_for(tmp_path, tiny_model, examples_for("sft")), []
    before = signal.signal(signal.SIGTERM, lambda *_: delivered.append(open_store().storage.names("checkpoints/key")))
    try:
        with pytest.raises(TransientError):
            train(inputs, with_checkpoints(at_step=2, then=lambda: signal.raise_signal(signal.SIGTERM)), **EIGHT_STEPS)
    finally:
        signal.signal(signal.SIGTERM, before)

    assert [bool(names) for names in delivered] == [True]
    assert train(inputs, with_checkpoints(), **EIGHT_STEPS)[0]["resumed_from_step"] == 3


def test_the_same_command_after_sigkill_ends_with_the_same_bits(project, prefect, home, tmp_path):
    settings = {"train.epochs": 30, "train.checkpoint_steps": 25}
    command = [sys.executable, "-P", "-m", "tunelathe", "run", project.recipe, "--until", "convert", "--json"]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as killed:
        try:
            eventually(lambda: any("." not in path.name for path in home.glob("store/checkpoints/*/*")), pause=0.02)
        finally:
            killed.kill()
    other_data = project.run(settings | {"data.train": "eval.jsonl"}, until="finetune")
    assert steps(other_data)["adapter"]["metrics"]["resumed_from_step"] == 0

    resumed = steps(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))

    assert 0 < resumed["adapter"]["metrics"]["resumed_from_step"] < 300
    whole = steps(project.run({"train.epochs": 30}, until="convert", store=tmp_path / "other"))
    assert resumed["model"]["outputs"] == whole["model"]["outputs"]
    assert not list(home.glob("store/checkpoints/*/*"))


def test_a_rerun_starts_afresh_and_its_own_retry_continues(tiny_model, tmp_path):
    store = open_store()
    inputs = {
        name: store.blobs.put_folder(path)
        for name, path in inputs_for(tmp_path, tiny_model, examples_for("sft")).items()
    }
    work = Finetune(train=Train(epochs=8, checkpoint_steps=2))

    def attempt(run, rerun, dies_at=None):
        def progress(event):
            if (event.unit, event.done) == ("step", dies_at):
                die()

        return execute(Request(work, inputs, rerun, run=run), store, progress).metrics["resumed_from_step"]

    for run, rerun, step in (("first", False, 7), ("second", True, 3)):
        with pytest.raises(Died):
            attempt(run, rerun, step)
    assert attempt("second", True) == 2
