"""Reading rows that have several labels, and telling those from other answers."""

import csv
import itertools
import json
import re
from collections import Counter

import pyarrow as pa
import pyarrow.parquet
import pytest
import yaml

from tests.support.data import read, split
from tests.support.projects import write_jsonl
from tunelathe.data.example import RowError
from tunelathe.data.shapes import Shaper
from tunelathe.data.tag_cells import listed_tags
from tunelathe.data.taught import TaughtShaper
from tunelathe.data.trained_answers import finder_of
from tunelathe.errors import InputError
from tunelathe.recipe.data import Source

SETS = [["joy"], ["love", "joy"], ["anger"], [], ["anger", "joy"], ["love"], ["love", "anger"], ["joy"]]
ANSWERS = [json.dumps(sorted(tags)) for tags in SETS]
NAMES = ["joy", "love", "anger"]


def text(number):
    return f"This is remark number {number}."


@pytest.fixture
def table(tmp_path):
    """Reads a CSV file with a text and then these cells in each row."""

    def read_table(header, cells, objective="sft", **columns):
        with (tmp_path / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *([text(n), *row] for n, row in enumerate(cells))])
        return read({"source": str(tmp_path / "a.csv"), "columns": columns}, objective)

    return read_table


@pytest.fixture
def rows(tmp_path):
    return lambda values, **columns: read(
        {"source": str(write_jsonl(tmp_path / "a.jsonl", values)), "columns": columns}, "sft"
    )


def answers(found):
    assert not found.rejected
    return [turns[-1] for turns in found.texts]


def flags(yes="1", no="0", names=NAMES):
    return [[yes if name in tags else no for name in names] for tags in SETS]


def proposed(error):
    return [yaml.safe_load(each) for each in re.findall(r"`columns: (.*?)`", str(error.value))]


@pytest.mark.parametrize(
    "cell",
    [
        ["b c", "a"],
        '["b c", "a"]',
        "['b c', 'a']",
        "['b c' 'a']",
        "['b c'\n 'a']",
        "{'b c', \"a\"}",
        "('b c', 'a')",
        "[b c, a]",
        "{b c,a}",
        " b c , a, ",
        "b c;a",
        "b c | a",
        "b c\r\na",
        "b c、a",
    ],
)
def test_a_cell_lists_tags_in_any_usual_way(cell):
    assert listed_tags(cell, "tags") == ["b c", "a"]


@pytest.mark.parametrize(
    ("cell", "tags"),
    [
        *((empty, []) for empty in ("", " ", None, float("nan"), [], "[]", "{}")),
        *((numbers, ["2", "14"]) for numbers in ([2, 14], "[2, 14]", "[ 2 14]", "2,14")),
        ('["Smith, John", "007"]', ["Smith, John", "007"]),
        ("[bug], [ui]", ["[bug]", "[ui]"]),
        ("[\"it's\", 'C++']", ["it's", "C++"]),
    ],
)
def test_tags_are_kept_as_they_were_written(cell, tags):
    assert listed_tags(cell, "tags") == tags


@pytest.mark.parametrize("cell", ["['a', 'b'", '{"a": 1}', [["a"]], [{"a": 1}], [0, 1, 0], "a" * 81, "['\\x']"])
def test_a_cell_that_lists_no_tags_is_refused(cell):
    with pytest.raises(RowError, match="'tags'"):
        listed_tags(cell, "tags")


def test_a_named_column_gives_sorted_lists(table):
    assert answers(table(["text", "felt"], [["; ".join(tags * 2)] for tags in SETS], tags="felt")) == ANSWERS


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("1.0", "0.0"), ("TRUE", "False"), ("Yes", "no"), ("x", "")])
def test_columns_of_flags_give_their_names(table, yes, no):
    assert answers(table(["said", *NAMES], flags(yes, no), prompt="said", tags=NAMES)) == ANSWERS
    bare = table(["text", *NAMES], flags(yes, no))
    assert answers(bare) == ANSWERS
    assert "`columns: {prompt: text, tags: [joy, love, anger]}`" in bare.notices


