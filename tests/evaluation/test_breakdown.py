"""Figures by label and by field, and cases with several answers."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sacrebleu.metrics.chrf import CHRF
from sklearn.metrics import confusion_matrix, f1_score, precision_recall_fscore_support

from tunelathe.data.predictions import PREDICTIONS, REPLIES, parse_rows, write_rows
from tunelathe.data.trained_answers import LABELS_FILE, MOST_LABELS, finder_of
from tunelathe.evaluation.quality import score_replies
from tunelathe.files import write_json
from tunelathe.metrics.built_in import Answer, json_fields
from tunelathe.metrics.labels import label_figures
from tunelathe.metrics.prediction import Prediction, row_values
from tunelathe.report.html import mistakes_in
from tunelathe.work.base import Context
from tunelathe.work.kinds import Quality

seeded = settings(derandomize=True, max_examples=60, deadline=None)


def scored(triples, *metrics, trained=()):
    """The figures and predictions for rows of a prompt, an answer and a reply. `trained` has the labels."""
    rows = [
        {"source": 0, "prompt": prompt, "reference": answer, "tool_calls": [], "reply": reply, "stopped": True}
        | {"compared": {"reply": reply, "answer": answer}, "answers": [vars(Answer(reply)), vars(Answer(answer))]}
        for prompt, answer, reply in triples
    ]
    with tempfile.TemporaryDirectory() as folder:
        replies = write_rows(Path(folder), REPLIES, rows)
        write_json(replies / LABELS_FILE, dict.fromkeys(trained, True))
        inputs = {"replies": replies, "labels": replies}
        result = score_replies(Quality(metrics=list(metrics)), inputs, Context(Path(folder)))
        return result.metrics, parse_rows((result.outputs["predictions"] / PREDICTIONS).read_bytes())


@seeded
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("abcdxy")), min_size=1, max_size=40))
def test_the_labels_figures_are_scikit_learn_s(pairs):
    figures, (answers, replies) = label_figures(pairs), zip(*pairs, strict=True)
    labels = list(figures["labels"])
    theirs = precision_recall_fscore_support(answers, replies, labels=labels, zero_division=np.nan)

    ours = [[each[name] for each in figures["labels"].values()] for name in ("precision", "recall", "f1", "rows")]
    np.testing.assert_allclose(np.array(ours, dtype=float), theirs)
    assert figures["macro_f1"] == pytest.approx(f1_score(answers, replies, labels=labels, average="macro"))
    every = [*labels, *sorted(set("abcdxy") - set(labels))]
    matrix = confusion_matrix(answers, replies, labels=every)
    assert all(matrix[every.index(c["answer"]), every.index(c["reply"])] == c["rows"] for c in figures["confusions"])
    assert sum(each["rows"] for each in figures["confusions"]) == matrix.sum() - matrix.trace()
    assert figures["no_label_rows"] == matrix[:, len(labels) :].sum()
    rows = [Prediction(compared={"answer": answer, "reply": reply}, scores={}) for answer, reply in pairs]
    shown = np.array(list(mistakes_in(rows, "exact_match", labels).matrix.values()))
    assert (shown[:, :-1] == matrix[: len(labels), : len(labels)]).all()


@seeded
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("abcdxy")), min_size=1, max_size=40))
def test_the_metric_macro_f1_is_scikit_learn_s_over_the_held_out_labels(pairs):
    answers, replies = zip(*pairs, strict=True)
    figures, rows = scored([(str(n), *pair) for n, pair in enumerate(pairs)], "macro_f1", trained="abcdx")

    expected = pytest.approx(f1_score(answers, replies, labels=sorted(set(answers)), average="macro"))
    assert figures["quality"]["macro_f1"] == expected
    assert np.mean(row_values([Prediction(**row) for row in rows], "macro_f1")) == expected


def test_macro_f1_has_no_value_where_the_answers_are_no_labels():
    figures, _ = scored([(str(n), f"Answer {n}", "") for n in range(9)], "macro_f1")
    assert figures["quality"] == {"macro_f1": None}


def test_the_training_rows_tell_labels_however_few_are_held_out():
    triples = [("p", "queue1", "queue1"), ("q", "queue2", "queue77"), ("r", "queue3", "Hello")]

    figures, _ = scored(triples, "exact_match", trained=[f"queue{n}" for n in range(150)])

    assert {name: each["recall"] for name, each in figures["labels"].items()} == {"queue1": 1, "queue2": 0, "queue3": 0}
    assert figures["no_label_rows"] == 1
    assert "labels" not in scored(triples, "exact_match")[0]


@pytest.mark.parametrize("count", [201, MOST_LABELS])
def test_each_of_many_labels_has_figures(count):
    labels = [f"queue{n}" for n in range(count)]
    replies = [labels[1], *labels[1:]]

    figures, _ = scored(zip(labels, labels, replies, strict=True), "exact_match", trained=labels)

    assert len(figures["labels"]) == count
    assert figures["macro_f1"] == pytest.approx((count - 2 + 2 / 3) / count)
    assert figures["confusions"] == [{"answer": "queue0", "reply": "queue1", "rows": 1}]


texts = st.text("abc d", max_size=25).filter(str.strip)


@seeded
@given(texts, st.lists(texts, min_size=2, max_size=4, unique_by=str.strip))
def test_chrf_with_several_references_is_sacrebleu_s(reply, references):
    figures, _ = scored([("one prompt", reference, reply) for reference in references], "chrf")
    assert figures["rows"] == 1
    assert figures["quality"]["chrf"] == pytest.approx(CHRF().sentence_score(reply, references).score / 100)


def test_any_of_a_prompt_s_answers_is_right_and_repeats_stay_rows():
    figures, rows = scored([("p", "a", "b"), ("q", "c", "x"), ("p", "b", "b"), ("q", "c", "x")], "exact_match")
    assert [row["scores"]["exact_match"] for row in rows] == [1, 0, 0]
    assert (rows[0]["references"], rows[0]["compared"]["answer"], figures["rows"]) == (["a", "b"], "b", 3)


@pytest.mark.parametrize(
    ("reply", "answer", "score"),
    [
        ('{ "b":[1.0,null],\n"a":{"c":"e\\u0301"} }', '{"a": {"c": "é"}, "b": [1, null]}', 1),
        ('{"a": 1, "b": 3, "c": 4}', '{"a": 1, "b": 2}', 0.4),
        ('{"a": true, "b": "1", "c": "[]"}', '{"a": 1, "b": 1, "c": []}', 0),
        ('{"a.b": 1}', '{"a": {"b": 1}}', 0),
        ('{"0": 1}', "[1]", 0),
        ("[2, 1]", "[1, 2]", 1),
        ("{}", "{}", 1),
        ('{"a": 1}', '{"a": 1, "b": {}}', 2 / 3),
        ('```json\n{"a": 1}\n```', '{"a": 1}', 1),
        pytest.param("[" * 100_000, "[1]", 0, id="deep"),
        ("7", "7", None),
        ("{}", "No JSON", None),
    ],
)
def test_json_fields(reply, answer, score):
    assert json_fields(Answer(reply), Answer(answer)) == (score and pytest.approx(score))


def test_each_field_has_its_own_figures():
    answer = json.dumps({"city": "Oslo", "stops": [{"at": 1}, {"at": 2}]})
    replies = [answer, json.dumps({"city": "Bergen", "stops": [{"at": 1}], "made_up": 0}), "Sorry"]
    figures, rows = scored([(str(n), answer, reply) for n, reply in enumerate(replies)], "json_fields")
    assert figures["fields"] == {
        "city": {"rows": 3, "precision": 1 / 2, "recall": 1 / 3, "f1": 2 / 5},
        "stops[].at": {"rows": 3, "precision": 1, "recall": 1 / 2, "f1": 2 / 3},
    }
    assert [row["wrong_fields"] for row in rows] == [[], ["city", "made_up", "stops[].at"], ["city", "stops[].at"]]
    assert "labels" not in figures


@pytest.mark.parametrize(
    ("answers", "expected"),
    [("aabb", True), ("aabc", False), ("aaaa", False), (["{}", "[]"] * 2, False), (["a\nb", "c"] * 2, False)]
    + [
        ([*"ab" * rows, *["a\nb"] * strays], fits)
        for rows, strays, fits in ((2, 1, True), (100, 2, True), (100, 3, False))
    ],
)
def test_what_counts_as_labels(answers, expected):
    assert bool(finder_of(answers).labels) is expected
