"""Small inputs that would take gigabytes or minutes are refused, and large honest ones are not."""

import bz2
import gzip
import json
import os
import signal
import subprocess
import sys
import time
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.data import read
from tests.support.projects import write_jsonl
from tunelathe.errors import InputError
from tunelathe.models.template import ChatTemplate
from tunelathe.models.tokenizer import ChatTokenizer

PROGRAM = [sys.executable, "-P", "-m", "tunelathe"]
# A child of this large process would inherit its peak memory, so a small one stands between them.
MEASURED = (
    "import resource, subprocess, sys; code = subprocess.call(sys.argv[1:]);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(code)"
)


def shared_text(rows, size):
    return pa.DictionaryArray.from_arrays(pa.array([0] * rows, pa.int32()), ["word " * (size // 5)])


def parquet(folder, nested=False):
    column = shared_text(512, 10**7)
    column = pa.ListArray.from_arrays([0, 512], column) if nested else column
    pq.write_table(pa.table({"text": column}), folder / "a.parquet", compression="zstd", store_schema=False)
    return ["data", folder / "a.parquet"]


def arrow(folder):
    table = pa.table({"text": shared_text(512, 10**7)})
    with pa.ipc.new_file(folder / "a.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as file:
        file.write(table)
    return ["data", folder / "a.arrow"]


def workbook(folder, change):
    book = openpyxl.Workbook()
    for row in (["prompt", "response"], ["Hi", "Ho"]):
        book.active.append(row)
    book.save(folder / "plain.xlsx")
    with zipfile.ZipFile(folder / "plain.xlsx") as old, zipfile.ZipFile(folder / "a.xlsx", "w", 8) as new:
        for name in old.namelist():
            with new.open(name, "w") as part:
                part.writelines(change(old.read(name)))
    return ["data", folder / "a.xlsx"]


def long_cell(content):
    before, found, after = content.partition(b">Hi<")
    return [before, b">", *[b"a" * 10**6] * 300, b"<", after] if found else [content]


def packed(folder, name, content, repeats, header=b""):
    compress = (bz2 if name.endswith("bz2") else gzip).compress
    (folder / name).write_bytes(compress(header) + compress(content * 10**6) * repeats)
    return ["data", folder / name]


def recipe(folder, text):
    (folder / "recipe.yaml").write_text(text)
    return ["plan", folder]


def aliases(folder):
    levels = [f"&a{n} [{', '.join([f'*a{n - 1}' if n else 'x'] * 9)}]" for n in range(10)]
    return recipe(folder, f"name: [{', '.join(levels)}]")


def setting(folder, *assignments):
    path = write_jsonl(folder / "a.jsonl", [{"prompt": "Hi", "response": "Ho"}])
    return ["data", path, *(part for each in ("holdout=0", *assignments) for part in ("--set", each))]


CASES = {
    "a Parquet dictionary": (parquet, "10,000 times its own size"),
    "a Parquet dictionary in a list": (lambda folder: parquet(folder, True), "10,000 times its own size"),
    "an Arrow dictionary": (arrow, "10,000 times its own size"),
    "a long cell": (lambda folder: workbook(folder, long_cell), "200 times its own size"),
    "a far row": (
        lambda folder: workbook(folder, lambda part: [part.replace(b'<row r="2"', b'<row r="2000000000"')]),
        "numbered beyond 1,048,576",
    ),
    "blank lines": (lambda folder: packed(folder, "a.jsonl.gz", b"\n", 100), "blank lines in a row"),
    "blank cells": (lambda folder: packed(folder, "a.csv.gz", b",\n", 10, b"prompt,answer\n"), "blank lines in a row"),
    "blank lines, tightly packed": (lambda folder: packed(folder, "a.jsonl.bz2", b"\n" * 20, 50), "times its own size"),
    "empty rows": (lambda folder: packed(folder, "a.jsonl.gz", b"{}\n", 10), "rows in a row cannot be used"),
    "aliases": (aliases, "counting what aliases repeat"),
    "samples": (lambda folder: setting(folder, "samples=10000000000"), "over the limit of 10,000,000"),
    "max_samples": (lambda folder: setting(folder, f"max_samples={10**30}"), "less than or equal to"),
    "a long model": (lambda folder: recipe(folder, f"model: {'m' * 5000}\ndata: {{train: a}}"), "5,000 characters"),
    "a long source": (lambda folder: recipe(folder, f"model: a/b\ndata: {{train: {'d' * 300}}}"), "300 characters"),
    "a long argument": (lambda folder: ["inspect", "m" * 5000], "File name too long"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_is_refused_in_under_a_gigabyte(name, tmp_path):
    make, cause = CASES[name]
    command = [sys.executable, "-c", MEASURED, *PROGRAM, *map(str, make(tmp_path))]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert int(done.stdout.split()[-1]) < 10**6


def test_a_long_prompt_that_every_row_shares_is_read(tmp_path):
    table = pa.table(
        {"system": shared_text(6000, 20_000), "prompt": list(map(str, range(6000))), "answer": ["a"] * 6000}
    )
    pq.write_table(table, tmp_path / "a.parquet", compression="zstd", store_schema=False)
    assert read(tmp_path / "a.parquet").texts[-1] == ["word " * 4000, "5999", "a"]


def test_weights_that_would_repeat_rows_without_end_are_refused(tmp_path):
    path = str(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Hi", "response": "Ho"}]))
    with pytest.raises(InputError, match="Interleaving by these weights"):
        read([path, {"source": path, "weight": 1e12}], mix="interleave_longest")


@pytest.mark.parametrize("too_long", ["drop", "truncate"])
def test_a_row_of_many_turns_is_not_rendered_for_each(too_long, tiny_model, tmp_path, monkeypatch):
    turns = [{"role": ("user", "assistant")[n % 2], "content": "pear"} for n in range(2000)]
    tokenizer, renderings, render = ChatTokenizer(tiny_model), [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **k: renderings.append(1) or render(*a, **k))
    rows = [{"messages": turns}, {"messages": turns[:16]}, {"messages": turns * 3}]
    found = read(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer=tokenizer, too_long=too_long, max_length=64)
    assert (len(renderings) < 100, found.rejected[3]) == (True, "6,000 turns, over the limit of 5,000")
    if too_long == "drop":
        assert found.rejected[1].endswith("tokens, and data.max_length is 64")
    else:
        assert found.rows[0].tokens.sequences == found.rows[1].tokens.sequences


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "a" * 15 * 10**6, "response": "b"}, "one word"),
        ({"text": "a" + " " * 2 * 10**6 + "b"}, "one word"),
        ({"prompt": "a " * 7 * 10**6, "response": "b"}, "characters, and data.max_length is 2048"),
    ],
    ids=["a word", "white space", "many words"],
)
def test_a_huge_text_is_refused_untokenized(row, reason, tiny_model, tmp_path):
    assert reason in read(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer=ChatTokenizer(tiny_model)).rejected[1]


def test_sigterm_leaves_nothing_in_the_temporary_folder(tmp_path):
    arguments = packed(tmp_path, "a.jsonl.gz", json.dumps({"text": "a"}).encode() + b"\n", 10)
    (folder := tmp_path / "tmp").mkdir()
    with subprocess.Popen([*PROGRAM, *arguments], env=os.environ | {"TMPDIR": str(folder)}) as process:
        while not list(folder.rglob("a.jsonl")):
            assert process.poll() is None
            time.sleep(0.02)
        process.terminate()
    assert (process.returncode, list(folder.iterdir())) == (128 + signal.SIGTERM, [])
