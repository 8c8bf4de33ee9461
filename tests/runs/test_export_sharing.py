"""An export's constraint and familiarity hold nothing that is one row's own."""

import itertools
import json
import zlib

import pytest

from tests.support.data import tokenized
from tests.support.projects import write_jsonl
from tunelathe.data.constraint import read_constraint
from tunelathe.data.familiarity import FAMILIARITY_FILE, read_familiarity
from tunelathe.files import read_json
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.runs.export_sharing import shareable_constraint


def outputs_of(pairs, tmp_path, model):
    rows = [{"prompt": prompt, "response": answer} for prompt, answer in pairs]
    return tokenized(write_jsonl(tmp_path / "rows.jsonl", rows), model).outputs


def numbered(answers):
    return [(f"Row {number}", answer) for number, answer in enumerate(answers)]


@pytest.mark.parametrize(
    "spelt", [str, lambda text: json.dumps({"kind": text}), lambda text: json.dumps({"id": 1, text: 2})]
)
def test_a_rare_label_value_or_key_leaves_only_if_a_held_out_reply_has_it(spelt, tmp_path, tiny_model):
    answers = ["fruit", "animal"] * 100 + ["Ann Lee"] + ["stone"] * 3
    outputs = outputs_of(numbered(map(spelt, answers)), tmp_path, tiny_model)
    own = read_constraint(outputs["constraint"]).grammar

    shared = shareable_constraint(outputs["train"], ChatTokenizer(tiny_model), [spelt("stone")]).grammar
    unsaid = shareable_constraint(outputs["train"], ChatTokenizer(tiny_model), []).grammar

    found = [[text in grammar for text in ("fruit", "stone", "Ann Lee")] for grammar in (own, shared, unsaid)]
    assert found == [[True, True, True], [True, True, False], [True, False, False]]


def test_labels_with_a_few_rows_each_are_the_task(tmp_path, tiny_model):
    outputs = outputs_of(numbered([f"kind {number}" for number in range(20)] * 3), tmp_path, tiny_model)
    shared = shareable_constraint(outputs["train"], ChatTokenizer(tiny_model), [])
    assert shared == read_constraint(outputs["constraint"]) is not None


def test_only_words_that_many_prompts_share_leave_and_they_still_tell_a_stray_request(tmp_path, tiny_model):
    things = ["tea", "coffee", "juice", "soup", "cake", "milk"]
    new, *prompts = map(" ".join, itertools.product(["I want", "Bring me", "One more"], things[::-1], things))
    outputs = outputs_of([(prompt, "Yes.") for prompt in [*prompts, "I want Annlee"]], tmp_path, tiny_model)
    read_familiarity(outputs["constraint"]).shareable().save(tmp_path)
    exported = read_familiarity(tmp_path)

    name = str(zlib.crc32(b"annlee"))
    assert name in (outputs["constraint"] / FAMILIARITY_FILE).read_text()
    assert name not in (tmp_path / FAMILIARITY_FILE).read_text()
    assert read_json(tmp_path / FAMILIARITY_FILE).keys() == {"floor", "words"}
    assert (exported(new), exported("I wonder who rules Peru") < 0.05) == (1, True)
