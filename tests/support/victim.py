"""Runs a recipe in a process of its own that can be killed, or given a full disk, at a chosen moment.

A moment is a stage and a count of what has happened in it: each write to the store, before and after, each file half
written, and each report of progress. It uses Prefect only if the test has a server.
"""

import contextlib
import errno
import functools
import json
import multiprocessing
import os
import signal
from collections import Counter

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [
        "tunelathe.model_kinds.steps",
        "tunelathe.train.finetune",
        "tunelathe.backends.gguf.writer",
        "transformers.models.llama.modeling_llama",
        "tests.support.projects",
    ]
)


def start(recipe, store, report, moment=None, fault="kill"):
    """`report` gets the run's result or error, and how many moments each stage had."""
    process = _PROCESSES.Process(target=_run, args=(dict(os.environ), recipe, store, report, moment, fault))
    process.start()
    return process


def run(recipe, store, report, moment=None, fault="kill"):
    process = start(recipe, store, report, moment, fault)
    process.join()
    return json.loads(report.read_text()) if process.exitcode == 0 else {"exit": process.exitcode}


def _run(environment, recipe, store, report, moment, fault):
    os.environ.clear()
    os.environ.update(environment)
    import tunelathe
    from tests.support.projects import running_locally
    from tunelathe.gate import decision as gate
    from tunelathe.pipeline.run import Observer
    from tunelathe.store import s3, storage

    counts, state = Counter(), {"stage": "fetch", "full": False}

    def tick(*_, writes=False):
        counts[state["stage"]] += 1
        if (state["stage"], counts[state["stage"]]) == moment:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            state["full"] = True
        if writes and state["full"]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def around(owner, name, before, after=lambda: None):
        real = getattr(owner, name)

        def watched(*arguments, **options):
            before()
            value = real(*arguments, **options)
            after()
            return value

        setattr(owner, name, watched)

    for owner in (storage.LocalStorage, s3.S3Storage):
        for name in ("write", "create", "upload"):
            around(owner, name, tick, tick)
    around(storage.LocalStorage, "_finish", functools.partial(tick, writes=True))
    around(gate, "evidence_of", lambda: state.update(stage="gate"))
    Observer.step_progress = tick
    Observer.step_started = lambda self, stage, name: state.update(stage=stage)
    try:
        with contextlib.nullcontext() if "PREFECT_API_URL" in environment else running_locally():
            outcome = {"result": tunelathe.run(recipe, store=store)}
    except tunelathe.TunelatheError as error:
        outcome = {"error": str(error)}
    report.write_text(json.dumps(outcome | {"moments": counts}))
