"""Runs data through pinning, fetching, splitting and tokenizing in this process."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

from tests.support.stages import run_stage, split_and_tokenize
from tunelathe.data.fetch import gather, pin_data
from tunelathe.data.prepare import Preparation
from tunelathe.data.stored_rows import StoredRows
from tunelathe.data.tokens import TokenizedExamples, read_cases
from tunelathe.environment import home
from tunelathe.recipe.base import validate
from tunelathe.recipe.data import Data
from tunelathe.site.access import Access
from tunelathe.work.base import Context
from tunelathe.work.kinds import Split, Tokenize


def settings(train, **keys):
    return validate(Data, {"train": str(train) if isinstance(train, Path) else train, "holdout": 0} | keys, "data")


def scratch():
    home().mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(dir=home()))


def split(train, objective=None, access=None, **keys):
    """The stored rows, the settings, and the notices of fetching."""
    data, context = settings(train, **keys), Context(scratch(), access=access or Access())
    files = gather(pin_data(data, context.access, context.notices), context)
    result, _ = run_stage(Split(data=data, objective=objective), {"files": files}, scratch())
    return StoredRows(result.outputs["rows"]), data, context.notices


def read(train, objective=None, tokenizer=None, access=None, **keys):
    stored, data, notices = split(train, objective, access, **keys)
    prepared = Preparation(stored, data, tokenizer)
    rows = list(prepared)
    report = prepared.report.as_json()
    return SimpleNamespace(
        rows=rows,
        examples=[row.example for row in rows],
        texts=[[turn["content"] for turn in row.example.messages] for row in rows],
        rejected={fault["line"]: fault["reason"] for fault in report["rejected"]},
        notices=" ".join(notices + report["notices"]),
        report=report,
    )


def tokenized(train, model, objective="sft", **keys):
    data = settings(train, **keys)
    fetched, _ = run_stage(pin_data(data, Access(), []), {}, scratch())
    work = Tokenize(data=data, objective=objective, chat_template=None)
    result, notices = split_and_tokenize(work, fetched.outputs["files"], model, scratch())
    return SimpleNamespace(
        train=list_examples(result.outputs["train"]),
        eval=list_examples(result.outputs["eval"]),
        cases=read_cases(result.outputs["eval"]),
        outputs=result.outputs,
        metrics=result.metrics,
        notices=" ".join(notices),
    )


def list_examples(folder):
    examples = TokenizedExamples(folder)
    return [examples[number] for number in range(len(examples))]
