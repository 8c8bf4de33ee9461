"""The `doctor` command: what this machine can run, and a real run to prove it."""

import dataclasses
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from tunelathe.cli import options
from tunelathe.cli.output import console, plain, print_json
from tunelathe.errors import InputError, TunelatheError, suggestion

if TYPE_CHECKING:
    from tunelathe.backends.protocol import Capability
    from tunelathe.site.machine import Tools

_LEAST_AGREEMENT = 0.7  # a broken conversion agrees with the tuned model far less often, a sound one far more


def doctor(
    check: Annotated[
        str | None,
        typer.Option(
            metavar="gpu|BACKEND",
            help="Train a small model, to prove the GPUs or to build and measure this backend's engines.",
        ),
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For --check: your model and data instead of the starter's.")
    ] = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """List the backends that this machine can run, and how to get the rest."""
    if check and check.lower() == "gpu":
        if recipe:
            raise InputError("--check gpu makes up its own model and rows. Leave out --recipe.")
        _check_gpu(as_json=as_json)
    elif check:
        _check(check.lower(), recipe, store, site, as_json=as_json)
    elif recipe:
        raise InputError("--recipe is for --check. Name the backend to check too.")
    else:
        _list(site, as_json=as_json)


def _list(site: str | None, *, as_json: bool) -> None:
    from tunelathe.recipe.engines import ENGINE_TYPES
    from tunelathe.site.machine import this_machine
    from tunelathe.site.model import load_site

    machine = this_machine(load_site(site).tools)
    found = {name: _capabilities(name, machine.tools) for name in ENGINE_TYPES}
    if as_json:
        backends = [
            {"name": name, "available": parts[0].available, "capabilities": list(map(dataclasses.asdict, parts))}
            for name, parts in found.items()
        ]
        print_json({"cpu": machine.cpu, "gpu": machine.gpu, "backends": backends})
        return
    table = Table(box=None, pad_edge=False)
    for heading in ("backend", "what", "here", ""):
        table.add_column(heading, no_wrap=bool(heading), overflow="fold")
    for name, parts in found.items():
        for index, part in enumerate(parts):
            answer = plain("yes", "green") if part.available else plain("no", "yellow")
            table.add_row("" if index else name, plain(part.what), answer, plain(part.detail))
    console().print(plain(f"CPU: {machine.cpu}\nGPU: {machine.gpu or 'none'}\n"), table, sep="\n")


def _capabilities(name: str, tools: "Tools") -> "list[Capability]":
    """An export's requirements have the packages of only its own backend."""
    from tunelathe.backends.protocol import Capability, backend_named

    try:
        return backend_named(name).capabilities(tools)
    except ModuleNotFoundError as error:
        module = str(error.name).partition(".")[0]
        remedy = f"The Python package {module} is missing. Install tunelathe again, without --no-deps."
        return [Capability("anything", False, remedy)]


def _check_gpu(*, as_json: bool) -> None:
    from tunelathe.evaluation.gpu_check import GpuCheck
    from tunelathe.store.scratch import scratch_folder

    def say(what: str, holds: bool, figures: str) -> None:
        verdict = plain("ok     ", "green") if holds else plain("FAILED ", "red")
        console(stderr=as_json).print(verdict + plain(f"{what}: {figures}"))

    with scratch_folder() as scratch:
        found = GpuCheck(scratch, say).run()
    if as_json:
        print_json({"check": found})
    where = f"{found['gpus']} x {found['device']}" if found["gpus"] else found["device"]
    speed = f"{found['tokens_per_s']:,.0f} tokens/s on {where}: {found['matmul_share']:.0%} of the measured"
    console(stderr=as_json).print(plain(f"{speed} matmul rate, {found['matmul_tflops']:,.2f} TFLOP/s each."))
    if not found["gpus"]:
        warning = "No GPU was found, so this ran on the CPU and says nothing of GPUs."
        console(stderr=True).print(plain(warning, "yellow"))
    if found["faults"]:
        raise TunelatheError("\n".join(found["faults"]))


def _check(name: str, recipe: Path | None, store: str | None, site: str | None, *, as_json: bool) -> None:
    from tunelathe import api
    from tunelathe.backends.protocol import backend_named
    from tunelathe.cli.progress import TerminalProgress
    from tunelathe.cli.result import report_run
    from tunelathe.pipeline.result import RunResult
    from tunelathe.recipe.engines import ENGINE_TYPES
    from tunelathe.site.model import load_site
    from tunelathe.starter import write_starter

    if name not in ENGINE_TYPES:
        raise InputError(f"There is no backend '{name}'. {suggestion(name, [*ENGINE_TYPES, 'gpu'])}")
    engines = backend_named(name).trial_engines(load_site(site).tools)
    overrides = {"name": f"check-{name}", "engines": [engine.model_dump(exclude_none=True) for engine in engines]}
    with tempfile.TemporaryDirectory() as folder, TerminalProgress() as progress, redirect_stdout(sys.stderr):
        recipe = recipe or write_starter(Path(folder))
        run = api._run(recipe, overrides, store, site, None, None, progress, is_trial=True)
    faults = []
    for built in RunResult.of(run.record).engines:
        if not built.fidelity:
            faults.append(f"{built.name} was not compared with the tuned model. Use a recipe with held-out rows.")
        elif built.fidelity.top1 < _LEAST_AGREEMENT:
            share = built.fidelity.top1
            faults.append(f"{built.name} picks the tuned model's next token only {share:.0%} of the time.")
    report_run(run.store, run.record, as_json=as_json, extra={"check": {"passed": not faults, "faults": faults}})
    if faults:
        raise TunelatheError("\n".join(faults))
    console(stderr=True).print(plain(f"{name} works here: every engine was built, and follows the tuned model."))
