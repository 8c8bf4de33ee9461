"""The split step: what it stores, and that tokenizing needs nothing else."""

import hashlib
import json
import shutil

import pytest

from tests.support.data import scratch, settings, split, tokenized
from tests.support.projects import write_jsonl
from tests.support.stages import run_stage
from tunelathe.data.example import Example, Rejection
from tunelathe.data.fetch import pin_data
from tunelathe.data.predictions import COLUMNS, stream_rows
from tunelathe.data.stored_rows import StoredRows
from tunelathe.data.taught import TAUGHT_ROWS
from tunelathe.site.access import Access
from tunelathe.work.kinds import Split, Tokenize

ROWS = [{"prompt": f"q{number}", "response": "é" * number + "!", "id": number} for number in range(40)]


def hash_of(prompt):
    return int(hashlib.sha256(prompt.encode()).hexdigest()[:16], 16)


def fetched(data):
    return run_stage(pin_data(data, Access(), []), {}, scratch())[0].outputs


def test_each_row_keeps_its_text_origin_hash_and_job(tmp_path):
    stored, _, _ = split(write_jsonl(tmp_path / "a.jsonl", ROWS), holdout=0.25)
    held_out = [row for row in ROWS if hash_of(row["prompt"]) < 2**62]
    assert 0 < len(held_out) < len(ROWS)
    for job, rows in (("held_out", held_out), ("training", [row for row in ROWS if row not in held_out])):
        for example, row in zip(stored.examples(job), rows, strict=True):
            assert [turn["content"] for turn in example.messages] == [row["prompt"], row["response"]]
            assert example.origin == f"a.jsonl, line {row['id'] + 1}"
            assert example.prompt_hash == hash_of(row["prompt"])
            assert example.columns == (row if job == "held_out" else {})


def test_rows_that_are_left_out_keep_their_place(tmp_path):
    rows = [ROWS[0], {"prompt": "p", "response": ""}, ROWS[1] | {"sample_weight": 0}, ROWS[2]]
    stored, _, _ = split(write_jsonl(tmp_path / "a.jsonl", rows))
    (source,) = stored.sources
    first, empty, masked, last = stored.read(source)
    assert (first.line, last.line, source.rows, source.objective) == (1, 4, 4, "sft")
    assert empty == Rejection("a.jsonl", 2, "an answer is empty")
    assert masked == Rejection("a.jsonl", 3, "its 'sample_weight' says not to train on it", is_passed_over=True)


def test_a_teachers_answers_are_stored_and_a_prompt_without_one_is_no_example(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "answered"}, {"prompt": "refused"}])
    data = settings({"source": str(path), "teacher": {"endpoint": "big"}})
    turns = [{"role": "user", "content": "answered"}, {"role": "assistant", "content": "Yes."}]
    answers = write_jsonl(scratch() / TAUGHT_ROWS, [{"messages": turns}]).parent
    result, _ = run_stage(Split(data=data, objective="sft"), fetched(data) | {"train-1": answers}, tmp_path)
    (example,) = StoredRows(result.outputs["rows"]).examples("training")
    assert example == Example("a.jsonl", 1, turns, is_taught=True, job="training", prompt_hash=hash_of("answered"))


def test_its_key_holds_nothing_of_a_model():
    def identity(**keys):
        return Split(data=settings("a.jsonl", **keys), objective="sft").identity()

    assert identity(max_length=9, too_long="truncate", train_on="all", seed=1, max_rejected=1) == identity()
    assert identity(holdout=0.5) != identity() != identity(system="Be brief.")


def test_a_search_is_tokenized_without_the_source_files(tmp_path, tiny_model):
    data = settings(write_jsonl(tmp_path / "a.jsonl", ROWS))
    inputs = fetched(data)
    rows = run_stage(Split(data=data, objective="sft", validation=True), inputs, tmp_path)[0].outputs
    shutil.rmtree(inputs["files"])
    (tmp_path / "a.jsonl").unlink()
    work = Tokenize(data=data, objective="sft", chat_template=None, validation=True)
    result, _ = run_stage(work, rows | {"tokenizer": tiny_model}, tmp_path)
    highest = sorted(ROWS, key=lambda row: -hash_of(row["prompt"]))[:4]
    assert list(stream_rows(result.outputs["validation_columns"] / COLUMNS)) == highest
    assert result.metrics["train_rows"] == 36


@pytest.mark.parametrize("in_entry", [False, True])
def test_samples_are_drawn_among_the_rows_that_fit_the_model(in_entry, tmp_path, tiny_model):
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    (tmp_path / "dataset_info.json").write_text(json.dumps({"a": {"file_name": "a.jsonl", "num_samples": 8}}))
    source = f"{tmp_path}/dataset_info.json#a" if in_entry else {"source": str(path), "samples": 8}
    done = tokenized(source, tiny_model, max_length=40, max_rejected=1)
    assert len({tuple(example[0].input_ids) for example in done.train}) == len(done.train) == 8
    assert done.metrics["rejected_rows"] > 0
