"""Files that could be read as other rows than they hold."""

import csv
import io
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.test_reading import A, U, rows_of, seeded
from tests.support.data import read, tokenized
from tests.support.projects import write_jsonl
from tunelathe.data.readers.number_formats import shown_number
from tunelathe.errors import InputError
from tunelathe.site.access import Access

S = {"role": "system", "content": "system"}
prose = st.text(st.sampled_from('ab "\n'), max_size=8).map(lambda text: f"x{text}")


@seeded
@given(st.lists(st.builds(lambda a, b: {"prompt": a, "response": b}, prose, prose), min_size=1, max_size=4))
def test_quoted_tsv_with_cells_of_several_lines(rows):
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows([rows[0], *map(dict.values, rows)])
    assert rows_of(text.getvalue().encode(), "a.tsv") == rows


def test_tsv_quotes_are_text_unless_that_is_in_doubt():
    plain = b'prompt\tresponse\n"Hi" he said\ta\n"open\tb\n'
    assert [row["prompt"] for row in rows_of(plain, "a.tsv")] == ['"Hi" he said', '"open']
    with pytest.raises(InputError, match="Save it as CSV"):
        rows_of(b'prompt\tresponse\nq\t"if x:\n\ty"\n', "a.tsv")


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_converted_line_ends_change_no_cell(end):
    clean = 'prompt,response\np,"one\ntwo"\n'
    assert rows_of(clean.replace("\n", end).encode(), "a.csv") == [{"prompt": "p", "response": "one\ntwo"}]
    assert rows_of(b'prompt,response\np,"one\r\ntwo"\n', "a.csv")[0]["response"] == "one\r\ntwo"


def test_a_row_cut_by_a_line_break_is_reported(tmp_path):
    (path := tmp_path / "a.txt").write_text("prompt,response,topic\np,r,t\nq,first\nsecond, third,t\n")
    assert "1 rows have fewer cells than the header, first line 3" in read(path).notices


def test_workbook_cells(tmp_path):
    book = openpyxl.Workbook()
    shown = [(2.5, "0", "3"), (0.125, "0.00", "0.13"), (0.256, "0.0%;-0.0%", "25.6%"), (4.5, '"$"0.00', "$4.50")]
    book.active.append(["system", "prompt", "response", "input"])
    for line, (value, style, _) in enumerate(shown, 2):
        book.active.append(["s", "p", value])
        book.active[f"C{line}"].number_format = style
    book.active.append(["s", "p", "r", "=1+1"])
    book.active.merge_cells("A2:A5")
    book.save(tmp_path / "a.xlsx")

    found = read(tmp_path / "a.xlsx")

    assert found.texts == [["s", "p", text] for *_, text in shown]
    assert "the formula in D6 has no value" in found.rejected[6]


