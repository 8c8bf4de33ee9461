"""Passes that are replayed as CUDA graphs give the bits of those that are not."""

import importlib.util

import pytest
import torch

from tests.support.families import rope
from tests.support.models import save_tiny_model
from tests.support.training import disturb, inputs_for, noise, row, training_for
from tunelathe.train.distributed.parallel import World
from tunelathe.train.kernels import graphs

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

WIDE = {"hidden_size": 256, "head_dim": 64, "max_position_embeddings": 1024, "initializer_range": 0.02}
EXAMPLES = [[row(noise(0, 30) + noise(n + 1, 20 + n * 37 % 200), 10)] for n in range(48)]
NEEDS_BITSANDBYTES = pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs bitsandbytes")


def training_of(folder, model_type="llama", config=None, examples=EXAMPLES, **settings):
    model = save_tiny_model(folder / "model", model_type, **WIDE | (config or {}))
    settings = {"epochs": 3, "batch_size": 6, "learning_rate": 1e-3} | settings
    training = training_for(inputs_for(folder, model, examples), World(torch.device("cuda")), **settings)
    assert training.notices == []
    disturb(training.passes.scorer)
    return training


def outcome(training):
    losses = training.run()["losses"]
    return losses, torch.cat([weight.flatten() for weight in training.state.parameters.values()]).tolist()


@pytest.mark.parametrize(
    ("model_type", "config", "method", "budget"),
    [
        ("llama", {}, "lora", 4096),
        ("llama", {}, "lora", 300),  # so that a step's gradient is the sum of several replays
        ("gemma2", {"sliding_window": 60}, "lora", 4096),
        pytest.param("llama", {}, "qlora", 4096, marks=NEEDS_BITSANDBYTES),
    ],
)
def test_replays_end_with_the_same_weights(model_type, config, method, budget, tmp_path):
    plain, replayed = (training_of(tmp_path / name, model_type, config, method=method) for name in "ab")
    plain.passes.budget = replayed.passes.budget = budget
    plain.passes.scorer.graphs = None

    assert outcome(replayed) == outcome(plain)
    assert replayed.passes.scorer.graphs.recordings


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", rope("dynamic", factor=2.0)),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
        ("llama", {"eos_token_id": 0}),  # which has the embeddings of the template's tokens trained
    ],
)
def test_a_model_trains_whether_or_not_it_can_be_recorded(model_type, config, tmp_path):
    examples = [[row([*sequence.input_ids, 2], 10)] for (sequence,) in EXAMPLES]
    model = save_tiny_model(tmp_path / "model", model_type, **WIDE | config)
    training = training_for(
        inputs_for(tmp_path, model, examples), World(torch.device("cuda")), epochs=6, batch_size=6, learning_rate=2e-3
    )

    losses = training.run()["losses"]

    assert losses[-1] < losses[0] - 0.1


def test_running_out_of_memory_while_recording_changes_nothing(tmp_path, monkeypatch):
    plain, failing = (training_of(tmp_path / name) for name in "ab")
    plain.passes.scorer.graphs = None
    monkeypatch.setattr(graphs.torch.func, "functional_call", lambda *_, **__: torch.empty(2**40, device="cuda"))

    assert outcome(failing) == outcome(plain)
    assert failing.passes.scorer.graphs is None