def test_a_flag_that_is_neither_rejects_its_row(table):
    found = table(["text", *NAMES], [*flags() * 3, ["1", "-1", "0"]], tags=NAMES)
    assert found.rejected == {26: "the tag 'love' is '-1', and must be 0 or 1"}


@pytest.mark.parametrize(
    ("header", "more", "tags"),
    [
        (["comment_text", *NAMES], [], NAMES),
        (["text", *NAMES, "author"], ["ann", "bo"], NAMES),
        (["text", *NAMES, "unclear"], ["True", "False"], [*NAMES, "unclear"]),
        (["comment_text", "no", "a, b", "2024", "is_test"], ["0", "0", "1"], ["no", "a, b", "2024"]),
    ],
)
def test_flags_in_doubt_are_all_proposed_in_a_setting_that_works(table, header, more, tags):
    extra = itertools.cycle([[each] for each in more] or [[]])
    cells = [row + next(extra) for row in flags()]
    with pytest.raises(InputError) as error:
        table(header, cells)
    assert proposed(error)[0] == {"prompt": header[0], "tags": tags}
    assert json.dumps([header[1]]) in answers(table(header, cells, **proposed(error)[0]))


def test_one_slip_does_not_take_a_column_out_of_a_proposal(table):
    with pytest.raises(InputError, match=re.escape("tags: [joy, love, anger]")):
        table(["said", *NAMES], [*flags() * 2, ["1", "N/A", "0"]])


def test_a_named_class_and_pre_training_come_before_tags(table):
    cells = [[*row, "a|b", "mood"] for row in flags()]
    assert set(answers(table(["text", *NAMES, "tags", "label"], cells))) == {"mood"}
    assert table(["text", *NAMES], flags(), "pt").examples[0].text == text(0)


@pytest.mark.parametrize(
    ("prompt", "column", "columns"),
    [
        ("text", "labels", {}),
        ("text", "tags", {}),
        ("text", "felt", {"response": "felt"}),
        ("said", "labels", {"prompt": "said", "response": "labels"}),
        ("prompt", "response", {}),
    ],
)
def test_a_real_list_is_tags(rows, prompt, column, columns):
    assert answers(rows([{prompt: text(n), column: tags} for n, tags in enumerate(SETS)], **columns)) == ANSWERS


def test_a_list_of_numbers_at_a_path_is_tags(rows):
    assert answers(rows([{"text": "Hi", "gold": {"ids": [2, 14]}}], response="gold.ids")) == ['["14", "2"]']


@pytest.mark.parametrize(("column", "spelt"), [("tags", ", ".join), ("labels", repr), ("labels", json.dumps)])
def test_a_bare_table_with_a_column_of_tags_needs_no_setting(table, column, spelt):
    assert answers(table(["text", column], [[spelt(tags)] for tags in SETS])) == ANSWERS


def test_numbers_under_a_plural_name_are_tags_even_as_text(table):
    assert answers(table(["text", "labels"], [["[2, 14]"], ["[7]"]], response="labels")) == ['["14", "2"]', '["7"]']


def test_hugging_face_s_class_numbers_are_named(tmp_path):
    feature = {"_type": "Sequence", "feature": {"_type": "ClassLabel", "names": NAMES}}
    columns = {"text": list(map(text, range(8))), "labels": [list(map(NAMES.index, tags)) for tags in SETS]}
    described = {"huggingface": json.dumps({"info": {"features": {"labels": feature}}})}
    pyarrow.parquet.write_table(pa.table(columns, metadata=described), tmp_path / "a.parquet")
    assert answers(read(tmp_path / "a.parquet", "sft")) == ANSWERS


def test_the_choices_of_a_labelling_tool_are_tags_when_named(rows):
    def task(*chosen):
        results = [{"from_name": "felt", "type": "choices", "value": {"choices": each}} for each in chosen]
        return {"data": {"text": "Hi"}, "annotations": [{"result": [result]} for result in results]}

    assert answers(rows([task(["love", "joy"], ["joy", "love"])], tags="felt")) == ['["joy", "love"]']
    prodigy = [{"text": "Hi", "accept": ["joy"], "answer": "accept"}]
    assert answers(rows(prodigy, tags="accept")) == ['["joy"]']
    assert answers(rows(prodigy, response="accept")) == ["joy"]


