"""A column's role is taken only when one reading fits, and `columns` reaches whatever else a file holds."""

import json

import openpyxl
import pytest

from tests.support.data import read, settings
from tests.support.projects import write_jsonl
from tunelathe.errors import InputError

ASK = {"role": "user", "content": "When is the ferry?"}
SAID = {"role": "assistant", "content": "Noon."}
TICKETS = [["The kettle leaks, badly.", "returns"], ["Where is my order?", "shipping"], ["It is late.", "shipping"]]


@pytest.fixture
def table(tmp_path):
    def read_table(text, name="a.csv", objective=None, data=None, **keys):
        (tmp_path / name).write_text(text)
        return read({"source": str(tmp_path / name)} | keys, objective, **data or {})

    return read_table


@pytest.fixture
def rows(tmp_path):
    def read_rows(*values, objective=None, data=None, **keys):
        return read({"source": str(write_jsonl(tmp_path / "a.jsonl", values))} | keys, objective, **data or {})

    return read_rows


@pytest.mark.parametrize(
    ("header", "first", "rival"),
    [
        ("user,text,answer", "Ann Marie van der Berg", "text"),
        ("User,what they wrote,output", "ann@example.com", "what they wrote"),
        ("user,input,output", "u17", "input"),
        ("problem,description,solution", "Leak", "description"),
    ],
)
def test_an_author_or_a_heading_is_not_taken_for_the_prompt(table, header, first, rival):
    text = f"{header}\n{first},The kettle leaks.,returns\n{first},Where is my order?,shipping\n"
    with pytest.raises(InputError, match=f"either '{rival}' or .*`columns: {{prompt: {rival}}}`"):
        table(text)
    assert table(text, columns={"prompt": rival}).texts[0] == ["The kettle leaks.", "returns"]


@pytest.mark.parametrize(
    "text",
    [
        "user,assistant,notes\nHello,Hi.,typed in by the night shift\n",
        "user,response,text\nHello,Hi.,### User: Hello ### Bot: Hi.\n",
        "prompt,response,description\nHello,Hi.,a greeting and its answer\n",
    ],
)
def test_a_short_prompt_that_has_no_rival_is_read(table, text):
    assert table(text).texts == [["Hello", "Hi."]]


def test_a_column_does_not_replace_the_system_prompt_that_was_given(table):
    text = "System,Question,Answer\nCRM,It is slow.,apps\n,It is down.,apps\nMail,It is full.,office\n"
    with pytest.raises(InputError, match=r"both the column 'System' and `system`.*system: false.*system: System"):
        table(text, system="Route it.")
    assert {row[0] for row in table(text, system="Route it.", columns={"system": False}).texts} == {"Route it."}
    chosen = table(text, system="Route it.", columns={"system": "System"})
    assert [row[0] for row in chosen.texts] == ["CRM", "Route it.", "Mail"]


def test_a_given_system_prompt_fills_gaps_but_is_never_left_without_effect(rows):
    own = {"system": "You are brief.", "prompt": "p", "response": "r"}
    assert [row[0] for row in rows(own, own | {"system": ""}, system="Sort.").texts] == ["You are brief.", "Sort."]
    with pytest.raises(InputError, match="could give the system prompt"):
        rows(own, own, data={"system": "Sort."})


def test_a_text_is_trained_with_its_class_only_if_one_column_is_that(rows):
    values = [{"text": text, "label": label, "split_of": "x"} for text, label in TICKETS]
    assert rows(*values, objective="sft").texts == TICKETS
    with pytest.raises(InputError, match=r"response: label}` or `columns: {prompt: text, response: label_text}"):
        rows(*(row | {"label_text": "other"} for row in values))


def test_repeated_names_are_chosen_between_by_position(table):
    text = "Notes,Question,Notes,Answer,Answer\nold,Why?,new,first,second\n"
    assert "`columns: {response: 3}` with `header: true`" in table(text).rejected[2]
    assert "could be the prompt" in table(text, columns={"prompt": "Notes", "response": 3}).rejected[2]
    assert table(text, columns={"response": 4}, header=True).texts == [["Why?", "second"]]
    assert table(text, columns={"prompt": "Notes_2", "response": 3}).texts == [["new", "first"]]


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.txt", "\t"), ("a.csv", ";"), ("a.csv", "\t")])
@pytest.mark.parametrize("header", [[], [["text", "queue"]], [["0", "1"]]])
def test_columns_by_position_lose_no_row_and_train_on_no_header(table, name, separator, header):
    text = "".join(separator.join(row) + "\n" for row in header + TICKETS)
    assert table(text, name, columns={"prompt": 0, "response": 1}).texts == TICKETS


