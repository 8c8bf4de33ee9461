"""How like the training prompts a request is, and what that does to a generator's confidence."""

import itertools

import pytest

from tests.support.data import tokenized
from tests.support.projects import write_jsonl
from tunelathe.data.familiarity import FAMILIARITY_FILE, read_familiarity
from tunelathe.work.certificate import Certificate

ORDERS = {
    "spaced": (
        ["I want", "Bring me", "Could I have", "One more"],
        ["tea", "coffee", "juice", "soup", "cake", "milk"],
        " ",
    ),
    "unspaced": (["我想要", "给我", "请来一份", "再来"], ["茶", "咖啡", "果汁", "汤", "蛋糕", "牛奶"], ""),
}


def learned(tmp_path, model, prompts):
    file = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": prompt, "response": "Yes."} for prompt in prompts])
    return tokenized(file, model).outputs["constraint"]


@pytest.mark.parametrize(
    ("script", "stray"), [("spaced", "I wonder who rules Peru"), ("unspaced", "我不知道秘鲁的首都")]
)
def test_a_stray_request_loses_its_confidence_and_a_usual_one_keeps_it(tmp_path, tiny_model, script, stray):
    openings, things, space = ORDERS[script]
    new, *prompts = (space.join(parts) for parts in itertools.product(openings, things[::-1], things))
    folder = learned(tmp_path, tiny_model, prompts)
    familiarity = read_familiarity(folder)

    usual, unlike, empty = (Certificate().confidence([3, 0, 0, familiarity(text)]) for text in (new, stray, "?"))

    assert usual > 0.9  # of the 0.95 that its odds give
    assert max(unlike, empty) < 0.05
    assert things[1] not in (folder / FAMILIARITY_FILE).read_text()


def test_a_few_prompts_do_not_show_what_is_usual(tmp_path, tiny_model):
    assert read_familiarity(learned(tmp_path, tiny_model, [f"Order {number % 99}" for number in range(200)])) is None
