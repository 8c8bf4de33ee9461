"""Makes an exported model or engine stand alone, with its manifest, requirements, program and probes."""

import dataclasses
from pathlib import Path

from tunelathe.data.label_tokenizer import open_tokenizer
from tunelathe.data.replies import ReplyParser
from tunelathe.errors import InputError
from tunelathe.inference.session import Capacity
from tunelathe.models.folder import TOKENIZER
from tunelathe.pipeline.records import RunRecord
from tunelathe.registry.defaults import defaults_of
from tunelathe.registry.export_check import probes_of
from tunelathe.registry.export_format import MEASURED, PROGRAM, REQUIREMENTS, Manifest, Probe, seal
from tunelathe.registry.origin import origin_in
from tunelathe.registry.reference import ResolvedReference, checkout_of
from tunelathe.registry.versions import kind_of_version
from tunelathe.runs.export_requirements import RUNTIMES, requirements_of
from tunelathe.runs.export_sharing import shareable_labels, write_learned
from tunelathe.site.model import Site
from tunelathe.store.store import Store

_PROGRAM = '''"""Asks the model in this folder each argument, or else each line of standard input."""

import json
import sys
from pathlib import Path

import tunelathe

with tunelathe.load_engine(Path(__file__).parent) as engine:
    for question in sys.argv[1:] or filter(None, map(str.strip, sys.stdin)):
        reply = engine.chat(question)
        print(json.dumps({"reply": reply, "confidence": reply.confidence, "deferred": reply.deferred}), flush=True)
'''


def write_kit(
    store: Store, site: Site, resolved: ResolvedReference, record: RunRecord | None, exported_as: str, folder: Path
) -> None:
    """Add all that an export needs to a folder that has the version's own files."""
    version = resolved.version
    measured = store.blobs.get_folder(version.folders["tokenizer"], folder / MEASURED, editable=True)
    alone = version.model_copy(update={"run": None, "source": None, "folders": {}, "training": None})
    alone.kind = kind_of_version(store, version).name
    if record:
        write_learned(store, version, record, measured)
        alone.origin = origin_in(record)
        alone.origin.labels = shareable_labels(store, version, measured)
        alone.defaults = defaults_of(store, version)
    backend = version.engine_settings.backend if version.engine_settings else None
    needs_transformers = (measured / TOKENIZER).exists() and ReplyParser.of(open_tokenizer(measured)).needs_transformers
    (folder / REQUIREMENTS).write_text(requirements_of(backend, needs_transformers=needs_transformers))
    (folder / PROGRAM).write_text(_PROGRAM)
    manifest = Manifest(reference=resolved.reference, exported_as=exported_as, name=resolved.model_name, version=alone)
    if backend in RUNTIMES:  # any other takes a GPU, or minutes to load
        manifest.probes = _probes(store, site, dataclasses.replace(resolved, version=alone, folder=folder))
    seal(folder, manifest)


def _probes(store: Store, site: Site, exported: ResolvedReference) -> list[Probe]:
    """Run the export itself. There are none where that cannot be done, as without llama-server, and `check` says so."""
    try:
        with checkout_of(store, exported, site) as checkout, checkout.open(Capacity(1)) as chat:
            return probes_of(chat)
    except InputError:
        return []