def test_a_workbook_with_no_header(tmp_path):
    book = openpyxl.Workbook()
    for text, label in TICKETS:
        book.active.append([label, None, text])
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx", columns={"prompt": 2, "response": 0}).texts == TICKETS


def test_a_first_line_that_may_be_a_header_is_asked_about(table):
    columns = {"prompt": 0, "response": 1}
    with pytest.raises(InputError, match="line 1 could be a header or a row"):
        table("Why?,question\nGo.,order\n", columns=columns)
    assert len(table("Why?,question\nGo.,order\n", columns=columns, header=False).rows) == 2
    assert len(table("Why?,question\nHow?,question\n", columns=columns).rows) == 2
    assert table("Subject,Queue\nGo.,order\n", columns=columns, header=True).texts == [["Go.", "order"]]
    assert "3 cells in a table of 2" in table("Go.,a\nStop, now,b\nWait.,c\n", columns=columns).rejected[2]


def test_lines_of_facts_may_stand_above_a_header_with_one_usual_name(table):
    text = "Exported,5 March\nBy,Ann\nid,text,queue\n1,Why?,a\n"
    assert table(text, objective="pt").examples[0].text == "Why?"


def test_a_note_beside_a_table_spoils_no_row(table):
    assert table("prompt,response,,\np,r,,see me\nq,s,,\n").texts == [["p", "r"], ["q", "s"]]


def test_columns_reach_nested_fields_and_json_text(rows):
    row = {"in": {"Body Text": "Why?"}, "out": json.dumps({"a.b": [{"v": "no"}, {"v": "yes"}]})}
    assert "paths such as 'in.Body Text'" in rows(row).rejected[1]
    for path in ("out.a.b.1.v", "out.a.b[-1].v"):
        assert rows(row, columns={"prompt": "in.body_text", "response": path}).texts == [["Why?", "yes"]]
    assert "no column 'out.c'" in rows(row, columns={"prompt": "in.body_text", "response": "out.c"}).rejected[1]
    with pytest.raises(InputError, match="keys have no positions"):
        rows(row, columns={"prompt": 0})


@pytest.mark.parametrize("wrong", [-1, True, 1.5])
def test_what_is_no_column_is_refused(wrong):
    with pytest.raises(InputError, match="a position counted from 0"):
        settings("a.csv", columns={"prompt": wrong})


def test_position_0_and_false_are_told_apart_in_keys():
    zero, false = (settings("a.csv", columns={"system": value}).identity()["columns"] for value in (0, False))
    assert (json.dumps(zero["system"]), json.dumps(false["system"]), "split" in zero) == ("0", "false", False)


def test_a_source_that_is_lost_whole_stops_the_run_however_small(tmp_path):
    many = write_jsonl(tmp_path / "many.jsonl", [{"ticket": f"t{n}", "queue": "q"} for n in range(50)])
    few = write_jsonl(tmp_path / "few.jsonl", [{"messages": [ASK, SAID]}])
    found = read([str(many), str(few)], columns={"prompt": "ticket", "response": "queue"})
    assert found.report["problems"][0].startswith("No row of few.jsonl")


def test_kto_stops_without_both_labels(rows):
    assert "KTO needs both" in rows({"prompt": "p", "completion": "c", "label": True}).report["problems"][0]


def split_rows(*parts, name="split"):
    return [{"prompt": str(n), "response": "r", name: part} for n, part in enumerate(parts)]


@pytest.mark.parametrize(
    "values",
    [
        split_rows("TRAIN", "TEST", "TRAIN", "VALIDATION"),
        split_rows("training", "Held out", "training", "dev", name="Data Set"),
        split_rows(*({"dataset_split": [part]} for part in ("train", "test", "train", "test")), name="metadata"),
    ],
)
def test_a_files_own_split_is_the_holdout(rows, values):
    found = rows(*values, data={"holdout": 0.99})
    assert [row.is_held_out for row in found.rows] == [False, True, False, True]


