import csv
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import needs
from tests.support.data import read
from tests.support.projects import cli, write_jsonl
from tunelathe.data.readers import File, json_rows, read_rows
from tunelathe.errors import InputError
from tunelathe.recipe.data import Source

U, A, T = ({"role": role, "content": role} for role in ("user", "assistant", "tool"))
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
cell = st.text(st.sampled_from('aé猫 ,;\t"\n\\[]{}0\u2028'), max_size=12).map(lambda text: f"x{text}")
tables = st.lists(st.builds(lambda a, b: {"prompt": a, "response": b}, cell, cell), min_size=1, max_size=6)


def rows_of(content, name):
    return [row for _, row in read_rows(io.BytesIO(content), File(name, Source(source=name)))]


@seeded
@given(tables, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["utf-8-sig", "utf-16"]))
def test_any_table_reads_back(rows, separator, end, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end).writerows(
        [["Title"], [], rows[0], *map(dict.values, rows)]
    )
    assert rows_of(text.getvalue().encode(encoding), "a.csv") == rows


@seeded
@given(tables, st.sampled_from([None, 2]), st.booleans(), st.integers(1, 40))
def test_any_json_reads_back_wherever_the_window_ends(rows, indent, as_array, chunk):
    text = "\n".join(json.dumps(value, indent=indent, ensure_ascii=False) for value in ([rows] if as_array else rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "CHUNK_CHARACTERS", chunk)
        assert rows_of(text.encode(), "a.jsonl") == rows_of(text.encode(), "a.json") == rows


@pytest.mark.parametrize(
    ("name", "count"),
    {
        "snips/train.jsonl": 560,
        "snips/test.jsonl": 140,
        "gsm8k/test.jsonl": 1319,
        "pandalm/pairs.jsonl": 836,
        "fastchat/dummy_conversation.json": 500,
        "openai-cookbook/drone_training.jsonl": 103,
        "llama-factory/dataset_info.json#identity": 91,
    }.items(),
)
def test_public_sets_read_whole(name, count):
    found = read(f"{needs.shared_data(name.partition('/')[0]).parent}/{name}")
    assert (len(found.rows), found.rejected) == (count, {})


def test_the_toy_set_loses_one_row_for_a_true_reason():
    found = read(needs.shared_data("openai-cookbook/toy_chat_fine_tuning.jsonl"))
    assert found.rejected == {4: "the assistant speaks before the user"}


def test_values_stay_as_written_in_every_format(tmp_path):
    values = ["4", "007", "2024-03-01", "NA", "None", "1.50"]
    (tmp_path / "a.csv").write_text(" Prompt ;RESPONSE\r\n;\r\n" + "".join(f"p;{value}\r\n" for value in values))
    spelt = ["4", *map(json.dumps, values[1:-1]), "1.50"]
    (tmp_path / "a.json").write_text("".join(f'{{"prompt": "p", "response": {value}}}\n' for value in spelt))
    table = pa.table({"prompt": ["p"] * 6, "response": values})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pa.ipc.new_stream(str(tmp_path / "a.arrow"), table.schema) as writer:
        writer.write(table)
    book = openpyxl.Workbook()
    for row in [["Title"], ["prompt", "response"], *(["p", value] for value in [4, 7, *values[2:-1], 1.5])]:
        book.active.append(row)
    book.active["B4"].number_format, book.active["B8"].number_format = "000", "0.00"
    book.save(tmp_path / "a.xlsx")
    for suffix in ("csv", "json", "parquet", "arrow", "xlsx"):
        assert read(tmp_path / f"a.{suffix}").texts == [["p", value] for value in values]


def test_an_unproven_encoding_is_named_not_guessed(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("prompt,response\np,café\n".encode("cp1252"))
    with pytest.raises(InputError, match="line 2 is not UTF-8"):
        read(path)
    assert read({"source": str(path), "encoding": "cp1252"}).texts == [["p", "café"]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_unicode_needs_no_encoding_and_a_mark_outranks_one(tmp_path, encoding):
    (path := tmp_path / "a.csv").write_text("prompt,response\np,café\n", encoding)
    named = {} if encoding.endswith(("le", "be")) else {"encoding": "cp1252"}
    assert read({"source": str(path)} | named).texts == [["p", "café"]]


def test_a_bad_byte_far_down_names_its_line_and_the_key(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(b'{"text": "%s"}\n' % (b"x" * 1000) * 500 + b'{"text": "caf\xe9"}\n')
    with pytest.raises(InputError, match=r"line 501 is not UTF-8.*`encoding: cp1252`"):
        read(path)


def test_limits_and_faults_name_their_line(tmp_path):
    lines = [
        '{"a": ' + "[" * 100_000,
        json.dumps({"text": "x" * 17_000_000}),
        '{"text": "a", "text": "b"}',
        '{"text": "ok"}',
    ]
    (path := tmp_path / "a.json").write_text("\n".join(['{"text": oops}', *lines]))
    found = read(path)
    for line, word in enumerate(["not valid JSON", "nested", "longer", "twice"], 1):
        assert word in found.rejected[line]
    assert [example.line for example in found.examples] == [5]
    path.write_text('[\n{"text": "a"},\n{"text": oops}]')
    with pytest.raises(InputError, match="line 3 is not valid JSON"):
        read(path)


@pytest.mark.parametrize(
    ("row", "objective", "reason"),
    [
        ({"messages": [A, U, A]}, None, "before the user"),
        ({"messages": [U, {"role": "asistant", "content": "a"}]}, None, "unknown role"),
        ({"messages": [U | {"content": [{"type": "image_url"}]}, A]}, None, "image_url"),
        ({"prompt": "p", "response": " "}, None, "empty"),
        ({"prompt": "p", "answer": "a", "output": "b"}, None, "could be the response"),
        ({"text": "t"}, "sft", "looks like pt data"),
        ({"prompt": "p", "completion": "c", "label": "false"}, "sft", "looks like kto data"),
        ({"prompt": "p", "completion": "c", "label": None}, "kto", "neither true nor false"),
    ],
)
def test_rejections(tmp_path, row, objective, reason):
    assert reason in read(write_jsonl(tmp_path / "a.jsonl", [row]), objective).rejected[1]


def test_shapes(tmp_path):
    call = {"from": "function_call", "value": '[{"name": "f", "arguments": {"a": 180, "b": 20.5}}]'}
    rows = [
        {"instruction": "i", "input": "x", "output": "o", "system": "s", "history": [["q", "a"]]},
        {"messages": [U | {"content": [{"type": "text", "text": t} for t in "ab"]}, A]},
        {"conversations": [U, call, T, T, A], "tools": '[{"name": "f"}]'},
    ]
    found = read(write_jsonl(tmp_path / "a.jsonl", rows))
    assert found.texts[:2] == [["s", "q", "a", "i\nx", "o"], ["ab", "assistant"]]
    assert repr(found.examples[2].messages[1]["tool_calls"][0]["function"]["arguments"]) == "{'a': 180, 'b': 20.5}"
    no = A | {"content": "no"}
    pairs = [{"prompt": "user", "chosen": "assistant", "rejected": "no"}, {"chosen": [U, A], "rejected": [U, no]}]
    examples = read(write_jsonl(tmp_path / "a.jsonl", pairs)).examples
    assert [(e.messages, e.chosen, e.rejected) for e in examples] == [([U], [A], [no])] * 2
    labelled = [{"prompt": "p", "completion": "c", "label": label} for label in ("false", "0", 0, True)]
    assert read(write_jsonl(tmp_path / "a.jsonl", labelled)).report["labels"] == {"desirable": 1, "undesirable": 3}


def test_the_command(tmp_path, tiny_model):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [U, A]}] * 2 + [{"messages": [U]}])
    shown = json.loads(cli("data", path, "--json", "--model", tiny_model, "--set=holdout=0").stdout)
    assert [row["messages"] for row in shown["rows"]] == [[U, A]] * 2
    assert shown["rows"][0]["sequences"][0]["trained"][-1] == 1
    assert (shown["duplicates"]["count"], shown["rejected"][0]["line"]) == (1, 3)
    assert "assistant: [[assistant]]" in cli("data", path).stdout


def test_several_columns_make_one_answer_and_sources_share_settings(tmp_path):
    row = {"text": "Play it", "Intent": "Play", "slots": {"year": 1999, "by": "Björk", "tags": [None]}, "output": "x"}
    shared = write_jsonl(tmp_path / "shared.jsonl", [row, {"text": "No slots", "Intent": "Stop"}])
    (table := tmp_path / "table.csv").write_text("slots;intent;text\n7;Rate;Rate it\n")
    own = {
        "source": str(shared),
        "columns": {"prompt": "text", "response": "Intent"},
        "system": "Own",
        "max_samples": 1,
    }

    found = read(
        [str(shared), str(table), own], system="All", columns={"prompt": "text", "response": ["intent", "slots"]}
    )

    assert found.texts == [
        ["All", "Play it", '{"intent": "Play", "slots": {"year": 1999, "by": "Björk", "tags": [null]}}'],
        ["All", "Rate it", '{"intent": "Rate", "slots": "7"}'],
        ["Own", "Play it", "Play"],
    ]
    assert found.rejected[2].startswith("no column 'slots' among")
