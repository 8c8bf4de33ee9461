"""The step that fits TF-IDF."""

import itertools
import json
import random

import numpy as np
import pytest
from scipy.sparse import csr_matrix

from tests.support.data import scratch, settings
from tests.support.projects import write_jsonl
from tests.support.stages import run_stage
from tunelathe.data.fetch import pin_data
from tunelathe.evaluation import labelled_rows, linear
from tunelathe.site.access import Access
from tunelathe.work.kinds import Baseline, Quality, Split, Tokenize

WORDS = {"invoice": "billing", "parcel": "delivery", "请退款": "returns", "?!": "other"}


@pytest.fixture
def fitted(tmp_path, tiny_model):
    def fit(train, held_out, objective="sft", **keys):
        files = [str(write_jsonl(tmp_path / f"{name}.jsonl", rows)) for name, rows in (("a", train), ("b", held_out))]
        data = settings(files[0], eval=files[1], **keys)
        found = run_stage(pin_data(data, Access(), []), {}, scratch())[0].outputs
        found = run_stage(Split(data=data, objective=objective), found, scratch())[0].outputs
        tokenize = Tokenize(data=data, objective=objective, chat_template=None)
        found |= run_stage(tokenize, found | {"tokenizer": tiny_model}, scratch())[0].outputs
        return run_stage(Baseline(data=data, quality=Quality(metrics=["exact_match"])), found, scratch())[0].metrics

    return fit


def tickets(numbers, key="response"):
    return [{"prompt": f"{n} {word}", key: label} for n in numbers for word, label in WORDS.items()]


def test_it_learns_labels_from_any_script_under_a_system_prompt(fitted):
    figures = fitted(tickets(range(9)), tickets([20]), system="Route the invoice or parcel.")
    assert (figures["name"], figures["quality"], figures["rows"]) == ("tf-idf", {"exact_match": 1}, 4)


def test_it_learns_from_the_chosen_answers_of_preferences(fitted):
    train, held_out = ([row | {"rejected": "no"} for row in tickets(each, "chosen")] for each in (range(9), [20]))
    assert fitted(train, held_out, "dpo")["quality"] == {"exact_match": 1}


def test_the_commonest_answer_stands_in_where_it_is_better(fitted):
    train = tickets(range(9)) + [{"prompt": f"hello {n}", "response": "billing"} for n in range(9)]
    figures = fitted(train, [row | {"response": "billing"} for row in tickets([20])])
    assert (figures["name"], figures["quality"]) == ("commonest answer", {"exact_match": 1})


def test_free_text_has_none(fitted):
    rows = [{"prompt": f"Question {n}", "response": f"Answer {n}"} for n in range(20)]
    assert fitted(rows[:15], rows[15:]) == {}


def test_it_takes_more_labels_than_a_machine_for_each_would_allow(fitted):
    generator = random.Random(0)
    names = ["".join(generator.choices("abcdefgh", k=9)) for _ in range(600)]

    def asked(opening):
        return [{"prompt": f"{opening} {name}", "response": f"item {n}"} for n, name in enumerate(names)]

    assert fitted(asked("Find") + asked("Order"), asked("Where is")[:50])["quality"] == {"exact_match": 1}


def test_a_large_set_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(labelled_rows, "_MOST_ROWS", 100)
    kept = labelled_rows._sampled(labelled_rows.LabelledRow([], str(n // 1000)) for n in range(5000))
    assert (60 < len(kept) <= 100, {row.label for row in kept}) == (True, set("01234"))


def tagged(numbers, sizes):
    chosen = [words for size in sizes for words in itertools.combinations(WORDS, size)]
    return [
        {"prompt": f"{n} {' '.join(words)}", "response": json.dumps([WORDS[word] for word in reversed(words)])}
        for n in numbers
        for words in chosen
    ]


def test_it_gives_sets_of_tags_that_no_training_row_has(fitted):
    figures = fitted(tagged(range(9), [0, 1, 2]), tagged([20], [0, 3]))
    assert (figures["name"], figures["quality"]) == ("tf-idf", {"exact_match": 1, "macro_f1": 1})


def test_it_gives_some_tag_where_every_training_row_has_one(fitted):
    unclear = [{"prompt": "20", "response": "[]"}, *tagged([20], [2])]
    assert fitted(tagged(range(9), [1, 2]), unclear)["quality"]["exact_match"] == 6 / 7


@pytest.mark.parametrize("most_machines", [500, 0])
@pytest.mark.parametrize("kind", [np.asarray, csr_matrix])
@pytest.mark.parametrize("used", [2, 3])
def test_a_head_scores_any_features_and_labels_that_its_rows_lack(monkeypatch, most_machines, kind, used):
    monkeypatch.setattr(linear, "_MOST_SVM_LABELS", most_machines)
    corners = np.eye(used, dtype=np.float32)
    features, asked = kind(np.tile(corners, (5, 1))), kind(corners)
    own = [[number + 1] for number in range(used)]
    scores = linear.fit_head(features, own * 5, 5, are_tags=False)(asked)
    assert (scores.argmax(axis=1, keepdims=True).tolist(), set(scores[:, 0])) == (own, {-np.inf})
    tags = [[*each, 4] for each in own]
    scores = linear.fit_head(features, tags * 5, 5, are_tags=True)(asked)
    assert [np.flatnonzero(row > 0).tolist() for row in scores] == tags