def test_rows_marked_for_testing_are_never_trained_on(rows, tmp_path):
    values = split_rows("train", "test", "validation")
    both = rows(*values, data={"eval": str(tmp_path / "a.jsonl")})
    assert [(row.is_held_out, row.example.line) for row in both.rows] == [(True, 2), (True, 3), (False, 1)]
    assert both.report["problems"] == []
    assert [example.line for example in rows(*values, split="validation").examples] == [3]
    assert not any(row.is_held_out for row in rows(*values, columns={"split": False}).rows)


@pytest.mark.parametrize("part", ["train", "test"])
def test_a_file_that_is_one_whole_split_is_held_out_by_hash(rows, part):
    marked, plain = (rows(*split_rows(*[part] * 40, name=name), data={"holdout": 0.3}) for name in ("split", "note"))
    assert [row.is_held_out for row in marked.rows] == [row.is_held_out for row in plain.rows]
    assert 0 < marked.report["eval_rows"] < 40


@pytest.mark.parametrize(
    "extra", [{"ignore_loss": True}, {"doNotTrain": 1}, {"turn_weight": 0}, {"meta": {"loss_mask": 0}}]
)
def test_an_unknown_key_that_speaks_of_training_stops_the_run(rows, extra):
    with pytest.raises(InputError, match=r"a\.jsonl, line 100 has '.*' inside a turn"):
        rows(*[{"messages": [ASK, SAID | {"constraints": 1}]}] * 99, {"messages": [ASK, SAID | extra]})


@pytest.mark.parametrize(("name", "off"), [("weight", 0), ("sample_weight", "0.0"), ("skip_training", True)])
def test_a_rows_own_mask_is_honoured_or_stops_the_run(rows, name, off):
    row = {"messages": [ASK, SAID]}
    found = rows(row | {name: None}, row | {name: off})
    assert (len(found.rows), list(found.rejected), found.report["problems"]) == (1, [2], [])
    with pytest.raises(InputError, match="weight: false"):
        rows(row | {name: [0, 1]})
    assert len(rows(row | {name: [0, 1]}, columns={"weight": False}).rows) == 1


def test_a_parcels_weight_is_no_mask(table):
    assert len(table("prompt,response,weight\np,r,0\nq,s,2.5\n").rows) == 2


@pytest.mark.parametrize("objective", [None, "sft"])
@pytest.mark.parametrize("name", ["labeler", "Target date", "class_confidence", "predicted_label", "classroom"])
def test_a_name_that_only_holds_a_class_word_is_not_the_response(rows, name, objective):
    values = [{"text": text, name: str(number)} for number, (text, _) in enumerate(TICKETS)]
    with pytest.raises(InputError, match=f"`columns: {{prompt: text, response: {name}}}`.*objective: pt"):
        rows(*values, objective=objective)
    with pytest.raises(InputError, match="response: queue"):
        rows(*(row | {"queue": queue} for row, (_, queue) in zip(values, TICKETS, strict=True)), objective=objective)


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("user,问题,answer", "王小明,水壶漏水了。", "李娜,我的订单在哪里"),
        ("User,Complaint,Response", "Ann Marie van Berg,The kettle leaks.", "José María de la Cruz,Where is it?"),
        ("Problem,Details,Solution", "My kettle is broken.,It leaks at the base.", "Where is it?,I paid in May."),
        ("Problem,What happened,Solution", "Kettle leaks at base,It drips all day.", "Late order,I paid in May."),
    ],
)
def test_a_second_text_is_not_dropped_in_silence(table, header, first, second):
    text = f"{header}\n{first},returns\n{second},shipping\n"
    prompt, rival, _ = header.split(",")
    with pytest.raises(InputError, match=f"{{prompt: {rival}}}.*{{prompt: {prompt}, input: {rival}}}"):
        table(text)
    assert table(text, columns={"prompt": prompt, "input": rival}).texts[0] == [first.replace(",", "\n"), "returns"]


@pytest.mark.parametrize("header", ["user,notes,response", "question,reasoning,answer"])
def test_a_whole_question_has_no_rival_of_another_name(table, header):
    assert table(f"{header}\nWhen is it?,It was in the table.,Noon.\n").texts == [["When is it?", "Noon."]]


def test_verdicts_beside_a_label_are_not_taken_for_answers(table):
    text = "input,label,answer\nIt leaks.,returns,accept\nIt is late.,returns,reject\n"
    with pytest.raises(InputError, match=r"a verdict on 'label'.*{response: label}.*{response: answer}"):
        table(text)
    found = table(text, columns={"response": "label"})
    assert (found.texts, found.rejected) == ([["It leaks.", "returns"]], {3: "its annotator rejected it"})
    assert [row[1] for row in table(text, columns={"response": "answer"}).texts] == ["accept", "reject"]


