"""How tags are scored, compared and gated."""

import csv
import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

from tests.evaluation.test_breakdown import scored, seeded
from tests.support.projects import command, document
from tunelathe.gate import lost_labels, usefulness
from tunelathe.metrics.labels import macro_f1_by_row
from tunelathe.metrics.prediction import Prediction, distinct_pairs, row_values
from tunelathe.report.explanation import Explanation
from tunelathe.report.html import mistakes_in


def judged(answers, replies, *metrics):
    """The figures and predictions for rows whose tags are letters."""
    lists = ([json.dumps(list(tags)) for tags in side] for side in (answers, replies))
    figures, rows = scored(
        zip(map(str, itertools.count()), *lists, strict=False), "exact_match", *metrics, trained="abc"
    )
    return figures, [Prediction.model_validate(row) for row in rows]


@seeded
@given(st.lists(st.tuples(st.text("abc", max_size=3), st.text("abcx", max_size=4)), max_size=30))
def test_the_figures_are_scikit_learn_s(pairs):
    answers, replies = zip(("a", "a"), *pairs, strict=True)
    figures, rows = judged(answers, replies)
    binarizer = MultiLabelBinarizer(classes=list("abcx"))
    truth, found = map(binarizer.fit_transform, (answers, replies))
    held_out = np.flatnonzero(truth.any(axis=0))
    theirs = precision_recall_fscore_support(truth, found, labels=held_out, zero_division=np.nan)

    ours = [[each[name] for each in figures["labels"].values()] for name in ("precision", "recall", "f1", "rows")]
    np.testing.assert_allclose(np.array(ours, dtype=float), theirs)
    macro = f1_score(truth, found, labels=held_out, average="macro")
    assert figures["quality"] == pytest.approx({"exact_match": (truth == found).all(axis=1).mean(), "macro_f1": macro})
    assert figures["macro_f1"] == pytest.approx(macro) == np.mean(row_values(rows, "macro_f1"))


def test_the_rows_values_spread_as_a_bootstrap_does():
    generator = np.random.default_rng(0)
    truth = generator.random((400, 4)) < [0.5, 0.3, 0.2, 0.1]
    found = truth ^ (generator.random(truth.shape) < 0.1)
    sets = [tuple({str(tag) for tag in np.flatnonzero(side)} for side in row) for row in zip(truth, found, strict=True)]
    drawn = generator.integers(400, size=(2000, 400))
    figures = (2 * (truth & found)[drawn].sum(axis=1) / (truth[drawn].sum(axis=1) + found[drawn].sum(axis=1))).mean(1)
    assert np.std(macro_f1_by_row(sets)) / 20 == pytest.approx(figures.std(), rel=0.1)


def test_a_reply_that_is_no_list_is_wrong_and_has_no_tags():
    triples = [("1", '["a"]', "a"), ("2", "[]", "None"), ("3", '["a"]', '["a", "x"]'), ("4", "[]", " [ ]\n")]
    figures, rows = scored(triples, "exact_match", trained="ab")
    assert [row["scores"]["exact_match"] for row in rows] == [0, 0, 0, 1]
    assert (figures["labels"]["a"]["recall"], figures["no_label_rows"]) == (0.5, 3)


def test_rows_without_any_tag_have_no_mean_f1():
    assert judged(["", ""], ["", "a"])[0]["quality"] == {"exact_match": 0.5, "macro_f1": None}


def test_order_counts_in_lists_that_are_no_tags():
    triples = [(str(n), f'["Zoe {n}", "Ann {n}"]', f'["Ann {n}", "Zoe {n}"]') for n in range(4)]
    figures, _ = scored(triples, "exact_match")
    assert (figures["quality"], "labels" in figures) == ({"exact_match": 0}, False)


def fall(answers, ours, theirs):
    pairs = distinct_pairs(judged(answers, ours)[1], judged(answers, theirs)[1])
    return lost_labels.fall_finding(pairs, "production", 0.05, has_labels=True)


def test_a_tag_that_is_never_given_is_lost_though_it_is_no_longer_given_wrongly():
    answers = ["ab"] * 20 + ["a"] * 40
    finding = fall(answers, ["a"] * 60, ["ab"] * 10 + ["a"] * 40 + ["ab"] * 10)
    assert (finding.passed, finding.figures.lost) == (False, ["b"])
    assert "F1 falls" in finding.text
    assert "b from 50% to 0% on 20 rows. Check the training rows of that tag." in finding.text


