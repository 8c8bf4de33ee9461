from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.projects import command
from tunelathe.destinations import local_path, output_file, writing_output
from tunelathe.errors import InputError


@pytest.mark.parametrize("spelt", [str, Path])
@pytest.mark.parametrize("address", ["s3://corp/out", "hf://corp/model", "HTTPS://corp.test/a.csv", "gs://corp"])
def test_an_address_is_refused_even_after_path_has_dropped_a_slash(address, spelt):
    with pytest.raises(InputError, match=f"{address.partition(':')[0]}:// is an address"):
        local_path(spelt(address))


def test_a_place_as_scp_spells_it_is_refused():
    with pytest.raises(InputError, match=r"ann@box\.test: is an address"):
        local_path("ann@box.test:/srv/out")


def test_a_local_place_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert local_path("runs/12:30/out.csv") == tmp_path / "runs/12:30/out.csv"
    assert local_path("~/out") == tmp_path / "home/out"
    with pytest.raises(InputError, match="user who does not exist"):
        local_path("~nobody-at-all/out")


def write(path, text, name="predict"):
    with writing_output(output_file(path, name), name) as partial:
        partial.write_text(text)


def test_only_a_commands_own_unedited_output_is_replaced(tmp_path):
    path = tmp_path / "out.csv"
    path.touch(0o600)
    write(path, "first")
    write(path, "second")
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(InputError, match=r"out\.csv is in the way"):
        write(path, "a page", "report")
    archived = path.rename(tmp_path / "march.csv")
    path.write_text("second, with my notes")
    for kept in (archived, path):
        with pytest.raises(InputError, match="is in the way"):
            write(kept, "third")
    assert (archived.read_text(), path.read_text()) == ("second", "second, with my notes")


def test_a_file_that_is_saved_during_the_work_is_kept(tmp_path):
    path = output_file(tmp_path / "out" / "a.csv", "predict")
    with pytest.raises(InputError, match="is in the way"), writing_output(path, "predict") as partial:
        partial.write_text("replies")
        path.write_text("mine")
    assert [each.read_text() for each in path.parent.iterdir()] == ["mine"]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link.csv").symlink_to("real.csv")
    write(tmp_path / "link.csv", "first")
    write(tmp_path / "link.csv", "second")
    assert (tmp_path / "real.csv").read_text() == "second"


@pytest.mark.parametrize(
    "arguments",
    [["init"], ["inspect", "nothing", "--save"], ["report", "-o"], ["predict", "endpoint:none", "in.csv", "-o"]],
)
def test_every_command_that_writes_refuses_an_address(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = command(*arguments, "s3://corp/out.json")
    assert (done.returncode, "s3:// is an address" in done.stderr, list(tmp_path.glob("s3*"))) == (2, True, [])


@pytest.mark.parametrize(
    "arguments", [["inspect", "nothing", "--save"], ["predict", "endpoint:none", "in.csv", "-o"], ["init"]]
)
@pytest.mark.parametrize("below", ["", "inner.json"])
def test_someones_file_is_refused_before_anything_else_is_looked_at(arguments, below, tmp_path):
    (tmp_path / "mine.json").write_text("mine")
    done = command(*arguments, tmp_path / "mine.json" / below)
    assert (done.returncode, "mine.json is" in done.stderr) == (2, True)
    assert (tmp_path / "mine.json").read_text() == "mine"


def test_a_report_replaces_only_a_report(tmp_path, monkeypatch):
    monkeypatch.setattr("tunelathe.runs.driver.store_report", lambda *_: (b"<html>", None))
    monkeypatch.setattr("tunelathe.pipeline.records.find_run", lambda *_: SimpleNamespace(run="r1"))
    page = tmp_path / "report-r1.html"
    assert [command("report", "-o", place).returncode for place in (tmp_path, page)] == [0, 0]
    page.write_text("mine")
    assert (command("report", "-o", page).returncode, page.read_text()) == (2, "mine")
