"""Several CPU processes under gloo."""

import contextlib
import itertools
import json
import sys
import textwrap
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.support.cluster import alive, eventually
from tests.support.models import random_model, save_tiny_model, save_tokenizer
from tests.support.needs import ROOT
from tests.support.training import (
    examples_for,
    flat_weights,
    inputs_for,
    relative_error,
    tensors_in,
    train,
    training_for,
)
from tests.train.gradient_rank import gradient_after_one_step
from tests.train.test_resume import EIGHT_STEPS, Died, die, with_checkpoints
from tunelathe.models.folder import shards_in
from tunelathe.process import run_program
from tunelathe.train.launch import torchrun_command, torchrun_environment

pytestmark = pytest.mark.slow


def test_ddp_and_fsdp_give_the_one_process_gradient(tiny_model, tmp_path):
    kinds = [("sft", "lora"), ("sft", "full"), ("dpo", "lora"), ("kto", "lora"), ("rm", "full")]
    cases = [
        {
            "inputs": inputs_for(tmp_path, tiny_model, examples_for(objective)),
            "settings": {"objective": objective, "method": method, "sharding": sharding},
            "numbers": numbers,
        }
        # The second is a last step with fewer rows than processes.
        for (objective, method), sharding, numbers in itertools.product(kinds, ["ddp", "fsdp"], [[0, 1, 2, 5, 6], [3]])
    ]
    falcon = inputs_for(tmp_path, save_tiny_model(tmp_path / "falcon", "falcon"), examples_for("sft"))
    cases.append({"inputs": falcon, "settings": {"sharding": "fsdp"}, "numbers": [0, 1]})  # its self-check raises
    # Its weights are stored narrower than they are trained, and it has a buffer that bfloat16 would round.
    random_model("gemma", head_dim=16, hidden_size=72).bfloat16().save_pretrained(tmp_path / "gemma")
    gemma = inputs_for(tmp_path, save_tokenizer(tmp_path / "gemma"), examples_for("sft"))
    for method, sharding in itertools.product(["lora", "full"], ["ddp", "fsdp"]):
        cases.append({"inputs": gemma, "settings": {"method": method, "sharding": sharding}, "numbers": [0, 1]})
    (tmp_path / "cases.json").write_text(json.dumps(cases, default=str))

    command = [*torchrun_command(2), "-m", "tests.train.gradient_rank", tmp_path]
    run_program(command, timeout=600, env=torchrun_environment(2), cwd=ROOT)

    for index, case in enumerate(cases):
        expected = gradient_after_one_step(training_for(case["inputs"], **case["settings"]), case["numbers"])
        actual = load_file(tmp_path / f"{index}.safetensors")
        errors = {name: relative_error(actual[name], expected[name]) for name in expected}
        assert max(errors.values()) < 1e-5, (case["settings"], case["numbers"], errors)


@pytest.mark.skipif(sys.platform != "linux", reason="It pins processes to a core.")
def test_processes_that_have_trained_never_hang_on_their_way_out(tmp_path):
    command = [sys.executable, "-m", "tests.train.leaving_rank", tmp_path]
    run_program(command, timeout=600, env=torchrun_environment(2), cwd=ROOT)


def test_fsdp_saves_and_resumes(tiny_model, tmp_path):
    inputs = inputs_for(tmp_path, tiny_model, examples_for("sft"))
    settings = EIGHT_STEPS | {"method": "full", "sharding": "fsdp", "processes": 2, "learning_rate": 1e-3}
    started = []

    def note_ranks_and_die():
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):  # another test's, which has ended
                started.extend([child] if "tunelathe.train.rank" in child.cmdline() else [])
        raise Died

    with pytest.raises(Died):
        train(inputs, with_checkpoints(at_step=5, then=note_ranks_and_die), checkpoint_steps=4, **settings)
    assert started
    eventually(lambda: not alive(started), 30)

    metrics, folder = train(inputs, with_checkpoints(), **settings)

    assert metrics["resumed_from_step"] == 4
    assert torch.equal(flat_weights(folder), flat_weights(train(inputs, **settings)[1]))
    assert metrics["losses"] == pytest.approx(train(inputs, **settings | {"processes": 1})[0]["losses"], rel=1e-4)


