"""The `tunelathe` program: which commands there are, and how a failure becomes a message and an exit code."""

import errno
import io
import itertools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Annotated

import typer

from tunelathe.cli import (
    data,
    doctor,
    engines,
    evaluation,
    forget,
    history,
    planning,
    registry,
    service,
    start,
    traffic,
    upkeep,
)
from tunelathe.cli.output import print_error, print_warning
from tunelathe.environment import collect_garbage_rarely, configure_libraries
from tunelathe.errors import InputError, TunelatheError, describe

app = typer.Typer(
    help="Fine-tune a language model, build an inference engine from it, and measure both.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_PARTIAL_INSTALLATION = "\nThis needs more than an export's requirements. Install tunelathe again, without --no-deps."
_COMMANDS: list[list[Callable[..., None]]] = [
    [start.init, start.run, planning.plan, planning.inspect, data.data],
    [history.runs, history.show, history.report, history.export],
    [engines.chat, engines.serve, engines.check, traffic.traffic, doctor.doctor],
    [evaluation.evaluate, evaluation.compare, evaluation.predict, evaluation.review],
    [registry.models, registry.promote, registry.rollback, registry.import_],
    [service.up, service.deploy, service.trigger, upkeep.verify, upkeep.gc, upkeep.remove, forget.forget],
]
for command in itertools.chain(*_COMMANDS):
    app.command(command.__name__.rstrip("_"))(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("tunelathe"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    configure_libraries()


def main() -> None:
    collect_garbage_rarely()
    if not (sys.warnoptions or os.environ.get("TUNELATHE_DEBUG")):
        # A step's warnings go to its log. The rest are libraries' notes to each other, some from their own threads.
        warnings.showwarning = lambda *_, **__: None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tunelathe")
    except Exception as error:
        if os.environ.get("TUNELATHE_DEBUG"):
            raise
        explained = isinstance(error, TunelatheError | OSError)
        code = error.exit_code if isinstance(error, TunelatheError) else 1
        code = InputError.exit_code if getattr(error, "errno", None) == errno.ENAMETOOLONG else code
        hint = "" if explained else "\nSet TUNELATHE_DEBUG=1 to see where this happened."
        if isinstance(error, ModuleNotFoundError):
            hint = _PARTIAL_INSTALLATION
        print_error(describe(error) + hint, code)
        for note in getattr(error, "__notes__", []) if explained else []:
            print_warning(note)
        sys.exit(code)
