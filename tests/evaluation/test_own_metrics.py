"""Users' own metrics, from a file and from a plug-in."""

from pathlib import Path

import pytest

import tunelathe
from tests.support.projects import ran, rows, write_jsonl
from tunelathe.errors import InputError

pytestmark = pytest.mark.usefixtures("site")


def scores(metric="checks.py:check"):
    return tunelathe.evaluate("endpoint:big", "rows.jsonl", metrics=[metric])


def define(expression):
    Path("checks.py").write_text(f"def check(reply, answer, row):\n    return {expression}\n")


def test_a_file_needs_the_sites_leave_and_its_content_is_in_the_key(site):
    write_jsonl(Path("rows.jsonl"), [row | {"urgent": at < 3} for at, row in enumerate(rows([31, 42]))])
    Path("checks.py").write_text("open('ran', 'w').close()")
    with pytest.raises(InputError, match="code: true"):
        scores()
    assert not Path("ran").exists()

    site(allow={"code": True})
    define("reply == answer if row['urgent'] else None")
    assert scores()["results"][0]["quality"] == {"checks.py:check": pytest.approx(2 / 3)}
    define("0.25")
    changed = scores()
    assert (changed["results"][0]["quality"], ran(changed)) == ({"checks.py:check": 0.25}, {"endpoint:big:quality"})


@pytest.mark.parametrize(
    ("wrong", "message"),
    [("1 / 0", "raised ZeroDivisionError"), ("2", "gave 2"), ("float('nan')", "gave nan"), ("'1'", "gave '1'")],
)
def test_one_that_raises_or_leaves_the_range_stops_with_the_row(site, wrong, message):
    site(allow={"code": True})
    define(f"{wrong} if 'horse' in row['prompt'] else 1")
    with pytest.raises(InputError, match=rf"(?s)row 4, the metric checks.py:check {message}.*31 Is the horse"):
        scores()


def test_a_missing_function_or_metric_is_found_before_anything_is_asked(site, big):
    site(allow={"code": True})
    define("1")
    with pytest.raises(InputError, match="has no function 'other'"):
        scores("checks.py:other")
    with pytest.raises(InputError, match="Did you mean 'exact_match'"):
        scores("exact_mach")
    assert not big.bodies


def test_a_plug_in_goes_by_its_name_and_its_version_is_in_the_key(tmp_path, monkeypatch):
    (info := tmp_path / "packages" / "brevity-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: brevity\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tunelathe.metrics]\nshort = brevity:short\n")
    (info.parent / "brevity.py").write_text("def short(reply, answer, row):\n    return len(reply) <= 5\n")
    monkeypatch.syspath_prepend(info.parent)

    assert scores("short")["results"][0]["quality"] == {"short": 0.4}
    (info / "METADATA").write_text("Name: brevity\nVersion: 1.1\n")
    assert ran(scores("short")) == {"endpoint:big:quality"}
