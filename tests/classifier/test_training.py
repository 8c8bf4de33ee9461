"""How a classifier is trained: the trial, the thresholds, and resuming."""

from unittest import mock

import pytest
import torch

from tests.support.projects import rows, steps, write_jsonl
from tunelathe.errors import TunelatheError
from tunelathe.train.classifier import training, tuning
from tunelathe.train.classifier.heads import linear_head, tag_thresholds


def test_the_encoder_stays_frozen_where_tuning_ruins_it(project):
    result = project.run({"train.learning_rate": 10.0})
    trained = steps(result)["adapter"]["metrics"]
    assert (trained["method"], trained["losses"]) == ("frozen", [])
    assert any("stays frozen" in notice for notice in result["notices"])
    assert result["tuned"]["quality"]["exact_match"] > 0.7


@pytest.mark.parametrize("fails_at", [8, 68], ids=["in the trial", "in the second training"])
def test_a_training_that_is_killed_ends_with_the_same_weights(project, tmp_path, monkeypatch, fails_at):
    monkeypatch.setattr(tuning, "_FEWEST_NOISY_STEPS", 1)
    settings = {"train.epochs": 20, "train.checkpoint_steps": 3}
    whole = steps(project.run(settings, store=tmp_path / "whole", until="finetune"))["adapter"]
    step, calls = tuning.Tuning._step, iter(range(1, 200))

    def failing(self, batch):
        if next(calls) == fails_at:
            raise TunelatheError("Killed.")
        step(self, batch)

    with mock.patch.object(tuning.Tuning, "_step", failing), pytest.raises(TunelatheError, match="Killed"):
        project.run(settings, until="finetune")
    resumed = steps(project.run(settings, until="finetune"))["adapter"]
    assert resumed["metrics"]["resumed_from_step"] == fails_at - 2
    assert resumed["outputs"] == whole["outputs"]
    assert resumed["metrics"]["losses"] == whole["metrics"]["losses"]


def test_only_a_long_training_gets_noise(project, monkeypatch):
    monkeypatch.setattr(tuning, "_FEWEST_NOISY_STEPS", 6)
    for most_steps, is_noisy in [(5, False), (6, True)]:
        with mock.patch.object(tuning, "_with_noise", wraps=tuning._with_noise) as noise:
            project.run({"train.max_steps": most_steps, "train.method": "full"}, until="finetune")
        assert noise.call_count == most_steps * is_noisy


def test_noise_leaves_out_a_tenth_of_the_tokens_but_never_the_marks():
    torch.manual_seed(0)
    rows = [tuning._with_gaps(list(range(102))) for _ in range(100)]
    assert {(row[0], row[-1]) for row in rows} == {(0, 101)}
    assert sum(map(len, rows)) / 100 == pytest.approx(92, abs=1)
    assert all(tuning._with_gaps([1, 2, 3, 4, 5]) == [1, 2, 3, 4, 5] for _ in range(100))


def test_a_tag_with_enough_rows_gets_its_own_threshold_and_a_rare_one_the_shared():
    targets = torch.zeros(100, 3, dtype=torch.bool)
    targets[:50, 0] = targets[:25, 1] = targets[:2, 2] = True
    logits = targets * 0.5 + torch.tensor([1.9, -1.1, 0.4])
    own, other, rare = tag_thresholds(logits, targets).tolist()
    assert (own, other, rare) == (2, -0.75, 2)


@pytest.mark.parametrize("count", [2, 3, 1001])
def test_a_linear_head_has_an_output_for_each_label(count):
    embeddings = torch.nn.functional.normalize(torch.randn(count, 64, generator=torch.Generator().manual_seed(0)))
    head = linear_head(embeddings.repeat(2, 1), torch.eye(count).bool().repeat(2, 1), are_tags=False)
    assert head(embeddings).argmax(1).tolist() == list(range(count))


def rows_in_an_epoch(project):
    settings = {"train.epochs": 1, "train.batch_size": 1}
    with mock.patch.object(training, "_better", return_value="full"):
        return len(steps(project.run(settings, until="finetune"))["adapter"]["metrics"]["losses"])


def test_every_row_and_each_name_is_learned_even_where_prompts_repeat(project):
    repeated = [row | {"prompt": row["prompt"].upper()} for row in rows(range(10, 22))]
    write_jsonl(project.folder / "train.jsonl", rows(range(10, 26)) + repeated)
    assert rows_in_an_epoch(project) == 80 + 60 + 2


def test_many_rows_are_not_trained_on_twice_but_rare_labels_keep_theirs(project, monkeypatch):
    monkeypatch.setattr(training, "_MOST_REFITTED_ROWS", 10)
    assert rows_in_an_epoch(project) == 80 - 8 + 2
    rare = [row | {"response": row["prompt"].split()[-1]} for row in rows(range(10, 26))]
    write_jsonl(project.folder / "train.jsonl", rare)
    assert rows_in_an_epoch(project) == 80 + 5
