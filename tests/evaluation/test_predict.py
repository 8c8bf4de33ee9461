"""`predict`: what it reads, what it writes, and how it continues."""

import csv
import dataclasses
import json
from pathlib import Path

import openpyxl
import pyarrow.parquet as pq
import pytest

import tunelathe
from tests.support.endpoint import question
from tests.support.projects import command, document, steps, write_jsonl
from tunelathe.data.tokens import Case, write_cases
from tunelathe.errors import InputError
from tunelathe.evaluation import predict
from tunelathe.inference.chat import LocalChatModel
from tunelathe.work.base import Context
from tunelathe.work.kinds import Predict

pytestmark = pytest.mark.usefixtures("site")
REPLIES = ["=1+1", "@SUM(A1)", "-5", 'é, "quoted"\nline', "007"]


def read_jsonl(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_replies_stay_text_in_every_format(big):
    big.reply = lambda body: REPLIES[int(question(body))]
    write_jsonl(Path("in.jsonl"), [{"id": at, "prompt": str(at)} for at in range(len(REPLIES))])
    for suffix in ("jsonl", "json", "csv", "tsv", "xlsx", "parquet"):
        result = document("predict", "endpoint:big", "in.jsonl", "--output", f"out.{suffix}")
        assert (result["rows"], result["output"]) == (5, str(Path(f"out.{suffix}").absolute()))
    expected = [{"id": at, "prompt": str(at), "reply": reply} for at, reply in enumerate(REPLIES)]
    assert read_jsonl("out.jsonl") == json.loads(Path("out.json").read_text()) == expected
    assert pq.read_table("out.parquet").to_pylist() == expected
    cells = [row[2] for row in openpyxl.load_workbook("out.xlsx").active.iter_rows(min_row=2)]
    assert [(cell.value, cell.data_type) for cell in cells] == [(reply, "s") for reply in REPLIES]
    for suffix, dialect in (("csv", "excel"), ("tsv", "excel-tab")):
        with Path(f"out.{suffix}").open(encoding="utf-8-sig", newline="") as file:
            assert [row["reply"] for row in csv.DictReader(file, dialect=dialect)] == [
                "'=1+1",
                "'@SUM(A1)",
                *REPLIES[2:],
            ]


@pytest.mark.parametrize(
    "row",
    [
        {"text": "A pear"},
        {"question": "A pear", "answer": "ignored"},
        {"instruction": "A pear", "input": "", "output": ""},
        {"messages": [{"role": "user", "content": "A pear"}]},
        {"messages": [{"role": "user", "content": "A pear"}, {"role": "assistant", "content": "ignored"}]},
        {"conversations": [{"from": "human", "value": "A pear"}]},
        {
            "custom_id": "1",
            "url": "/v1/chat/completions",
            "body": {"messages": [{"role": "user", "content": "A pear"}]},
        },
        {"custom_id": "1", "params": {"model": "large", "messages": [{"role": "user", "content": "A pear"}]}},
        {"id": 1, "data": {"body": "A pear"}, "annotations": []},
        {"text": "A pear", "label": "animal", "answer": "reject", "sample_weight": 0.5},
        {"prompt": "A pear", "chosen": "ignored", "rejected": "too"},
    ],
)
def test_rows_of_any_shape_are_asked_without_their_answers(big, row):
    tunelathe.predict("endpoint:big", write_jsonl(Path("in.jsonl"), [row]), "out.jsonl")
    assert big.bodies[0]["messages"] == [{"role": "user", "content": "A pear"}]
    assert read_jsonl("out.jsonl") == [row | {"reply": "fruit"}]


def test_a_row_that_cannot_be_asked_keeps_its_place_and_no_column_is_lost():
    Path("in.csv").write_text("id,prompt,reply\n1,A pear,old\n2,,\n3,A horse,\n")
    result = tunelathe.predict("endpoint:big", "in.csv", "out.jsonl")
    assert [(row["id"], row["reply"]) for row in read_jsonl("out.jsonl")] == [
        ("1", "fruit"),
        ("2", None),
        ("3", "animal"),
    ]
    assert read_jsonl("out.jsonl")[0]["earlier_reply"] == "old"
    assert "1 of 3 rows get no reply" in result["notices"][0]


@pytest.mark.parametrize(
    ("output", "message"), [("out.txt", "names no format"), ("rows.jsonl", "the file that is read")]
)
def test_a_bad_output_is_refused_before_anything_is_asked(big, output, message):
    done = command("predict", "endpoint:big", "rows.jsonl", "--output", output)
    assert (done.returncode, message in done.stderr, big.bodies) == (2, True, [])


def test_columns_that_cannot_be_guessed_are_asked_for():
    write_jsonl(Path("in.jsonl"), [{"subject": "Help", "details": "A pear"}])
    with pytest.raises(InputError, match=r"data\.columns\.prompt"):
        tunelathe.predict("endpoint:big", "in.jsonl", "out.jsonl")
    tunelathe.predict("endpoint:big", "in.jsonl", "out.jsonl", overrides={"data.columns.prompt": "details"})
    assert read_jsonl("out.jsonl")[0]["reply"] == "fruit"


def test_it_continues_where_it_stopped_and_gives_the_same_file(tiny_model, monkeypatch, tmp_path):
    monkeypatch.setattr(predict, "_ROWS_AT_ONCE", 4)
    monkeypatch.setattr(predict, "_LEAST_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(predict, "_MOST_TIME_SAVING", 1e9)
    asking, asked = LocalChatModel.answer, []
    arguments, options = (str(tiny_model), "rows.jsonl"), {"overrides": {"benchmark.max_new_tokens": 4}}
    tunelathe.predict(*arguments, "whole.csv", store=tmp_path / "other", **options)

    def answer(chat, questions, *rest):
        asked.append(len(questions))
        if len(asked) == 3:
            raise KeyboardInterrupt
        return asking(chat, questions, *rest)

    monkeypatch.setattr(LocalChatModel, "answer", answer)
    with pytest.raises(KeyboardInterrupt):
        tunelathe.predict(*arguments, "out.csv", **options)
    assert not Path("out.csv").exists()
    result = tunelathe.predict(*arguments, "out.csv", **options)

    assert (asked, steps(result)[f"{tiny_model}:replies"]["metrics"]["continued_at"]) == ([4, 4, 2, 2], 8)
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


def test_a_reply_that_was_cut_off_is_marked_in_every_format(tiny_model, monkeypatch):
    asking = LocalChatModel.answer

    def answer(*arguments):
        return [dataclasses.replace(each, stopped=bool(at)) for at, each in enumerate(asking(*arguments))]

    monkeypatch.setattr(LocalChatModel, "answer", answer)
    Path("in.csv").write_text("id,text\n1,A pear\n2,A plum\n3,\n")
    for suffix in ("jsonl", "csv", "xlsx", "parquet"):
        tunelathe.predict(str(tiny_model), "in.csv", f"out.{suffix}", overrides={"benchmark.max_new_tokens": 2})
    marks = [True, False, None]
    assert [row["cut_off"] for row in read_jsonl("out.jsonl")] == marks
    assert pq.read_table("out.parquet")["cut_off"].to_pylist() == marks
    assert [cell.value for cell in openpyxl.load_workbook("out.xlsx").active["D"]] == ["cut_off", *marks]
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["cut_off"] for row in csv.DictReader(file)] == ["true", "false", ""]


def test_a_row_with_a_cell_too_many_keeps_its_text_and_gets_no_reply():
    Path("in.csv").write_text("text,label,label\nA pear,a,b\nA plum, or a horse,c,d\n")
    tunelathe.predict("endpoint:big", "in.csv", "out.csv")
    assert Path("out.csv").read_text() == "text,label,label,,reply\nA pear,a,b,,fruit\nA plum, or a horse,c,d,\n"


@pytest.mark.parametrize(
    ("text", "choice"),
    [("user,text\nann_14,A pear\n", {"prompt": "text"}), ("System,text\nOrchard,A pear\n", {"system": False})],
)
def test_a_column_that_has_two_readings_is_asked_about(big, text, choice):
    Path("in.csv").write_text(text)
    with pytest.raises(InputError, match=r"could (be|give) the"):
        tunelathe.predict("endpoint:big", "in.csv", "out.csv")
    tunelathe.predict("endpoint:big", "in.csv", "out.csv", overrides={"data.columns": choice})
    assert [body["messages"] for body in big.bodies] == [[{"role": "user", "content": "A pear"}]]


def test_a_versions_replies_have_its_own_cap(big, tmp_path):
    (tmp_path / "in").mkdir()
    case = Case(0, "A pear", [], [], "", [{"role": "user", "content": "A pear"}])
    write_cases(tmp_path / "in", [case])
    work = Predict(engine=None, endpoint={"url": big.url, "model": "m"}, defaults={"max_new_tokens": 900})
    predict.predict_replies(work, {"eval": tmp_path / "in"}, Context(tmp_path / "out"))
    assert big.bodies[0]["max_tokens"] == 900
