"""A table comes back from `predict` with every cell as it was."""

import csv
import datetime
import decimal
import io
import json
import tempfile
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Font
from openpyxl.worksheet.table import Table

from tests.data.test_reading import seeded
from tunelathe.data.carry import Added, carry
from tunelathe.data.rows import source_rows
from tunelathe.data.writers import Line, write_grid
from tunelathe.errors import InputError
from tunelathe.recipe.data import Source


def carried(path, suffix=None, reply="re {}".format, **keys):
    """The path of the copy, in which each row that is read has the reply for its line."""
    source = Source(source=str(path), **keys)
    paths = {path.name: path}
    replies = [{"reply": reply(line)} for _, line, _ in source_rows(paths, source, [])][: source.max_samples]
    target = path.with_name(f"out{suffix or path.suffix}")
    carry(paths, source, Added(["reply"], lambda: iter(replies), len(replies), ["cut_off"]), target, target.suffix)
    return target


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def grid(text, separator=","):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))


def sheet_values(path):
    return [list(row) for row in openpyxl.load_workbook(path).active.iter_rows(values_only=True)]


cells = st.one_of(
    st.sampled_from(["", "007", "1,50", "+44 20 7946 0000", "-3.5%", "03/04/2024", "NA", " x ", "@ann", "'quoted"]),
    st.text(st.sampled_from('aé ,;"\n'), max_size=6),
)


