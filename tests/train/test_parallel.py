"""Two CPU processes under gloo."""

import contextlib
import itertools
import json

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.support.cluster import alive, eventually
from tests.support.models import save_tiny_model
from tests.support.needs import ROOT
from tests.support.training import examples_for, flat_weights, inputs_for, relative_error, train, training_for
from tests.train.gradient_rank import gradient_after_one_step
from tests.train.test_resume import EIGHT_STEPS, Died, with_checkpoints
from tunelathe.process import run_program
from tunelathe.train.distributed.launch import torchrun_command, torchrun_environment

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
    (tmp_path / "cases.json").write_text(json.dumps(cases, default=str))

    command = [*torchrun_command(2), "-m", "tests.train.gradient_rank", tmp_path]
    run_program(command, timeout=600, env=torchrun_environment(2), cwd=ROOT)

    for index, case in enumerate(cases):
        expected = gradient_after_one_step(training_for(case["inputs"], **case["settings"]), case["numbers"])
        actual = load_file(tmp_path / f"{index}.safetensors")
        errors = {name: relative_error(actual[name], expected[name]) for name in expected}
        assert max(errors.values()) < 1e-5, (case["settings"], case["numbers"], errors)


def test_fsdp_saves_and_resumes(tiny_model, tmp_path):
    inputs = inputs_for(tmp_path, tiny_model, examples_for("sft"))
    settings = EIGHT_STEPS | {"method": "full", "sharding": "fsdp", "processes": 2, "learning_rate": 1e-3}
    started = []

    def die():
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):  # another test's, which has ended
                started.extend([child] if "tunelathe.train.distributed.rank" in child.cmdline() else [])
        raise Died

    with pytest.raises(Died):
        train(inputs, with_checkpoints(at_step=5, then=die), checkpoint_steps=4, **settings)
    assert started
    eventually(lambda: not alive(started), 30)

    metrics, folder = train(inputs, with_checkpoints(), **settings)

    assert metrics["resumed_from_step"] == 4
    assert torch.equal(flat_weights(folder), flat_weights(train(inputs, **settings)[1]))
    assert metrics["losses"] == pytest.approx(train(inputs, **settings | {"processes": 1})[0]["losses"], rel=1e-4)


OUT_OF_MEMORY = """
import os
if os.environ.get("RANK") == "1":
    import torch
    from tunelathe.train.passes import Passes

    gradient = Passes.gradient

    def cramped(passes, *arguments):
        if passes.budget > 400:
            raise torch.OutOfMemoryError
        return gradient(passes, *arguments)

    Passes.gradient = cramped
"""


def test_all_processes_restart_smaller_when_one_runs_out_of_memory(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(OUT_OF_MEMORY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    inputs, lines = inputs_for(tmp_path, tiny_model, examples_for("sft")), []

    metrics, _ = train(inputs, {"log": lines.append}, processes=2, **EIGHT_STEPS)

    assert sum("all start again" in line for line in lines) == 1
    assert metrics["losses"] == pytest.approx(train(inputs, **EIGHT_STEPS)[0]["losses"], rel=1e-4)