@pytest.mark.parametrize("row", [{"response": ["O", "O", "B-PER"]}, {"answers": ["Paris", "paris"]}])
def test_a_sequence_or_a_list_of_alternatives_is_not_taken_for_tags(rows, row):
    found = rows([{"question": "Where?"} | row, *[{"question": "Why?", "answer": "So."}] * 30])
    assert "is a list, not text; if it is a set of tags, name it in `columns.tags`" in found.rejected[1]


@pytest.mark.parametrize("header", [["prompt", "response"], ["text", "labels"]])
def test_a_list_that_is_given_as_text_keeps_its_order(table, header):
    cells = [f'["Zoe {n}","Ann {n}"]' for n in range(8)]
    assert answers(table(header, [[cell] for cell in cells])) == cells


def test_labels_that_are_made_of_other_labels_raise_the_question(table):
    cells = [[", ".join(tags)] for tags in SETS if tags]
    with pytest.raises(InputError, match="Are they tags") as error:
        table(["text", "label"], cells)
    assert proposed(error) == [{"prompt": "text", "tags": "label"}, {"prompt": "text", "response": "label"}]
    for found in (table(["text", "label"], cells, **proposed(error)[1]), table(["prompt", "response"], cells)):
        assert ("Are they tags" in found.notices, answers(found)[1]) == (True, "love, joy")


@pytest.mark.parametrize(
    "labels",
    [
        ["Smith, John", "Smith, Jane", "Doe, John", "Doe, Jane"],
        ["billing", "billing|refund", "billing|late", "other"],
        ["1", "2", "500", "1,500", "2,500"],
        ["(A)", "(B)", "[C]"],
        ["[4, 1]", "[5, 2]"],
    ],
)
def test_a_label_may_hold_a_separator_or_brackets(table, labels):
    found = table(["text", "label"], [[label] for label in labels * 4])
    assert (answers(found), "tags" in found.notices) == (labels * 4, False)


def test_a_question_needs_no_tags_and_takes_none_for_a_role():
    shaper = Shaper(Source(source="a.csv", columns={"prompt": "said", "tags": ["system", "video"]}), None)
    for row in ({"said": "Hi"}, {"said": "Hi", "system": "1", "video": "0"}):
        assert shaper.question(row, "a.csv", 2).messages == [{"role": "user", "content": "Hi"}]


def test_a_teacher_is_asked_for_the_rows_without_tags():
    shaper = TaughtShaper(Source(source="a.csv", columns={"tags": "felt"}), None)
    found = [shaper.examples({"text": "Hi", "felt": cell}, "a.csv", 2)[0].is_taught for cell in ("joy", "")]
    assert found == [False, True]


def test_the_answer_is_named_once(table):
    with pytest.raises(InputError, match="`response` and `tags` both name the answer"):
        table(["text", *NAMES], flags(), response="joy", tags=NAMES)


@pytest.mark.parametrize(
    ("given", "labels", "are_tags"),
    [
        (ANSWERS, ["anger", "joy", "love"], True),
        ([*ANSWERS, "[]", "None of them.", *["[]"] * 500], ["anger", "joy", "love"], True),
        (["[a]", "[b]"] * 2, ["[a]", "[b]"], False),
        ([json.dumps([f"Ann {n}", f"Bo {n}"]) for n in range(9)], [], False),
        (['["O", "O", "B"]', '["B", "I", "I"]'] * 9, [], False),
        ([*ANSWERS, *NAMES * 3], [], False),
    ],
)
def test_what_counts_as_tags(given, labels, are_tags):
    finder = finder_of(given)
    assert (list(finder.labels), finder.are_tags, finder.is_ruled_out) == (labels, are_tags, False)


def test_each_tag_gets_held_out_rows(tmp_path):
    # No two rows of a rare tag have the same list.
    tags = [[f"common{n % 13}", *([f"rare{n % 20}"] if n < 240 else [])] for n in range(3000)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text(n), "tags": each} for n, each in enumerate(tags)])
    stored = split(path, "sft", holdout=None)[0]
    counts = Counter(tag for row in stored.examples("held_out") for tag in json.loads(row.answer["content"]))
    assert min(counts[f"rare{n}"] for n in range(20)) == 3
