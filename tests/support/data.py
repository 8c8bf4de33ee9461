"""Runs data through pinning, fetching and tokenizing in this process."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

from tests.support.stages import run_stage
from tunelathe.data.fetch import gather, pin_data
from tunelathe.data.prepare import prepare
from tunelathe.data.tokens import TokenizedExamples, read_cases
from tunelathe.environment import home
from tunelathe.recipe.base import validate
from tunelathe.recipe.data import Data
from tunelathe.site.access import Access
from tunelathe.work.base import Context
from tunelathe.work.kinds import Tokenize


def settings(train, **keys):
    return validate(Data, {"train": str(train) if isinstance(train, Path) else train, "holdout": 0} | keys, "data")


def scratch():
    home().mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(dir=home()))


def read(train, objective=None, tokenizer=None, access=None, **keys):
    data, rows, context = settings(train, **keys), [], Context(scratch(), access=access or Access())
    files = gather(pin_data(data, context.access, context.notices), context)
    report = prepare(files, data, objective, tokenizer, lambda row, _: rows.append(row)).as_json()
    return SimpleNamespace(
        rows=rows,
        examples=[row.example for row in rows],
        texts=[[turn["content"] for turn in row.example.messages] for row in rows],
        rejected={fault["line"]: fault["reason"] for fault in report["rejected"]},
        notices=" ".join(context.notices + report["notices"]),
        report=report,
    )


def tokenized(train, model, objective="sft", **keys):
    data = settings(train, **keys)
    fetched, _ = run_stage(pin_data(data, Access(), []), {}, scratch())
    work = Tokenize(data=data, objective=objective, chat_template=None)
    result, notices = run_stage(work, fetched.outputs | {"tokenizer": model}, scratch())
    train, held_out = (list_examples(result.outputs[name]) for name in ("train", "eval"))
    cases = read_cases(result.outputs["eval"])
    return SimpleNamespace(train=train, eval=held_out, cases=cases, outputs=result.outputs, notices=" ".join(notices))


def list_examples(folder):
    examples = TokenizedExamples(folder)
    return [examples[number] for number in range(len(examples))]
