"""The baseline and an undecided verdict, in every view of a run."""

import pytest

from tests.support.projects import Project, running_locally
from tunelathe.cli.result import print_result
from tunelathe.pipeline.records import find_run
from tunelathe.pipeline.result import RunResult
from tunelathe.pipeline.verdict import Finding, Verdict
from tunelathe.registry.export_format import CARD
from tunelathe.report.html import render_report
from tunelathe.report.markdown import run_page
from tunelathe.report.message import verdict_message
from tunelathe.report.sendable import sendable_result
from tunelathe.report.table import verdict
from tunelathe.report.tracking import _points, _tags
from tunelathe.runs.export import export_files
from tunelathe.store.store import open_store

UNSURE = Finding(rule="no_regression", passed=False, undecided=True, text="Too few.")
BROKEN = Finding(rule="min_score", passed=False, text="Too low.")


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("verdicts")
    project = Project(folder, tiny_model, benchmark={"concurrency": []}, train={"epochs": 1})
    with pytest.MonkeyPatch.context() as patch, running_locally():
        patch.setenv("TUNELATHE_HOME", str(folder / "home"))
        run = project.run(store=folder / "store")["run"]
        store = open_store(folder / "store")
    return store, find_run(store, run)


def refused(record, *findings):
    facts = {"promoted": False, "engine": "model", "metric": "exact_match", "alias": "production", "version": None}
    gate = Verdict(passed=False, reasons=[each.text for each in findings], rules=list(findings), **facts)
    return record.model_copy(update={"gate": gate, "status": "refused"})


def views(store, record, capsys):
    sendable = sendable_result(record, store.url)
    print_result(RunResult.of(record, store.url))
    return {
        "terminal": capsys.readouterr().out,
        "report": render_report(store, record, [], []).decode(),
        "page": run_page(sendable, None),
        "message": verdict_message(sendable, None).body,
    }


def test_the_baseline_is_named_everywhere(made, capsys, tmp_path):
    store, record = made
    export_files(store, record.run, "model", tmp_path / "out")
    texts = views(store, refused(record, BROKEN), capsys) | {"card": (tmp_path / "out" / CARD).read_text()}
    sendable = sendable_result(record, store.url)

    assert [name for name, text in texts.items() if "baseline (tf-idf)" not in text] == []
    assert sendable.to_json()["baseline"]["name"] == _tags(sendable)["baseline"] == "tf-idf"
    assert ("baseline/exact_match", 1, 0) in _points(sendable.training, sendable)


def test_an_undecided_verdict_has_its_own_headline_and_mark(made, capsys):
    store, record = made
    undecided = refused(record, UNSURE)

    texts = views(store, undecided, capsys)

    headline = (
        "Undecided: the rows are too few to tell whether the tuned model is good enough, so nothing was promoted."
    )
    assert [name for name, text in texts.items() if headline not in text] == []
    assert "? Too few." in texts["terminal"] and "Undecided</b> Too few." in texts["report"]
    assert "Undecided: Too few." in texts["message"] and "Undecided: Too few." in texts["page"]
    assert verdict_message(RunResult.of(undecided), None).outcome == "refused"


def test_one_broken_rule_makes_it_a_refusal(made):
    assert verdict(RunResult.of(refused(made[1], UNSURE, BROKEN))).startswith("Refused:")
