"""The step that turns fetched files into training tokens, held-out cases, and an account of every row left out."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from tunelathe.data.example import Example, Rejection, RowError
from tunelathe.data.fetch import fetched_files
from tunelathe.data.readers import read_rows
from tunelathe.data.render import Turn, to_sequences, tokenize_turns
from tunelathe.data.shapes import to_messages
from tunelathe.data.tokens import Case, write_cases, write_sequences
from tunelathe.errors import InputError
from tunelathe.files import canonical_json, sha256, write_json
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.data import Data
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.data import Tokenize


def tokenize(work: Tokenize, inputs: Inputs, context: Context) -> Result:
    tokenizer = ChatTokenizer(inputs["tokenizer"], work.chat_template)
    outputs = {name: context.folder(name) for name in ("train", "eval", "report", "tokenizer")}
    tokenizer.save(outputs["tokenizer"])
    rejected: list[Rejection] = []
    cases = []
    with write_sequences(outputs["train"]) as train, write_sequences(outputs["eval"]) as held_out:
        for split in ("train", "eval"):
            for number, example, turns in _usable_rows(inputs["files"], split, work.data, tokenizer, rejected):
                if split == "eval" or _is_held_out(example, work.data):
                    held_out.add(to_sequences(turns))
                    reference = [turn for turn in example.messages if turn["role"] == "assistant"][len(turns) - 1]
                    last = turns[-1]
                    cases.append(Case(number, last.prompt_text, last.prompt, last.answer, reference["content"]))
                else:
                    train.add(to_sequences(turns))
                context.progress(0, 0, f"{train.examples + held_out.examples:,} rows")
    write_cases(outputs["eval"], cases)
    if not train.examples:
        raise InputError("No rows are left to train on. Add rows, or lower data.holdout.")
    if rejected:
        context.notices.append(f"{len(rejected)} rows were left out, the first at {rejected[0]}.")
    if not cases and work.data.holdout:
        context.notices.append("No row was held out, so quality is not scored. Add rows, or set data.eval.")
    metrics = {
        "train_rows": train.examples,
        "eval_rows": held_out.examples,
        "rejected_rows": len(rejected),
        "tokens": train.tokens,
        "trained_tokens": train.trained_tokens,
    }
    write_json(outputs["report"] / "report.json", metrics | {"rejected": [dataclasses.asdict(r) for r in rejected]})
    return Result(outputs, metrics)


def _usable_rows(
    folder: Path, split: str, data: Data, tokenizer: ChatTokenizer, rejected: list[Rejection]
) -> Iterator[tuple[int, Example, list[Turn]]]:
    rows, faults = 0, []
    sources = data.train if split == "train" else data.eval
    for number, source in enumerate(sources):
        for name, path in fetched_files(folder, split, number).items():
            for line, row in read_rows(path, name):
                rows += 1
                try:
                    if isinstance(row, RowError):
                        raise row
                    example = Example(name, line, to_messages(row, source))
                    yield number, example, _fit(tokenize_turns(example.messages, tokenizer), example, data)
                except RowError as error:
                    faults.append(Rejection(name, line, str(error)))
    if sources and not rows:
        raise InputError(f"data.{split} has no rows. Check that its files are not empty.")
    if len(faults) > data.max_rejected * rows:
        listed = "".join(f"\n  {fault}" for fault in faults[:5])
        raise InputError(
            f"{len(faults)} of {rows} rows in data.{split} cannot be used. "
            f"Repair them, or raise data.max_rejected from {data.max_rejected:g}.{listed}"
        )
    rejected += faults


def _fit(turns: list[Turn], example: Example, data: Data) -> list[Turn]:
    length = max(len(turn.prompt) + len(turn.answer) for turn in turns)
    if length <= data.max_length:
        return turns
    problem = f"{length} tokens, and data.max_length is {data.max_length}"
    if data.too_long == "fail":
        raise InputError(f"{example.source}, line {example.line} has {problem}. Raise it, or set data.too_long.")
    kept = [
        dataclasses.replace(turn, answer=turn.answer[: data.max_length - len(turn.prompt)])
        for turn in turns
        if len(turn.prompt) < data.max_length
    ]
    if data.too_long == "drop" or not kept:
        raise RowError(problem)
    return kept


def _is_held_out(example: Example, data: Data) -> bool:
    """By the first prompt's hash, so that equal prompts stay together and appended rows move no old one."""
    if data.eval:
        return False
    prompt = next(message["content"] for message in example.messages if message["role"] == "user")
    return int(sha256(canonical_json(prompt))[:8], 16) < data.holdout * 16**8