def in_every_rank(code, folder, monkeypatch):
    (folder / "sitecustomize.py").write_text(f'import os\nif "RANK" in os.environ:\n{textwrap.indent(code, "    ")}')
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")


SMALL_PIECES = """
import tunelathe.train.model
tunelathe.train.model._PIECE_ELEMENTS = 1
"""


@pytest.mark.long
def test_a_checkpoint_in_shards_resumes_on_other_numbers_of_processes(tmp_path, monkeypatch):
    """With experts, which a checkpoint stores otherwise than the model, and a reward head, which has only one row."""
    in_every_rank(SMALL_PIECES, tmp_path, monkeypatch)
    base = save_tiny_model(tmp_path / "base", "mixtral", num_local_experts=2, num_experts_per_tok=2)
    pairs = examples_for("rm")
    swapped = [[replace(bad, desirable=True), replace(good, desirable=False)] for good, bad in pairs]
    inputs = inputs_for(tmp_path, base, pairs, swapped)  # so the best weights are early ones
    settings = EIGHT_STEPS | {"objective": "rm", "method": "full", "sharding": "fsdp", "learning_rate": 1e-4}
    settings |= {"eval_steps": 1, "keep_best": True, "checkpoint_steps": 3}
    expected, whole = train(inputs, **settings)

    for processes, step in ((3, 4), (2, 7)):
        with pytest.raises(Died):
            train(inputs, with_checkpoints(at_step=step, then=die), processes=processes, **settings)
    assert with_checkpoints()["checkpoints"].load(tmp_path / "last")
    assert len(list((tmp_path / "last").glob("state-*"))) == 2

    for processes in (2, 1):
        metrics, folder = train(inputs, with_checkpoints(), processes=processes, **settings)
        assert (metrics["resumed_from_step"], metrics["kept_step"]) == (6, expected["kept_step"])
        assert metrics["losses"] == pytest.approx(expected["losses"], rel=1e-4)
        assert len(shards_in(folder)) > 1 or processes == 1
        assert tensors_in(folder).keys() == tensors_in(whole).keys()
        assert relative_error(flat_weights(folder), flat_weights(whole)) < 1e-5
    assert expected["kept_step"] < 3


MIXED_PRECISION = """
import torch

def check(module, inputs):
    assert not isinstance(module, torch.nn.Linear) or module.weight.dtype == torch.bfloat16

torch.nn.modules.module.register_module_forward_pre_hook(check)
"""


def test_shards_are_kept_in_float32_and_gathered_in_bfloat16(tiny_model, tmp_path, monkeypatch):
    in_every_rank(MIXED_PRECISION, tmp_path, monkeypatch)
    inputs = inputs_for(tmp_path, tiny_model, examples_for("sft"))
    settings = EIGHT_STEPS | {"method": "full", "sharding": "fsdp", "learning_rate": 1e-3}

    metrics, folder = train(inputs, processes=2, dtype="bfloat16", **settings)

    assert metrics["notices"] == []
    assert {tensor.dtype for tensor in tensors_in(folder).values()} == {torch.float32}
    assert metrics["losses"] == pytest.approx(train(inputs, **settings)[0]["losses"], rel=0.01)


OUT_OF_MEMORY = """
if os.environ["RANK"] == "1":
    import torch
    from tunelathe.train.passes import Passes

    gradient = Passes.gradient

    def cramped(passes, *arguments):
        if passes.budget > 400:
            raise torch.OutOfMemoryError
        return gradient(passes, *arguments)

    Passes.gradient = cramped
"""


@pytest.mark.long
def test_all_processes_restart_smaller_when_one_runs_out_of_memory(tiny_model, tmp_path, monkeypatch):
    in_every_rank(OUT_OF_MEMORY, tmp_path, monkeypatch)
    inputs, lines = inputs_for(tmp_path, tiny_model, examples_for("sft")), []

    metrics, _ = train(inputs, {"log": lines.append}, processes=2, **EIGHT_STEPS)

    assert sum("all start again" in line for line in lines) == 1
    assert metrics["losses"] == pytest.approx(train(inputs, **EIGHT_STEPS)[0]["losses"], rel=1e-4)