@pytest.mark.parametrize(
    ("value", "style", "shown"),
    [
        (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
        (-1234.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$(1,234.50)"),
        (-3, "0.0;[Red]-0.0", "-3.0"),
        (-7, "000", "-007"),
        (2.5, '0.##" kg"', "2.5 kg"),
        (12345, "#,###", "12,345"),
        (123456789012, "0.00E+00", "123456789012"),
        (0.1 + 0.2, "General", "0.3"),
        (0.5, "# ?/?", None),
        (5550100, "000\\-0000", None),
    ],
)
def test_a_number_is_read_as_its_format_shows_it_or_not_at_all(value, style, shown):
    assert shown_number(value, style) == shown


def test_json_layouts_that_look_like_others():
    staff = [{"role": "CEO", "prompt": "p", "response": "r"}] * 2
    assert rows_of(json.dumps(staff, indent=1).encode(), "a.json") == staff
    for rows in ([{"examples": [{"a": "b"}], "prompt": "p"}] * 2, [[U, A]] * 2):
        assert rows_of("\n".join(map(json.dumps, rows)).encode(), "a.jsonl") == rows


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"prompt": json.dumps([U], sort_keys=True), "completion": json.dumps([A], indent=1)}, ["user", "assistant"]),
        ({"prompt": "p", "response": {"from": "Oslo"}}, ["p", '{"from": "Oslo"}']),
        ({"prompt": "p", "response": '[{"role": "CEO", "text": "t"}]'}, ["p", '[{"role": "CEO", "text": "t"}]']),
        ({"prompt": json.dumps([U, A]), "response": json.dumps([U, A])}, [json.dumps([U, A])] * 2),
        ({"prompt": "p", "response": str([{"role": "user"}])}, ["p", "[{'role': 'user'}]"]),
        ({"messages": [S, U], "response": "last"}, ["system", "user", "last"]),
        ({"messages": [U, A, U], "answer": None}, ["user", "assistant", "user"]),
        ({"question": "use", "chosen": [U, A], "rejected": [U, A | {"content": "no"}]}, ["user"]),
        ({"prompt": [S, U], "chosen": [U, A], "rejected": [U, A | {"content": "no"}]}, ["system", "user"]),
    ],
)
def test_rows_keep_their_turns(tmp_path, row, texts):
    assert read(write_jsonl(tmp_path / "a.jsonl", [row])).texts == [texts]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": str([U]), "completion": str([A])}, "not JSON"),
        ({"prompt": {"0": "p", "1": "q"}, "response": {"0": "r", "1": "s"}}, "orient='records'"),
        ({"prompt": [U, A], "completion": " more"}, "ends in an assistant turn"),
        ({"prompt": "other", "chosen": [U, A], "rejected": [U, A | {"content": "no"}]}, "the prompt differs"),
        ({"chosen": "It is blue.", "rejected": "It is green."}, "`prompt` column"),
        ({"prompt": "p", "response": [{"type": "PER"}]}, "write it as a string"),
        *(({"messages": [U, A | {key: False}]}, "no assistant turn") for key in ("loss", "train", "loss_mask")),
    ],
)
def test_rows_that_would_teach_something_else(tmp_path, row, reason):
    assert reason in read(write_jsonl(tmp_path / "a.jsonl", [row])).rejected[1]


def test_reasoning_before_a_call(tmp_path):
    call = {"from": "function_call", "value": '<think>Hm.</think>\n{"name": "f", "arguments": {}}'}
    reply = read(write_jsonl(tmp_path / "a.jsonl", [{"conversations": [U, call]}])).examples[0].messages[1]
    assert (reply["content"], reply["tool_calls"][0]["function"]["name"]) == ("<think>Hm.</think>\n", "f")


@pytest.mark.parametrize("first", ["maybe", ""])
def test_an_undesirable_answer_is_never_learnt_whatever_row_comes_first(tmp_path, first):
    rows = [{"prompt": "p", "completion": "c", "Label ": label} for label in (first, False)]
    assert "looks like kto data" in read(write_jsonl(tmp_path / "a.jsonl", rows), "sft").rejected[2]


def test_an_entry_reads_only_the_columns_that_it_names(tmp_path):
    write_jsonl(tmp_path / "rows" / "part0.jsonl", [{"input": "i", "question": "q", "target": "t"}])
    entry = {"file_name": "rows", "split": "train"}
    info = {name: entry | {"columns": {"prompt": name, "response": "target"}} for name in ("input", "question")}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    assert [read(f"{tmp_path}/dataset_info.json#{name}").texts for name in info] == [[["i", "t"]], [["q", "t"]]]


@pytest.mark.parametrize(
    "names",
    [("train", "valid"), ("training_set", "validation_set"), ("train_test/train", "train_test/test")],
)
def test_held_out_files_are_not_trained_on(tmp_path, names):
    folder = tmp_path / "rows"
    paths = [write_jsonl(folder / f"{name}.jsonl", [{"prompt": "p", "response": name}]) for name in names]
    with pytest.raises(InputError, match="split: train"):
        read(folder)
    assert read({"source": str(folder), "split": "train"}).texts == [["p", names[0]]]
    assert "so every row of" in read({"source": str(paths[1]), "split": "other"}).notices


@pytest.mark.parametrize("name", ["test", "tickets_test", "test_set/a", "validation-00000-of-00001"])
def test_a_held_out_file_beside_unnamed_ones_is_not_trained_on(tmp_path, name):
    for each in ("tickets", name):
        write_jsonl(tmp_path / "rows" / f"{each}.jsonl", [{"text": each}])
    with pytest.raises(InputError, match="split: train"):
        read(tmp_path / "rows")
    assert [e.text for e in read({"source": str(tmp_path / "rows"), "split": "train"}).examples] == ["tickets"]


