"""What `compare` and the report say of a change: in the data, in the scores, and within one row."""

import json
import tarfile
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.compatibility.usage import STORE
from tunelathe.data.example import Example
from tunelathe.metrics.prediction import Prediction
from tunelathe.pipeline.records import find_run, trained_rows
from tunelathe.registry.row_changes import changes_between, row_changes
from tunelathe.report.differences import DifferingPart, differing_parts
from tunelathe.report.explanation import Explanation, where
from tunelathe.report.html import mistakes_in
from tunelathe.store.store import open_store

data = st.lists(st.tuples(st.sampled_from("pqrs"), st.sampled_from("abc")), max_size=12)


def examples(pairs, system=lambda line: "Route it."):
    def example(line, prompt, answer):
        turns = {"system": system(line), "user": prompt, "assistant": answer}
        return Example("rows.jsonl", line, [{"role": role, "content": text} for role, text in turns.items()])

    return lambda: (example(line, *pair) for line, pair in enumerate(pairs, 1))


def predictions(answers, replies):
    return [
        Prediction(
            prompt=f"p{line}",
            reference=answer,
            reply=reply,
            compared={"answer": answer, "reply": reply},
            scores={"exact_match": float(answer == reply)},
            file="eval.csv",
            line=line,
            id=0,
        )
        for line, (answer, reply) in enumerate(zip(answers, replies, strict=True), 1)
    ]


def explained(answers, before, after, *, learned=(), has_labels=True):
    sides = predictions(answers, after), predictions(answers, before)
    return Explanation.of(*sides, learned=set(learned), metric="exact_match", has_labels=has_labels, data=None)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(data, data)
def test_the_counts_are_those_of_matching_row_by_row(old, new):
    gone = Counter(prompt for prompt, _ in (Counter(old) - Counter(new)).elements())
    come = Counter(prompt for prompt, _ in (Counter(new) - Counter(old)).elements())

    changes = changes_between(examples(old), examples(new))

    expected = [(come - gone).total(), (gone - come).total(), (come & gone).total()]
    assert [changes.added, changes.removed, changes.relabelled] == expected
    assert sum(each.rows for each in changes.relabellings) == changes.relabelled
    for row in changes.first_relabelled:
        assert new[row.line - 1] == (row.question, row.answer)
        assert (row.question, row.old_answer) in old and row.old_answer != row.answer
    assert all(old[row.line - 1] == (row.question, row.answer) for row in changes.first_removed)


def test_case_spacing_and_a_shared_system_prompt_make_no_new_row():
    old = examples([("My parcel", "a"), ("My bill", "b")])
    new = examples([("my  BILL", "b"), ("MY PARCEL ", "a")], lambda line: "Sort it.")
    changes = changes_between(old, new)
    assert (changes.added, changes.removed, changes.relabelled) == (0, 0, 0)


def test_a_system_prompt_of_each_rows_own_is_its_question():
    old = examples([("Summarize.", "a")] * 4, lambda line: f"Letter {line}")
    new = examples([("Summarize.", "a")] * 4, lambda line: f"Letter {line + 1}")
    changes = changes_between(old, new)
    assert (changes.added, changes.removed, changes.relabelled) == (1, 1, 0)


def test_the_rows_of_an_earlier_releases_runs_are_compared(tmp_path):
    with tarfile.open(STORE) as archive:
        archive.extractall(tmp_path, filter="data")
    store = open_store(tmp_path / "store")
    router, student = (find_run(store, name) for name in ("router@1", "student@production"))

    changes = row_changes(store, router, student)

    # Both have the same 80 prompts, and the student's answers are a teacher's.
    assert len(list(trained_rows(store, student).examples("training"))) == 80
    assert (changes.added, changes.removed, changes.relabelled) == (0, 0, 0)
    router.recipe["data"]["train"][0]["max_samples"] = 70
    assert [row.line for row in row_changes(store, router, student).first_added] == list(range(71, 81))
    assert row_changes(store, None, router) is None


def test_of_json_only_the_fields_that_differ_are_shown():
    same = {"note": "x" * 200, "stops": [{"at": 1}]}
    before, after = same | {"city": "Oslo", "paid": True}, same | {"city": "Bergen"}
    assert differing_parts(*map(json.dumps, (before, after, after | {"paid": False}))) == [
        DifferingPart("city", '"Oslo"', '"Bergen"', '"Bergen"'),
        DifferingPart("paid", "true", "(missing)", "false"),
    ]


@pytest.mark.parametrize("start", ["Dear customer. " * 20, '{"unclosed": "' + "x" * 200])
def test_of_long_texts_the_stretch_that_differs_is_shown(start):
    (part,) = differing_parts(*(f"{start}{word}{' Goodbye.' * 30}" for word in ("Monday", "Friday", "Sunday")))
    assert "Monday" in part.before and "Friday" in part.after and "Sunday" in part.answer
    assert len(part.before) == 80 and part.before[0] == part.before[-1] == "…"


def test_a_row_with_no_answer_shows_none():
    (row,) = explained([""], ["It is long."], [""], has_labels=False).rows
    assert row.differences == [DifferingPart(None, "It is long.", "", "")]


def test_labels_that_moved_are_listed_and_marked_beyond_chance():
    answers = [*"a" * 10, *"b" * 10, *"c" * 10]

    found = explained(answers, before=[*"a" * 11, *answers[11:]], after=[*"b" * 10, *answers[10:]], learned=["p1"])

    assert (found.worse_rows, found.better_rows, found.learned_rows, found.compared_rows) == (9, 1, 1, 29)
    ((_, table),) = found.shift_tables(10)
    assert table[1:] == [
        ["a", "100.0%", "0.0%", "-100.0", "9", "beyond chance"],
        ["b", "90.0%", "100.0%", "+10.0", "10", ""],
    ]
    assert where(found.rows[0]) == "eval.csv, line 2, id 0"


def test_a_field_that_fell_is_listed_though_no_score_changed():
    answer, before, after = (json.dumps({"city": city, "day": day}) for city, day in ("ab", "ax", "xb"))
    found = explained([answer] * 8, [before] * 8, [after] * 8, has_labels=False)
    assert [(each.name, each.change, each.is_beyond_chance) for each in found.fields] == [
        ("city", -1, True),
        ("day", 1, True),
    ]
    assert (found.labels, found.rows) == ([], [])


def test_ten_thousand_labels_give_bounded_lists():
    labels = [f"queue{n}" for n in range(10_000)]
    answers = labels + ["queue9999"] * 20

    ((sentence, table),) = explained(answers, answers, ["?"] * len(answers)).shift_tables(12)
    mistakes = mistakes_in(predictions(answers, ["?"] * len(answers)), "exact_match", labels)

    assert "10,000 fell" in sentence and len(table) == 13
    assert [row[0] for row in table if row[-1]] == ["queue9999"]
    assert (mistakes.total, len(mistakes.rows), len(mistakes.tags), mistakes.matrix) == (10_020, 2000, 200, None)
