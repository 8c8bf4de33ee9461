"""Which constraint a version gets from its training answers, judged by what its grammar accepts."""

import json

import pytest

from tunelathe.data.answer_shape import ConstraintFinder
from tunelathe.inference.grammars import Grammars
from tunelathe.models.tokenizer import ChatTokenizer

CITIES = ["Oslo", "Lima", "Rome", "Bonn"]
ODD_LABELS = ['say "hi"', "a\\b", "größe", "日本", "a|b # c", "tab\there", "x ::= y"]


def constraint_of(answers, questions=None):
    finder = ConstraintFinder()
    for number, answer in enumerate(answers):
        text = answer if isinstance(answer, str) else json.dumps(answer)
        finder.add(text, questions[number] if questions else "question")
    return finder.constraint


@pytest.fixture(scope="module")
def accepts(tiny_model):
    tokenizer = ChatTokenizer(tiny_model)
    grammars = Grammars(tokenizer)

    def accepts(constraint, answer):
        matcher = grammars.matcher(constraint, 320)
        text = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
        for token in [*tokenizer.encode([text])[0], tokenizer.stop_ids[0]]:
            if not matcher.allows(token):
                return False
            matcher.add(token)
        return True

    return accepts


def test_labels_are_kept_as_they_are_spelt(accepts):
    constraint = constraint_of(ODD_LABELS * 5)
    assert [label for label in ODD_LABELS if accepts(constraint, label)] == ODD_LABELS
    assert not any(accepts(constraint, text) for text in ("", "say", "größe ok", "a"))
    assert constraint.summary == "one of 7 labels"


@pytest.mark.parametrize(
    ("answers", "questions"),
    [
        (CITIES * 4, None),
        ([str(n * n % 97) for n in range(60)], None),
        (CITIES * 10, [f"Where is {city}?" for city in CITIES * 10]),
        (CITIES * 10 + ["A note\non two lines"] * 3, None),
    ],
    ids=["few rows", "new values keep coming", "copied from the question", "many strays"],
)
def test_answers_that_may_be_new_stay_free(answers, questions):
    assert constraint_of(answers, questions) is None


def test_a_question_that_lists_the_choices_copies_nothing():
    assert constraint_of(CITIES * 10, [f"Which of {CITIES}?"] * 40)


def test_json_keeps_its_keys_types_and_closed_sets(accepts):
    cities = CITIES * 10
    answers = [
        {"kind": ("büro", "home")[n % 2], "city": city, "items": [{"n": n}] * (n % 3)} | ({"ok": None} if n % 4 else {})
        for n, city in enumerate(cities)
    ]
    constraint = constraint_of(answers, [f"To {city}" for city in cities])
    new = {"kind": "büro", "city": 'New "York"\n', "items": [{"n": -1.5e3}] * 5}

    for each in [*answers, *map(json.dumps, answers), new, json.dumps(new, indent=2)]:
        assert accepts(constraint, each)
    for change in ({"kind": "shop"}, {"city": 3}, {"other": 1}, {"items": [{}]}, {"ok": True}):
        assert not accepts(constraint, new | change)
    assert not accepts(constraint, {"kind": "home", "items": []})


def test_keys_in_any_order_and_keys_that_are_data_stay_so(accepts):
    answers = [{"slots": dict.fromkeys(("a", "b")[:: n % 2 * 2 - 1], n), "by": {f"name{n}": [n]}} for n in range(40)]
    constraint = constraint_of(answers)
    assert accepts(constraint, {"slots": {"b": 1}, "by": {"new": {"deep": [True]}}})
    assert not accepts(constraint, {"slots": {"c": 1}, "by": {}})