def test_words_in_a_name_that_are_no_split(tmp_path):
    for name in ("train/sales_training", "train/software_testing", "train/dev_ops", "test/chat"):
        write_jsonl(tmp_path / "rows" / f"{name}.jsonl", [{"text": name}])
    assert len(read({"source": str(tmp_path / "rows"), "split": "train"}).rows) == 3
    assert len(read(tmp_path / "rows" / "train").rows) == 3


def test_a_bundle_in_a_folder_is_split_too(tmp_path):
    (tmp_path / "rows").mkdir()
    with zipfile.ZipFile(tmp_path / "rows" / "data.zip", "w") as bundle:
        for name in ("train", "test"):
            bundle.writestr(f"{name}.jsonl", json.dumps({"text": name}))
    assert [e.text for e in read({"source": str(tmp_path / "rows"), "split": "test"}).examples] == ["test"]


def test_shards_of_an_earlier_save_are_refused(tmp_path):
    import datasets

    for shards in (2, 1):
        datasets.Dataset.from_dict({"text": ["a", "b"]}).save_to_disk(tmp_path / "rows", num_shards=shards)
    with pytest.raises(InputError, match="two saves"):
        read(tmp_path / "rows")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt_ids": [5, 6], "chosen_ids": [7, 8], "rejected_ids": [9]},
        {"prompt_input_ids": [5, 6], "chosen_input_ids": [5, 6, 7, 8], "rejected_input_ids": [5, 6, 9]},
        {"input_ids": [5, 6, 7, 8], "loss_mask": [0, 0, 1, 1]},
    ],
)
def test_tokens_keep_their_prompt_untrained(tmp_path, row):
    first = read(write_jsonl(tmp_path / "a.jsonl", [row])).examples[0].tokens[0]
    assert (first.input_ids, first.trained) == ([5, 6, 7, 8], [False, False, True, True])


def test_packing_keeps_labels_and_long_rows(tmp_path, tiny_model):
    rows = [{"input_ids": [5, 6, 7, 2], "labels": [-100, -100, 7, -100]}, {"input_ids": [9] * 40}]
    blocks = tokenized(write_jsonl(tmp_path / "a.jsonl", rows), tiny_model, "pt", max_length=32).train
    assert [block[0].trained for block in blocks] == [[0, 0, 1, 0] + [1] * 28, [0] + [1] * 11]


def test_values_from_python(tmp_path):
    rows = "[{'prompt': numpy.int64(7), 'response': 'r', 'id': uuid.UUID(int=1)}, {'prompt': 'p', 'response': b'r'}]"
    (path := tmp_path / "make.py").write_text(f"import numpy, uuid\nrows = lambda: {rows}")
    found = read(path, access=Access(code=True))
    assert (found.texts, "binary" in found.rejected[2]) == ([["7", "r"]], True)


def test_parquet_columns(tmp_path):
    path, columns = tmp_path / "a.parquet", [pa.array(["p"]), pa.array(["r"]), pa.array([2**62], pa.timestamp("us"))]
    pyarrow.parquet.write_table(pa.table(columns, ["prompt", "response", "seen"]), path)
    assert read(path).texts == [["p", "r"]]
    pyarrow.parquet.write_table(pa.table(columns, ["prompt", "response", "response"]), path)
    assert "any of 'response', 'response_2' could be the response" in read(path).rejected[1]
    assert read({"source": str(path), "columns": {"response": 1}}).texts == [["p", "r"]]


def test_a_sample_is_drawn_from_the_rows_that_fit(tmp_path, tiny_model):
    from tunelathe.models.tokenizer import ChatTokenizer

    rows = [{"prompt": f"{n}", "response": "apple " * (1 + 200 * (n % 2))} for n in range(400)]
    source = {"source": str(write_jsonl(tmp_path / "a.jsonl", rows)), "samples": 30}

    found = read(source, tokenizer=ChatTokenizer(tiny_model), max_length=100)

    assert len({texts[0] for texts in found.texts}) == found.report["train_rows"] == 30
    assert f"{len(found.rejected)} of {30 + len(found.rejected)} rows" in found.report["problems"][0]


def test_an_empty_holdout_is_reported(tmp_path):
    assert "No row was held out" in read(write_jsonl(tmp_path / "a.jsonl", [{"text": "t"}]), holdout=0.01).notices