def test_a_tag_that_is_given_to_every_row_is_lost_and_a_few_rows_are_chance():
    answers = ["ab"] * 8 + ["a"] * 40
    assert fall(answers, ["ab"] * 48, answers).figures.lost == ["b"]
    unsure = fall(answers, ["a"] * 3 + answers[3:], answers)
    assert (unsure.passed, unsure.figures.unsure) == (True, ["b"])


def test_a_tag_that_was_never_taught_refuses_a_first_version():
    rows = judged(["ac"] * 6 + ["bc"] * 6, ["a"] * 6 + ["b"] * 6)[1]
    assert lost_labels.untaught_finding({"a": True, "b": True}, rows).figures.lost == ["c"]
    assert lost_labels.untaught_finding(dict.fromkeys("abc", True), rows) is None


@pytest.mark.parametrize(("metric", "guess"), [("exact_match", 0.6), ("macro_f1", (0.75 + 0.75 + 0) / 3)])
def test_the_guess_is_the_commonest_set_in_any_order(metric, guess):
    answers = ["ab", "ba"] * 3 + ["c"] * 4
    finding = usefulness.guess_finding(judged(answers, answers)[1], metric, has_labels=True, needs_proof=False)
    assert finding.figures.rival == pytest.approx(guess)


def test_changes_and_wrong_rows_are_shown_by_tag():
    answers = ["ab", "ab", "a", ""]
    ours, theirs = judged(answers, ["ba", "a", "ac", ""])[1], judged(answers, answers)[1]
    explanation = Explanation.of(ours, theirs, learned=set(), metric="exact_match", has_labels=True, data=None)
    ((sentence, table),) = explanation.shift_tables(5)
    assert (sentence[:12], table[1][:3]) == ("Tags, by F1:", ["b", "100.0%", "66.7%"])
    assert [part.move for part in explanation.rows[0].differences] == ['["a", "b"] → ["a"]']
    mistakes = mistakes_in(ours, "exact_match", ["a", "b"])
    assert (mistakes.tags, mistakes.matrix) == ({"b": 1, "c": 1}, None)


def test_a_run_learns_columns_of_flags_and_other_commands_reuse_them(project, local_runner, tmp_path):
    things = {"apple": [1, 0], "horse": [0, 1], "plum tiger": [1, 1], "stone": [0, 0]}
    for name, numbers in (("train", range(10, 26)), ("eval", range(31, 36))):
        with (tmp_path / f"{name}.csv").open("w", newline="") as file:
            rows = ([f"{n} Is the {thing}", *flags] for n in numbers for thing, flags in things.items())
            csv.writer(file).writerows([["said", "fruit", "animal"], *rows])
    columns = {"prompt": "said", "tags": ["fruit", "animal"]}
    data = {"train": str(tmp_path / "train.csv"), "eval": str(tmp_path / "eval.csv"), "columns": columns}
    gate = {"metric": "macro_f1", "max_label_drop": 0.1}
    result = project.run({"data": data, "gate": gate, "train.epochs": 20})
    assert (list(result["tuned"]["labels"]), result["gate"]["outcome"]) == (["animal", "fruit"], "passed")
    assert result["baseline"]["quality"] == {"exact_match": 1, "macro_f1": 1}

    printed = command("evaluate", "latest/base", "--data", tmp_path / "eval.csv").stdout
    assert ("macro f1" in printed, "The weakest tags" in printed) == (True, True)
    assert {shift["name"] for shift in document("compare", "latest/base", "latest")["labels"]} == {"animal", "fruit"}
    (tmp_path / "new.csv").write_text("id,said\n7,12 Is the horse\n")
    assert command("predict", "latest", tmp_path / "new.csv", "--output", tmp_path / "out.csv").returncode == 0
    assert '[""animal""]' in (tmp_path / "out.csv").read_text()
    assert command("report", "latest", "--output", tmp_path / "report.html").returncode == 0
    assert '<table id="tags"' in (tmp_path / "report.html").read_text()
