"""Finds the prompts that earlier runs of a name held out beyond the usual share, so that none goes back to training."""

import contextlib
from collections.abc import Iterator

from tunelathe.data.widening import EARLIER_WIDENING, WIDENING, WIDENING_FILE
from tunelathe.errors import DamagedStoreError
from tunelathe.pipeline.execute import Request
from tunelathe.pipeline.records import StepRecord, latest_keys, made_by
from tunelathe.pipeline.teachers import PinnedTeacher, labelling_steps, taught_rows
from tunelathe.recipe.model import Recipe
from tunelathe.store.registry import read_log
from tunelathe.store.store import Manifest, Store, manifest_file
from tunelathe.work.kinds import FetchData, Split
from tunelathe.work.step import DATA_FILES, FETCH_DATA, SPLIT, Step, StepId


def pin_widening(recipe: Recipe, data: FetchData, teachers: dict[str, PinnedTeacher], store: Store) -> str | None:
    """The digest of the folder that a run's split starts from.

    On unchanged rows it is what the last split started from, which gives the step the key that it had.
    """
    last = _last_split(store, recipe.name)
    if last is None:
        return None
    earlier = last.outputs.get(EARLIER_WIDENING)
    inputs = _stored_inputs(recipe, data, teachers, store) | ({WIDENING: earlier} if earlier else {})
    work = Split(data=recipe.data, objective=recipe.train.rows_objective, validation=bool(recipe.search))
    return earlier if Request(work, inputs).key == last.key else last.outputs[WIDENING]


def latest_widening(store: Store, name: str) -> str | None:
    """The digest of the folder with all that the name's runs have chosen."""
    last = _last_split(store, name)
    return last.outputs[WIDENING] if last else None


def _last_split(store: Store, name: str) -> Manifest | StepRecord | None:
    """The newest one whose widening can be read."""
    for split in _splits(store, name):
        with contextlib.suppress(DamagedStoreError):
            if WIDENING in split.outputs:
                for output in split.outputs.keys() & {WIDENING, EARLIER_WIDENING}:
                    store.blobs.read_file(split.outputs[output], WIDENING_FILE)
                return split
    return None


def _splits(store: Store, name: str) -> Iterator[Manifest | StepRecord]:
    """That of the last run, and then the versions', since that run may have had `data.eval`, or have been removed."""
    key = latest_keys(store, name).keys.get(SPLIT.name)
    if key and (manifest := store.read_if_whole(Manifest, manifest_file(key))):
        yield manifest
    with contextlib.suppress(DamagedStoreError):  # the gate reports a damaged registry
        for version in reversed(read_log(store, name).versions.values()):
            record = made_by(store, version)
            if record and SPLIT in record.done:
                yield record.done[SPLIT]  # `forget` takes its rows and its manifest, and leaves its widening


def _stored_inputs(recipe: Recipe, data: FetchData, teachers: dict[str, PinnedTeacher], store: Store) -> dict[str, str]:
    """The digests of the files and the teachers' answers that the split reads. Empty unless all of them are stored."""
    outputs: dict[StepId, dict[str, str]] = {}
    for step in (Step(FETCH_DATA, data), *labelling_steps(recipe.data, teachers)):
        inputs = {name: outputs[at][output] for name, (at, output) in step.reads.items()}
        stored = Request(step.work, inputs | step.given).stored(store)
        if stored is None:
            return {}
        outputs[step.id] = stored.outputs
    reads = {"files": DATA_FILES} | taught_rows(teachers)
    return {name: outputs[at][output] for name, (at, output) in reads.items()}
