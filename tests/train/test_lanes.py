import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.models import save_tiny_model
from tests.support.training import disturb, examples_for, inputs_for, noise, relative_error, row, training_for
from tunelathe.train import memory, passes
from tunelathe.train.batching import micro_batches
from tunelathe.train.lanes import Lanes, share_out

ALL = list(range(8))


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def in_lanes(monkeypatch):
    """Short rows go in lanes too. Gives the shares that have run."""
    used, run = [], Lanes.run
    monkeypatch.setattr(passes, "share_out", lambda *_: ([[0, 1], [2], [3]], [[4], [5, 6, 7]]))
    monkeypatch.setattr(Lanes, "run", lambda self, work, shares: used.append(shares) or run(self, work, shares))
    return used


def gradient(training):
    training.passes.scorer.zero_grad()
    loss = training.passes.gradient(training.splits["train"], ALL)
    return loss, torch.cat([parameter.grad.flatten() for parameter in training.state.parameters.values()])


@pytest.mark.parametrize("objective", ["pt", "sft", "rm", "kto", "dpo"])
def test_lanes_give_the_same_gradient_and_repeat_it_bit_for_bit(objective, tmp_path, tiny_model, in_lanes):
    training = training_for(inputs_for(tmp_path, tiny_model, examples_for(objective, 8)), objective=objective)
    if objective in ("kto", "dpo"):
        training.passes.note_reference(training.splits["train"], ALL)
    if objective == "dpo":
        assert gradient(training)[0] == pytest.approx(math.log(2), abs=1e-6)
    disturb(training.passes.scorer)
    in_lanes.clear()

    loss, found = gradient(training)
    assert in_lanes
    assert all(torch.equal(gradient(training)[1], found) for _ in range(3))

    training.passes.lanes = None
    expected_loss, expected = gradient(training)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert relative_error(found, expected) < 1e-4


def test_lanes_are_left_once_memory_has_run_short(tmp_path, tiny_model, in_lanes):
    training = training_for(inputs_for(tmp_path, tiny_model, examples_for("sft", 8)))
    training.passes.budget = memory.MOST_TOKENS["cpu"] // 2
    gradient(training)
    assert training.passes.lanes
    assert not in_lanes


def test_a_model_that_changes_its_rope_as_it_runs_has_no_lanes(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    model = save_tiny_model(tmp_path / "model", rope_parameters=rope)
    assert training_for(inputs_for(tmp_path, model, examples_for("sft"))).passes.lanes is None


def test_only_the_lanes_get_fewer_threads():
    assert Lanes().run(lambda _: torch.get_num_threads(), ([], [])) == [1, 1]
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2


@pytest.mark.parametrize(
    ("prefix", "lengths", "expected"),
    [
        (0, [300, 280, 260, 240, 220, 200], True),
        (0, [60] * 8, False),  # one micro-batch holds them all
        (0, [600] * 4, False),  # two at once would take twice the memory
        (0, [300] * 3, False),  # one lane would idle
        (250, [60] * 8, False),  # each would compute the prefix again
    ],
)
def test_when_lanes_are_worth_it(prefix, lengths, expected):
    examples = [[row(noise(0, prefix) + noise(seed, length))] for seed, length in enumerate(lengths, 1)]
    shares = share_out(examples, micro_batches(examples, 640, trees=True)[0], 640)
    assert bool(shares) == expected
    if shares:
        assert [sum(lengths[index] for group in lane for index in group) for lane in shares] == [760, 740]
        assert sorted(index for lane in shares for group in lane for index in group) == list(range(len(lengths)))
