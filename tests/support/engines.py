"""Makes the folders that engine steps read, and runs those steps with no store and no Prefect."""

import pkgutil
import tempfile
from pathlib import Path

from tests.support import needs
from tests.support.models import random_model, save_tokenizer
from tunelathe.backends.protocol import Converts, ModelFacts, backend_of
from tunelathe.data.tokens import Case, Sequence, write_cases, write_sequences
from tunelathe.files import read_json
from tunelathe.models.text_model import engine_config
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.site.machine import Machine, Place
from tunelathe.work.base import Context
from tunelathe.work.kinds import Build, Convert

QUESTIONS = ["Is the apple a fruit?", "7 tigers", "Is the horse, or the plum, an animal or a number?", "pear é"]


def save_merged(folder, model_type="llama", *, model=None, tokenizer=save_tokenizer, **settings):
    """A random model, laid out as the step `model` leaves one."""
    (model or random_model(model_type, **settings)).save_pretrained(folder)
    source = tokenizer(folder.with_name(f"{folder.name}-tokenizer"))
    ChatTokenizer(source).save(folder)
    return folder


def cases_for(model, answers=("fruit or animal",) * 4):
    tokenizer = ChatTokenizer(model)
    texts = [tokenizer.template.render([{"role": "user", "content": text}], prompt=True) for text in QUESTIONS]
    return [
        Case(0, text, ids, [*tokenizer.encode([answer])[0], tokenizer.stop_ids[0]], answer)
        for text, ids, answer in zip(texts, tokenizer.encode(texts), answers, strict=True)
    ]


def save_rows(model, folder):
    """Serves as both the training rows and the held-out ones."""
    folder.mkdir(parents=True)
    cases = cases_for(model)
    write_cases(folder, cases)
    with write_sequences(folder) as writer:
        for case in cases:
            trained = [False] * len(case.prompt_ids) + [True] * len(case.answer_ids)
            writer.add([Sequence(case.prompt_ids + case.answer_ids, trained)])
    return folder


class Workbench:
    """One engine of one model, taken through its steps."""

    def __init__(self, engine, model, folder, machine=None):
        self.model, self.folder, self.machine, self.log = model, folder, machine or Machine(), []
        self.backend = backend_of(engine)
        facts = ModelFacts(
            engine_config(read_json(model / "config.json")), 128, lambda name: (model / name).read_bytes()
        )
        checked = self.backend.check(engine, facts, Place(machine=self.machine))
        assert not checked.problems
        self.engine, self.toolchain, self.notices = checked.engine, checked.toolchain, []
        rows = save_rows(model, folder / "rows")
        self.inputs = {"model": model, "weights": model, "tokenizer": model, "eval": rows}

    def context(self):
        scratch = Path(tempfile.mkdtemp(dir=self.folder))
        return Context(scratch, log=self.log.append, machine=self.machine, notices=self.notices)

    def run(self, kind, inputs=None, **fields):
        work = kind(**{"engine": self.engine, "toolchain": self.toolchain} | fields)
        result = pkgutil.resolve_name(work.function)(work, self.inputs | (inputs or {}), self.context())
        self.inputs |= result.outputs
        return result.metrics

    def convert(self):
        if isinstance(self.backend, Converts) and (checkpoint := self.backend.checkpoint_of(self.engine)):
            train = (
                {"train": self.inputs.get("train", self.inputs["eval"])} if self.backend.calibrates(checkpoint) else {}
            )
            return self.run(Convert, train, engine=checkpoint)
        return None

    def build(self):
        self.convert()
        self.run(Build, {"train": self.inputs.get("train", self.inputs["eval"]), "defaults": self.inputs["eval"]})
        return self.inputs["engine"]

    def session(self, capacity):
        return self.backend.open_session(self.engine, self.inputs["engine"], self.context(), capacity)


def awkward_texts():
    texts = needs.shared_data("tokenizer-texts/texts.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    return [text for text in texts if text]
