"""Which rows are held out by default, and that none is scored whose prompt was trained on."""

import json
import random
from collections import Counter

import pytest

from tests.support.data import read, scratch, settings, split, tokenized
from tests.support.projects import write_jsonl
from tests.support.stages import run_stage, split_and_tokenize
from tunelathe.data.fetch import pin_data
from tunelathe.data.stored_rows import StoredRows
from tunelathe.data.tokens import read_cases
from tunelathe.data.widening import WIDENING
from tunelathe.site.access import Access
from tunelathe.work.kinds import Split, Tokenize


@pytest.fixture
def file(tmp_path):
    return lambda rows, name="a.jsonl": write_jsonl(tmp_path / name, rows)


def tickets(count, labels=None, start=0):
    """Without labels, each has an answer of its own."""
    numbers = range(start, start + count)
    return [{"prompt": f"Ticket {n}", "response": f"queue{n % labels if labels else n}"} for n in numbers]


def shouted(rows):
    return [row | {"prompt": row["prompt"].upper().replace(" ", " \t")} for row in rows]


def files_of(data):
    return run_stage(pin_data(data, Access(), []), {}, scratch())[0].outputs


def split_from(path, earlier=None):
    """The outputs of a default split that starts from an earlier one's, and its held-out prompts."""
    data = settings(path, holdout=None)
    inputs = files_of(data) | ({WIDENING: earlier[WIDENING]} if earlier else {})
    outputs = run_stage(Split(data=data, objective="sft"), inputs, scratch())[0].outputs
    return outputs, {row.prompts[0] for row in StoredRows(outputs["rows"]).examples("held_out")}


def answers(stored, job):
    return Counter(row.answer["content"] for row in stored.examples(job))


def test_held_out_rows_that_were_trained_on_are_counted_and_not_scored(file, tiny_model):
    held_out = file([*tickets(1, start=50), *shouted(tickets(9))], "b.jsonl")
    done = tokenized(file(tickets(20)), tiny_model, eval=str(held_out), max_rejected=0)
    assert ([case.question for case in done.cases], len(done.train)) == (["Ticket 50"], 20)
    assert (done.metrics["eval_rows_left_out"], done.metrics["rejected_rows"]) == (0, 0)
    assert done.notices.startswith("9 of 10 held-out rows are not scored")
    overlap = json.loads((done.outputs["report"] / "report.json").read_text())["overlap"]
    listed = [{"source": "b.jsonl", "line": n, "reason": "a training row has its prompt"} for n in range(2, 11)]
    assert overlap == {"count": 9, "rows": listed}


@pytest.mark.parametrize("holdout", [None, 0.3, "own split"])
def test_a_twin_in_the_same_file_is_not_scored(file, holdout):
    rows = tickets(100) + shouted(tickets(50))
    if holdout == "own split":
        rows = [row | {"split": "test" if 40 <= number < 60 else "train"} for number, row in enumerate(rows)]
    found = read(file(rows), holdout=None if holdout == "own split" else holdout)
    trained, scored = ({row.example.answer["content"] for row in found.rows if row.is_held_out == on} for on in (0, 1))
    report = found.report
    assert scored
    assert scored.isdisjoint(trained)
    assert 0 < report["overlap"]["count"] == 150 - report["train_rows"] - report["eval_rows"]


def test_samples_of_data_eval_are_drawn_among_the_rows_that_can_be_scored(file):
    held_out = {"source": str(file(tickets(40), "b.jsonl")), "samples": 10}
    assert read(file(tickets(30)), eval=held_out).report["eval_rows"] == 10


def test_no_validation_row_has_a_twin_that_is_trained_on(file, tiny_model):
    data = settings(file(tickets(50) + shouted(tickets(50))))
    work = Tokenize(data=data, objective="sft", chat_template=None, validation=True)
    result, _ = split_and_tokenize(work, files_of(data)["files"], tiny_model, scratch())
    different = {case.reference for case in read_cases(result.outputs["validation"])}
    assert result.metrics["validation_rows"] == 10
    assert result.metrics["train_rows"] == 100 - 2 * len(different)


@pytest.mark.parametrize(("rows", "held_out"), [(100, 20), (1000, 200), (2000, 200)])
def test_the_default_widens_to_200_prompts_but_not_past_a_fifth(file, rows, held_out):
    path = file(tickets(rows) * 2)
    stored = split(path, holdout=None)[0]
    hashes = {job: {row.prompt_hash for row in stored.examples(job)} for job in ("held_out", "training")}
    assert len(hashes["held_out"]) == held_out
    assert max(hashes["held_out"]) < min(hashes["training"])
    assert all(row.columns for row in stored.examples("held_out"))


def test_with_enough_rows_the_default_is_a_twentieth(file):
    path = file(tickets(5000))
    assert answers(split(path, holdout=None)[0], "held_out") == answers(split(path, holdout=0.05)[0], "held_out")


def test_each_label_gets_rows_and_stays_taught(file):
    sizes = [1, 2, 3, 4, 8, 12, 20]
    rows = [
        {"prompt": f"Case {size} {kind} {n}", "response": f"{size} {kind}"}
        for size in sizes
        for kind in range(30)
        for n in range(size)
    ]
    path = file(rows)
    stored, usual = split(path, holdout=None)[0], split(path, holdout=0.05)[0]
    held_out = answers(stored, "held_out")
    assert all(held_out[f"{size} {kind}"] >= min(3, size // 4) for size in sizes for kind in range(30))
    assert answers(stored, "training").keys() == answers(usual, "training").keys()


def test_a_rare_label_gives_up_no_more_than_a_quarter(file):
    path = file(tickets(5000, 2) + [{"prompt": f"Rare {n}", "response": "rare"} for n in range(8)])
    assert answers(split(path, holdout=None)[0], "held_out")["rare"] == 2


def test_nothing_widens_beside_a_files_own_split(file):
    rows = [row | {"split": "train" if number else "test"} for number, row in enumerate(tickets(100, 4))]
    assert read(file(rows), holdout=None).report["eval_rows"] == 1


def test_no_row_goes_back_to_training_as_the_data_grows_and_is_reordered(file):
    outputs, before = None, set()
    for count in (240, 2400, 24000):
        rows = tickets(count, 12)
        random.Random(count).shuffle(rows)
        path = file(rows)
        outputs, held_out = split_from(path, outputs)
        assert held_out > before
        assert not before or not before <= split_from(path)[1]
        assert split_from(file(rows[::-1]), outputs)[1] == held_out
        before = held_out


def test_a_row_that_leaves_and_comes_back_is_still_held_out(file):
    first, held_out = split_from(file(tickets(100)))
    second, _ = split_from(file(tickets(100, start=100)), first)
    assert held_out <= split_from(file(tickets(5000)), second)[1]