@pytest.mark.parametrize(
    ("name", "training", "held_out"),
    [
        ("split", "train_sft", "test_sft"),
        ("split", "", "test"),
        ("split", None, "validation_matched"),
        ("splits", ["train"], ["test"]),
        ("fold", "train", "test"),
        ("fold", 3, "test"),
        ("is_test", False, True),
        ("Is Holdout", "", "yes"),
        ("is_train", 1, 0),
        ("extra_info", {"split": "train"}, {"split": "test"}),
        ("info", "{}", json.dumps({"origin": {"is_test": True}})),
    ],
)
def test_each_spelling_of_a_split_holds_its_rows_out(rows, name, training, held_out):
    found = rows(*split_rows(training, held_out, training, name=name), data={"holdout": 0.99})
    assert [row.is_held_out for row in found.rows] == [False, True, False]


def test_only_the_held_out_rows_need_have_the_key(rows):
    found = rows(*split_rows(*[""] * 30, name="note"), split_rows("test")[0] | {"prompt": "another"})
    assert [row.example.line for row in found.rows if row.is_held_out] == [31]


def test_a_flag_that_has_two_readings_is_asked_about_and_flags_add_up(rows):
    flags = [(0, 0), (1, 0), (0, 1)]
    values = [
        {"prompt": f"p{valid}{test}", "response": "r", "is_valid": valid, "is_test": test} for valid, test in flags
    ]
    with pytest.raises(InputError, match=r"{split: is_valid}.*{weight: is_valid}"):
        rows(*values)
    assert [row.is_held_out for row in rows(*values, columns={"split": "is_valid"}).rows] == [False, True, True]
    assert [example.line for example in rows(*values, columns={"weight": "is_valid"}).examples] == [2]


def test_a_split_is_chosen_by_its_whole_name_or_its_kind(rows):
    values = split_rows("train_sft", "train_gen", "test_sft")
    assert [len(rows(*values, split=name).rows) for name in ("train_sft", "train")] == [1, 2]


def test_where_a_row_came_from_is_no_split(rows):
    assert not any(row.is_held_out for row in rows(*split_rows("alpaca", "unit_test", name="dataset")).rows)


@pytest.mark.parametrize(
    ("on", "off"),
    [
        ({"should_train": True}, {"should_train": False}),
        ({"doNotTrain": 0}, {"doNotTrain": 1}),
        ({"metadata": {}}, {"metadata": {"weight": 0}}),
        ({"extra": '{"sample_weight": 1}'}, {"extra": '{"sample_weight": 0}'}),
    ],
)
@pytest.mark.parametrize("row", [{"messages": [ASK, SAID]}, {"prompt": "p", "response": "r"}])
def test_a_flag_of_any_spelling_or_depth_masks_its_row(rows, row, on, off):
    found = rows(row | on, row | off)
    assert (len(found.rows), list(found.rejected), found.report["problems"]) == (1, [2], [])


@pytest.mark.parametrize("name", ["only_last_turn_loss", "train_on_last_turn_only", "mask_history"])
def test_a_row_may_train_only_its_last_reply(rows, name):
    found = rows(*({"messages": [ASK, SAID] * 2, name: flag} for flag in (True, False)))
    assert [[turn.get("weight") for turn in row.messages[1::2]] for row in found.examples] == [[0, None], [None, None]]


@pytest.mark.parametrize(
    "extra",
    [{"train_on_turns": [1]}, {"roles_to_train": "all"}, {"metadata": {"weight": 0.5}}, {"keep_loss_off": True}],
)
def test_a_rows_key_that_speaks_of_training_unclearly_stops_the_run(rows, extra):
    row = {"messages": [ASK, SAID]} | extra
    with pytest.raises(InputError, match=r"line 1 has .* speaks of training.*`weight: 0`.*weight: false"):
        rows(row)
    assert len(rows(row, columns={"weight": False}).rows) == 1


def test_facts_about_training_are_no_masks(rows):
    assert len(rows({"messages": [ASK, SAID], "loss": 1.7, "training_date": "May", "constraints": [1]}).rows) == 1


def test_a_nested_weight_that_is_the_response_is_no_mask(rows):
    assert rows({"prompt": "p", "meta": {"weight": 0}}, columns={"response": "meta.weight"}).texts == [["p", "0"]]
