"""How long a training lasts when its recipe does not say."""

from unittest import mock

import pytest

from tests.support.projects import steps, write_jsonl
from tunelathe.errors import TunelatheError
from tunelathe.recipe.train import Train
from tunelathe.train import loop


@pytest.mark.parametrize(
    ("settings", "rows", "labels", "epochs"),
    [
        ({}, 640, 64, 6),
        ({}, 8954, 64, 1),
        ({}, 560, 7, 1),
        ({}, 20, 2, 10),
        ({}, 320, 0, 2),
        ({}, 40, 0, 3),
        ({"keep_best": True}, 8954, 0, 3),
        ({"epochs": 2}, 20, 2, 2),
        ({"max_steps": 500}, 20, 2, 1),
        ({"objective": "dpo"}, 20, 0, 1),
        ({"objective": "classify"}, 704, 0, 6),
        ({"objective": "classify"}, 64, 0, 20),
        ({"objective": "classify"}, 100_000, 0, 1),
    ],
)
def test_few_rows_and_many_labels_get_more_epochs(settings, rows, labels, epochs):
    assert Train(**settings).resolved().epochs_for(rows, labels) == epochs


def trained(project, **settings):
    overrides = {"train": {"epochs": None, "batch_size": 4} | settings}
    return steps(project.run(overrides, until="finetune"))["adapter"]


@pytest.mark.parametrize(("verdicts", "rounds"), [([False], 1), ([True, False], 2), ([True, True, True], 3)])
def test_it_goes_on_while_it_learns_fast(project, local_runner, verdicts, rounds):
    ends = {}

    def is_falling_fast(losses):
        assert len(losses) == 60
        return verdicts[ends.setdefault(losses[-1], len(ends))]

    with mock.patch.object(loop, "is_falling_fast", is_falling_fast):
        assert len(trained(project)["metrics"]["losses"]) == 60 * rounds


def test_it_resumes_within_a_further_round(project, local_runner, monkeypatch):
    monkeypatch.setattr(loop, "is_falling_fast", lambda losses: True)
    settings = {"checkpoint_steps": 35}
    step, calls = loop.Training._step, iter(range(1, 500))

    def failing(self, numbers):
        if next(calls) == 80:
            raise TunelatheError("Killed.")
        step(self, numbers)

    with mock.patch.object(loop.Training, "_step", failing), pytest.raises(TunelatheError, match="Killed"):
        trained(project, **settings)
    resumed = trained(project, **settings)
    assert resumed["metrics"]["resumed_from_step"] == 70
    overrides = {"train": {"epochs": None, "batch_size": 4} | settings}
    assert steps(project.run(overrides, until="finetune", rerun="finetune"))["adapter"]["outputs"] == resumed["outputs"]


def test_free_text_that_has_come_again_gets_no_further_round(project, local_runner):
    write_jsonl(project.folder / "train.jsonl", [{"prompt": f"{n}", "response": f"It is {n}."} for n in range(80)])
    with mock.patch.object(loop, "is_falling_fast", return_value=True):
        assert len(trained(project)["metrics"]["losses"]) == 60
        assert len(trained(project, batch_size=1)["metrics"]["losses"]) == 160