@seeded
@given(
    st.lists(st.sampled_from(["", "Note", "Note", "label", "id"]), max_size=4),
    st.lists(st.lists(cells, max_size=6), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([".csv", ".xlsx"]),
)
def test_any_table_comes_back_cell_for_cell(tmp_path_factory, names, rows, separator, end, encoding, suffix):
    table = [["March"], [], ["prompt", "answer", *names], *rows]
    text = io.StringIO()
    quoting = csv.QUOTE_ALL if separator == "\t" else csv.QUOTE_MINIMAL
    csv.writer(text, delimiter=separator, lineterminator=end, quoting=quoting).writerows([*table, ["last"]])
    path = saved(tmp_path_factory.getbasetemp() / "any.csv", text.getvalue().encode(encoding))

    out = carried(path, suffix, lambda _: "a,\n;b")

    found = sheet_values(out) if suffix == ".xlsx" else grid(out.read_bytes().decode("utf-8-sig"), separator)
    found = [[cell or "" for cell in row] for row in found]
    column = found[2].index("reply")
    for number, (before, after) in enumerate(zip([*table, ["last"]], found, strict=True)):
        is_row = number > 2 and any(cell.strip() for cell in before)
        assert "".join(before[column:]).strip() == ""
        assert after[: len(before)][:column] == before[:column]
        assert number == 2 or "".join(after[column:]).strip() == ("a,\n;b" if is_row else "")


def test_a_csv_file_keeps_its_own_spelling(tmp_path):
    lines = ["\ufeffsep=;", '"Inbox";', 'id;"text";reply;cut_off', '"007";A;old;', ";;", "8;B", "9;C;x;;extra"]
    out = carried(saved(tmp_path / "a.csv", "\r\n".join(lines)))
    lines[2:] = [
        "id;text;earlier_reply;earlier_cut_off;;reply",
        '"007";A;old;;;re 4',
        ";;",
        "8;B;;;;re 6",
        f"{lines[6]};re 7",
    ]
    assert out.read_bytes().decode() == "\r\n".join(lines)


@pytest.mark.parametrize(
    ("content", "reply", "start"),
    [("text\nA\n", "b", b"text"), ("text\nA\n", "é", b"\xef\xbb\xbf"), ("text\nÉ\n", "é", b"text")],
)
def test_a_byte_order_mark_is_added_only_for_the_replies_sake(tmp_path, content, reply, start):
    assert carried(saved(tmp_path / "a.csv", content), reply=lambda _: reply).read_bytes().startswith(start)


def test_a_tsv_file_without_quoting_gets_it_only_if_a_reply_needs_it(tmp_path):
    path = saved(tmp_path / "a.tsv", 'text\tid\n"Hi" he said\t1\n')
    assert carried(path).read_text() == 'text\tid\treply\n"Hi" he said\t1\tre 2\n'
    assert grid(carried(path, reply=lambda _: "a\nb").read_text(), "\t")[1] == ['"Hi" he said', "1", "a\nb"]


def test_a_table_with_no_header_gets_none_and_max_samples_ends_it(tmp_path):
    path = saved(tmp_path / "a.csv", "A,1\nB,2\nC,3\n")
    assert carried(path, columns={"prompt": 0}, max_samples=2).read_text() == "A,1,re 1\nB,2,re 2\n"


def test_every_cell_of_a_table_has_a_key_in_json(tmp_path):
    out = carried(saved(tmp_path / "a.csv", ",text,Tag,Tag\n0,A,x,y,extra\n"), ".jsonl")
    row = {"column_0": "0", "text": "A", "Tag": "x", "Tag_2": "y", "column_4": "extra", "reply": "re 2"}
    assert list(json.loads(out.read_text()).items()) == list(row.items())


def through_csv(folder, text):
    """What becomes of a text as a CSV file's own cell, as a cell from JSON, and as a reply."""
    with (folder / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text", "id"], [text, "1"]])
    own, _, reply = grid(carried(folder / "a.csv", reply=lambda _: text).read_text("utf-8-sig"))[1]
    assert grid(carried(folder / "a.csv", ".tsv").read_text("utf-8-sig"), "\t")[1][0] == own
    from_json = carried(saved(folder / "a.jsonl", json.dumps({"text": text})), ".csv")
    return own, grid(from_json.read_text("utf-8-sig"))[1][0], reply


@pytest.mark.parametrize(
    "text",
    [
        *("+44 (0) 20 7946", "-3.5%", "- a note (see above)", "@ann thanks!", "- Refund (partial)", "---"),
        *(
            "@john see item(s)",
            "- Fee (within 30 days)\n- Step (1)",
            "@ann great! [photo]",
            "+1 from me",
            "- 退款(部分)",
        ),
    ],
)
def test_text_that_runs_nothing_is_left_alone(tmp_path, text):
    assert through_csv(tmp_path, text) == (text, text, text)


@pytest.mark.parametrize(
    "text",
    [
        *('=HYPERLINK("x")', "@SUM(A1)", "-2+3+cmd|' /C calc'!A0", '\t+1+ IMAGE ("x")', "='file:///a'#$b.A1"),
        *("=NOW()", "+now()", "- sum (A1:A9)", '@ann see WEBSERVICE("x")', "+[a.xlsx]S!A1"),
    ],
)
def test_text_that_could_call_something_is_guarded(tmp_path, text):
    assert through_csv(tmp_path, text) == (f"'{text}",) * 3


@pytest.mark.parametrize("text", ['="007"', "=B2*2"])
def test_a_formula_that_calls_nothing_stays_only_in_a_csv_files_own_cell(tmp_path, text):
    assert through_csv(tmp_path, text) == (text, f"'{text}", f"'{text}")


@pytest.mark.parametrize("text", ["+1-555-0100", "-2*3", "+B2"])
def test_arithmetic_is_guarded_only_in_a_reply(tmp_path, text):
    assert through_csv(tmp_path, text) == (text, text, f"'{text}")


def test_nan_comes_back_in_json_and_is_a_missing_value_elsewhere(tmp_path):
    path = saved(tmp_path / "a.jsonl", '{"text": NaN, "n": NaN}\n{"text": "A", "n": 2}\n')
    assert carried(path).read_text().startswith('{"text": NaN, "n": NaN, "reply"')
    assert grid(carried(path, ".csv").read_text())[1] == ["", "", "re 1"]
    table = pq.read_table(carried(path, ".parquet"))
    assert (table["text"].to_pylist(), table["n"].to_pylist(), table["n"].type) == ([None, "A"], [None, 2], pa.int64())


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(("before", "after"), [({"version": 1.5}, {}), ({"by": {"team": "A"}}, {"count": 2}), ({}, {})])
def test_json_keeps_what_is_around_its_rows(tmp_path, before, after, indent):
    rows = [{"prompt": "A"}, {"prompt": "B"}]
    path = saved(tmp_path / "a.json", json.dumps(before | {"data": rows} | after, indent=indent))
    replied = [row | {"reply": "C"} for row in rows]
    assert json.loads(carried(path, reply=lambda _: "C").read_text()) == before | {"data": replied} | after


def test_a_list_beside_other_rows_is_not_read_alone(tmp_path):
    with pytest.raises(InputError, match="more beside the list"):
        carried(saved(tmp_path / "a.json", '{"train": [{"prompt": "A"}], "test": [{"prompt": "B"}]}'))


def test_a_new_workbook_has_types_and_no_named_file_ever_holds_its_rows(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    row = ["=A1", 7, 0.5, True, datetime.datetime(2024, 3, 5, 6, 30), datetime.date(2024, 3, 5)]

    def lines():
        for _ in range(3):
            assert list(folder.iterdir()) == []
            yield Line(row, [])

    write_grid(tmp_path / "a.xlsx", ".xlsx", lines)
    assert sheet_values(tmp_path / "a.xlsx") == [[*row[:-1], datetime.datetime(2024, 3, 5)]] * 3


def test_json_keeps_its_numbers_and_its_broken_lines(tmp_path):
    row = '{"text": "\\ud83d", "price": 1.50, "id": 12345678901234567890123, "more": {"a": 1e3, "a": null}'
    out = carried(saved(tmp_path / "a.jsonl", row + '}\n{"text": oops}\n'))
    assert out.read_text().splitlines() == [
        row + ', "reply": "re 1"}',
        json.dumps({"unreadable": '{"text": oops}', "reply": "re 2"}),
    ]


def test_parquet_keeps_its_types(tmp_path):
    columns = {
        "text": pa.array(["A", "B"]).dictionary_encode(),
        "seen": pa.array([datetime.datetime(2024, 3, 5), None], pa.timestamp("ms", "UTC")),
        "price": pa.array([decimal.Decimal("1.50"), None]),
        "tags": pa.array([[1], []], pa.list_(pa.int8())),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    before = pq.read_table(tmp_path / "a.parquet")
    assert pq.read_table(carried(tmp_path / "a.parquet")) == before.append_column("reply", [["re 1", "re 2"]])


def rewritten(path, change):
    with zipfile.ZipFile(path) as book:
        parts = {name: book.read(name) for name in book.namelist()}
    with zipfile.ZipFile(path, "w") as book:
        for name, content in parts.items():
            book.writestr(name, change(content) if name.endswith("sheet2.xml") else content)
    return path


@pytest.fixture
def workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    book.active.add_chart(chart := BarChart())
    sheet = book.create_sheet("Inbox")
    for row in [
        ["March"],
        ["text", "opened", "hours", "code", "double", "reply"],
        ["A", datetime.datetime(2024, 3, 5), 0.04, 7, "=C3*2", True],
        [],
        ["B", None, 2.75, "=not a formula", "=C5*2", "#N/A"],
    ]:
        sheet.append(row)
    chart.add_data(Reference(sheet, 3, 3, 3, 5))
    sheet["D5"].data_type = "s"
    sheet["C3"].number_format = "0.0"
    sheet["D3"].number_format = "000"
    for place in ("F2", "G3", "K3"):
        sheet[place].font = Font(bold=True)
    sheet.merge_cells("A1:J1")
    sheet.add_table(Table(displayName="Tickets", ref="A2:F5"))
    book.active = sheet
    book.save(tmp_path / "a.xlsx")
    return rewritten(tmp_path / "a.xlsx", lambda xml: xml.replace(b"C3*2</f><v></v>", b"C3*2</f><v>0.08</v>"))


def described(path):
    rows = openpyxl.load_workbook(path).active.iter_rows()
    return {c.coordinate: (c.value, c.data_type, c.number_format) for row in rows for c in row if c.value is not None}


def without_places(xml):
    """As some programs write a sheet: with a prefix for its elements, and no place in the cells of a row."""
    xml = xml.replace(b"</", b"</x:").replace(b"<", b"<x:").replace(b"<x:/", b"</").replace(b"xmlns=", b"xmlns:x=")
    return xml.replace(b' r="A3"', b"").replace(b' r="B3"', b"")


@pytest.mark.parametrize("change", [bytes, without_places])
def test_a_workbook_gains_a_column_and_loses_nothing(workbook, change):
    rewritten(workbook, change)

    out = carried(workbook, reply=lambda line: f" =1+{line} <é>\r")

    added = {"F2": "earlier_reply", "G2": "reply", "G3": " =1+3 <é>\r", "G5": " =1+5 <é>\r"}
    assert described(out) == described(workbook) | {place: (text, "s", "General") for place, text in added.items()}
    sheet = openpyxl.load_workbook(out).active
    assert (sheet["G2"].font.b, sheet["K3"].font.b) == (True, True)
    assert (sheet.tables["Tickets"].ref, sheet.tables["Tickets"].column_names[-2:]) == (
        "A2:G5",
        ["earlier_reply", "reply"],
    )
    streamed = openpyxl.load_workbook(out, read_only=True, data_only=True).active
    assert (streamed["E3"].value, streamed["G2"].value) == (0.08, "reply")
    with zipfile.ZipFile(workbook) as before, zipfile.ZipFile(out) as after:
        changed = [Path(name).name for name in before.namelist() if before.read(name) != after.read(name)]
    assert sorted(changed) == ["sheet2.xml", "table1.xml"]


@pytest.mark.parametrize(("before", "after"), [("A1:B2", "A1:C2"), ("A:B", "A:C"), ("A1:A2", "A1:A2")])
def test_a_filter_takes_in_the_replies_so_that_sorting_keeps_them_in_their_rows(tmp_path, before, after):
    book = openpyxl.Workbook()
    book.active.append(["id", "text"])
    book.active.append([1, "A"])
    book.active.auto_filter.ref = before
    book.save(tmp_path / "a.xlsx")
    assert openpyxl.load_workbook(carried(tmp_path / "a.xlsx")).active.auto_filter.ref == after


def test_a_workbooks_values_are_not_rounded_in_other_formats(workbook):
    first = json.loads(carried(workbook, ".json").read_text())[0]
    assert list(first.values()) == ["A", "2024-03-05", 0.04, "007", 0.08, True, "re 3"]
    rows = grid(carried(workbook, ".csv").read_text())
    assert (rows[0][0], rows[2]) == ("March", ["A", "2024-03-05", "0.04", "007", "0.08", "TRUE", "re 3"])
    assert rows[4] == ["B", "", "2.75", "'=not a formula", "'=C5*2", "#N/A", "re 5"]


@pytest.mark.parametrize("suffix", [".xlsx", ".csv"])
def test_a_reply_that_no_cell_holds_is_refused(workbook, suffix):
    path = workbook if suffix == ".xlsx" else saved(workbook.with_suffix(".csv"), "text\n\nA\n")
    with pytest.raises(InputError, match="Row 3 does not fit in a worksheet"):
        carried(path, ".xlsx", lambda _: "x" * 32_768)
