import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import save_tiny_model
from tests.support.training import (
    examples_for,
    flat_weights,
    inputs_for,
    noise,
    relative_error,
    row,
    train,
    training_for,
)
from tunelathe.errors import TunelatheError
from tunelathe.recipe.train import Train
from tunelathe.train import memory
from tunelathe.train.batching import micro_batches
from tunelathe.train.loop import learning_rate
from tunelathe.train.scorer import Scorer
from tunelathe.train.tree import build_tree


@pytest.fixture
def inputs(tmp_path, tiny_model):
    return inputs_for(tmp_path, tiny_model, examples_for("sft"), examples_for("sft", 12)[7:])


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "constant", "warmup": 3}, [0.25, 0.5, 0.75, 1]),
        ({"schedule": "cosine", "warmup": 0.25}, [0.5, 1, 0.75, 0.25]),
    ],
)
def test_schedules(settings, rates):
    assert [learning_rate(Train(learning_rate=1, **settings), step, 4) for step in range(4)] == pytest.approx(rates)


def test_max_steps_and_token_counts(inputs):
    metrics, _ = train(inputs, epochs=9, batch_size=4, max_steps=2)
    assert len(metrics["losses"]) == 2
    assert metrics["tokens"] == sum(len(example[0].input_ids) for example in examples_for("sft"))
    assert metrics["computed_tokens"] == metrics["tokens"] - 7 - 5 * 7  # no last tokens, and the prefix once a step


def test_weight_decay_and_clipping_take_effect(inputs):
    def weights(**settings):
        return flat_weights(train(inputs, epochs=3, learning_rate=1e-2, **settings)[1])

    assert weights(weight_decay=5).norm() < 0.95 * weights().norm()
    assert relative_error(weights(max_grad_norm=1e-9), weights(max_grad_norm=None)) > 0.1


def test_early_stopping_keeps_the_best_weights(inputs):
    settings = {"epochs": 40, "learning_rate": 1e-2, "schedule": "constant"}

    metrics, best = train(inputs, early_stopping=2, keep_best=True, **settings)

    losses = [evaluation["loss"] for evaluation in metrics["evaluations"]]
    assert len(metrics["losses"]) == len(losses) == metrics["kept_step"] + 2 < 40
    assert losses[metrics["kept_step"] - 1] == min(losses)
    assert torch.equal(flat_weights(best), flat_weights(train(inputs, max_steps=metrics["kept_step"], **settings)[1]))


def test_running_out_of_memory_splits_the_micro_batch_and_changes_nothing(inputs, monkeypatch):
    expected, wanted = train(inputs, epochs=2)
    forward, refused = Scorer.forward, []

    def cramped(scorer, sequences):
        if torch.is_grad_enabled() and len(sequences) > 2:
            refused.append(forward(scorer, sequences).sum().backward())  # leaves a gradient that must be thrown away
            raise torch.OutOfMemoryError
        return forward(scorer, sequences)

    monkeypatch.setattr(Scorer, "forward", cramped)
    metrics, folder = train(inputs, epochs=2)

    assert refused
    assert metrics["losses"] == pytest.approx(expected["losses"], rel=1e-6)
    assert relative_error(flat_weights(folder), flat_weights(wanted)) < 1e-5


def test_no_room_for_one_example_is_an_error_with_a_remedy(inputs, monkeypatch):
    training = training_for(inputs)
    monkeypatch.setattr(Scorer, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(TunelatheError, match=r"Lower data\.max_length"):
        training.run()


def test_a_small_device_gets_recomputing_and_a_small_budget(inputs, monkeypatch):
    roomy = training_for(inputs)
    monkeypatch.setattr(memory, "device_bytes", lambda device: 1.25 * (memory.state_bytes(roomy.passes.scorer) + 4e5))
    cramped = training_for(inputs)
    assert (roomy.passes.scorer.recomputes, cramped.passes.scorer.recomputes) == (False, True)
    assert cramped.passes.budget < 50 < roomy.passes.budget


def test_a_non_finite_loss_names_the_row(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][310] = math.inf
    save_file(tensors, model / "model.safetensors")
    examples = [*examples_for("sft", 3), [row([1, 310, 5, 6, 2])], *examples_for("sft", 2)]

    with pytest.raises(TunelatheError, match=r"not finite at step 1\. Look at example 3, or"):
        train(inputs_for(tmp_path, model, examples))


def test_qlora_trains_on_the_cpu_also_after_an_evaluation(inputs):
    metrics, _ = train(inputs, method="qlora", epochs=6, eval_steps=1, learning_rate=1e-2)
    plain, _ = train(inputs)

    assert metrics["losses"] == sorted(metrics["losses"], reverse=True)
    assert metrics["losses"][-1] < 0.8 * metrics["losses"][0]
    assert 1e-4 < abs(metrics["losses"][0] - plain["losses"][0]) < 0.2  # four bits: near, but not the same


@pytest.mark.parametrize("processes", [1, 2, 9])
@pytest.mark.parametrize("trees", [True, False])
def test_micro_batches_keep_to_the_budget_and_in_step(processes, trees):
    examples = examples_for("dpo")
    ranks = micro_batches(examples, 70, trees=trees, processes=processes)

    assert len({len(groups) for groups in ranks}) == 1
    assert sorted(index for groups in ranks for group in groups for index in group) == list(range(7))
    for group in (group for groups in ranks for group in groups if len(group) > 1):
        rows = [sequence for index in group for sequence in examples[index]]
        assert (len(build_tree(rows)) if trees else len(rows) * max(len(r.input_ids) for r in rows)) <= 70


def test_a_prefix_longer_than_a_micro_batch_is_still_computed_once(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setitem(memory.MOST_TOKENS, "cpu", 64)
    examples = [[row([*noise(0, 100), *noise(number, 5)])] for number in range(1, 9)]
    metrics, _ = train(inputs_for(tmp_path, tiny_model, examples))
    assert (metrics["tokens"], metrics["computed_tokens"] <= 100 + 8 * 4) == (840, True)
