"""Matching forgotten texts, and keeping their rows out of the store's copy of a source."""

import csv
import gzip
import html
import json
import unicodedata
import zipfile
from urllib.parse import quote

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tunelathe
from tests.support.erasing import holders
from tunelathe.data.erasing.texts import Texts, recognised
from tunelathe.data.example import Example
from tunelathe.data.stored_rows import StoredRows
from tunelathe.pipeline.records import find_run
from tunelathe.store.store import open_store
from tunelathe.work.step import SPLIT_ROWS

NAME = "Zoë O'Neil & Co"
TABLE = [["prompt", "response", "customer"], ["one", "1", "Ann"], ["Kestrelgate", "2", NAME], ["three", "3", "Bob"]]


@pytest.mark.parametrize(
    ("text", "spelt", "is_found"),
    [
        (NAME, "ZOË  o\u2019neil\n& co.", True),
        (NAME, unicodedata.normalize("NFD", NAME), True),
        (NAME, json.dumps(json.dumps(f"Hi\n{NAME}".replace(" ", "\n"))), True),
        (NAME, html.escape(NAME), True),
        (NAME, f"?q={quote(NAME)}", True),
        ("CORP\\tom", json.dumps("CORP\\tom"), True),
        ("李明", json.dumps("我是李明的朋友"), True),
        ("555 0142", "call 5550142 now", True),
        ("Müller", "Müllers Haus", True),
        ("user-1", "user-1 2 times", True),
        ("user-1", "user-12", False),
        ("jane@example.org", "maryjane@example.org", False),
        (NAME, "Zoë O'Neil", False),
    ],
)
def test_a_text_and_its_fingerprint_match_the_same(text, spelt, is_found):
    texts = Texts([text])
    fingerprints = texts.fingerprints([])

    assert texts.are_in(spelt) == recognised(fingerprints, [f"So, {spelt}"]).are_in(spelt) == is_found
    assert texts.fingerprints(fingerprints) == fingerprints


def write_table(path):
    objects = [dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(objects), path)
    elif path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for row in TABLE:
            workbook.active.append(row)
        workbook.save(path)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(json.dumps(objects).encode()))
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as bundle:
            bundle.writestr("rows.jsonl", "\n".join(map(json.dumps, objects)))
    else:
        with path.open("w", encoding=path.stem, newline="") as file:
            csv.writer(file).writerows(TABLE)
    return path


@pytest.mark.parametrize(
    ("name", "line"),
    [("cp1252.csv", 3), ("utf-16.csv", 3), ("a.parquet", 2), ("a.xlsx", 3), ("a.json.gz", 1), ("a.zip", 2)],
)
def test_any_format_is_erased_and_then_stored_without_the_row(name, line, project, local_runner, home, tmp_path):
    source = {"source": str(write_table(project.folder / name)), "encoding": "cp1252" if "1252" in name else None}
    settings = {"data": {"train": source | {"columns": {"prompt": 0} if "16" in name else {}}, "eval": None}}
    settings["data"] |= {"holdout": 0}
    project.run(settings, until="tokenize")

    places = tunelathe.forget(NAME.upper(), yes=True)["places"]
    assert "copies of sources" in {place["kind"] for place in places}
    run = project.run(settings, until="tokenize")["run"]

    assert holders([b"Kestrelgate", b"Neil"], home) == []
    assert tunelathe.forget(NAME)["places"] == []
    store = open_store()
    stored = StoredRows(store.blobs.get_folder(find_run(store, run).digest(SPLIT_ROWS), tmp_path / "rows"))
    first, left_out, last = stored.read(stored.sources[0])
    assert isinstance(first, Example) and (first.prompts, last.answer["content"]) == (["one"], "3")
    assert (left_out.line, left_out.is_passed_over, left_out.source) == (line, True, first.source)


def stored_unread(project, path):
    return project.run({"data": {"train": str(path), "eval": None}}, until="fetch")


def test_a_copy_goes_though_no_recipe_names_its_encoding(project, local_runner, home):
    stored_unread(project, write_table(project.folder / "cp1252.csv"))
    assert holders([b"Kestrelgate"], home)

    tunelathe.forget(NAME, yes=True)

    assert holders([b"Kestrelgate"], home) == []


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("Ирина Волкова", "cp1251"), ("山田太郎", "shift_jis"), ("王小明", "gbk"), ("Łucja Żak", "cp1250")],
)
def test_a_name_is_found_in_a_refused_file_of_any_usual_encoding(name, encoding, project, local_runner, home):
    path = project.folder / "rows.csv"
    path.write_text(f"prompt,response\n{name} of Kestrelgate,fruit\n", encoding=encoding)
    stored_unread(project, path)
    tunelathe.forget("Ольга Смирнова", yes=True)
    assert holders([b"Kestrelgate"], home)

    tunelathe.forget(name, yes=True)

    assert holders([b"Kestrelgate"], home) == []


def test_a_workbook_that_is_cut_short_goes_unread_and_is_then_refused(project, local_runner):
    path = write_table(project.folder / "a.xlsx")
    path.write_bytes(path.read_bytes()[:-100])
    run = stored_unread(project, path)["run"]

    assert tunelathe.forget(NAME, yes=True)["runs"] == [run]

    with pytest.raises(tunelathe.InputError, match="not a sound xlsx workbook"):
        stored_unread(project, path)
