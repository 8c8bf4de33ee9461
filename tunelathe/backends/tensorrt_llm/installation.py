"""Finds TensorRT-LLM in the environment that the site names, without importing it, and runs its programs there."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tunelathe.backends.server import started_server
from tunelathe.backends.tensorrt_llm.gpus import Gpu, is_model, local_gpus
from tunelathe.backends.tensorrt_llm.rules import Target
from tunelathe.environment import home
from tunelathe.errors import InputError, TunelatheError
from tunelathe.files import read_json
from tunelathe.process import Program, output_of, outside_mpi, run_program
from tunelathe.site.machine import PythonEnvironment, Tools
from tunelathe.work.base import Context
from tunelathe.work.kinds import Toolchain

BUILT_WITH = "toolchain.json"
HOW_TO_GET_GPTQMODEL = "Install gptqmodel in an environment of its own, named as tools.gptqmodel in the site file."
_HOW_TO_GET = (
    "It needs an NVIDIA GPU and an environment of its own: install it there or use NVIDIA's container, "
    "and name that as tools.tensorrt_llm in the site file (see docs/tensorrt-llm.md)."
)

_PROBE_SECONDS = 900  # a container may have to be pulled
_PROBE = """
import importlib.metadata as metadata, json, os, shutil, sys
try:
    version = metadata.version(sys.argv[1])
except metadata.PackageNotFoundError:
    version = None
serve = shutil.which("trtllm-serve", path=os.path.dirname(sys.executable)) or shutil.which("trtllm-serve")
programs = serve and os.path.dirname(os.path.abspath(serve))
builds = bool(programs and shutil.which("trtllm-build", path=programs))
print("found", json.dumps({"version": version, "programs": programs, "builds": builds}))
"""
_PASSED_ON = ("TRTLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "PMIX_HOSTNAME")


@dataclass(frozen=True)
class Installation:
    environment: PythonEnvironment
    version: str
    programs: str
    """The folder with its trtllm-* programs, as that environment sees it."""
    builds: bool
    gpus: list[Gpu]

    @classmethod
    def find(cls, tools: Tools) -> Self:
        environment = tools.tensorrt_llm or _beside_programs()
        found = _probe(environment, "tensorrt_llm")
        if not (found["version"] and found["programs"]):
            where = f"for {environment.python}" if tools.tensorrt_llm else "on this machine"
            raise InputError(f"TensorRT-LLM is not installed {where}. {_HOW_TO_GET}")
        if not (gpus := local_gpus()):
            raise InputError("TensorRT-LLM needs an NVIDIA GPU, and nvidia-smi shows none. Check the driver.")
        return cls(environment, found["version"], found["programs"], found["builds"], gpus)

    @classmethod
    def able_to_load(cls, engine: Path, tools: Tools) -> Self:
        """This machine's installation, which must be the one that the engine was built with."""
        installation = cls.find(tools)
        if built_with := read_json(engine / BUILT_WITH):
            installation.require(
                Toolchain(**built_with), "This engine was built with", "Run its recipe here to build one."
            )
        return installation

    @property
    def target(self) -> Target:
        return Target(self.version, self.builds, self.gpus[0].name, self.gpus[0].capability, len(self.gpus))

    @property
    def toolchain(self) -> Toolchain:
        return Toolchain(version=self.version, gpu=self.gpus[0].name)

    def require(self, wanted: Toolchain, whose: str, remedy: str) -> None:
        if wanted.version != self.version or not is_model(wanted.gpu, self.gpus[0].name):
            raise InputError(
                f"{whose} TensorRT-LLM {wanted.version} on {wanted.gpu}, "
                f"and this machine has {self.version} on {self.gpus[0].name}. {remedy}"
            )

    def run(self, arguments: Sequence[str | Path], context: Context, timeout: float) -> None:
        run_program(
            self._command(arguments), timeout=timeout, env=_variables(), cwd=context.scratch, on_line=context.log
        )

    def serve(self, arguments: Sequence[str | Path], url: str, context: Context) -> AbstractContextManager[Program]:
        return started_server(self._command(arguments), url, _variables(), context.log)

    def _command(self, arguments: Sequence[str | Path]) -> list[str | Path]:
        return [*_entry(self.environment), f"{self.programs}/{arguments[0]}", *arguments[1:]]


def drive(environment: PythonEnvironment, task: str, job: Mapping[str, Any], context: Context, timeout: float) -> Any:
    """Run one function of `driver.py` in another environment, and give what it returns."""
    folder = Path(tempfile.mkdtemp(dir=context.scratch, prefix=f"{task}-"))
    script = shutil.copy(Path(__file__).with_name("driver.py"), folder)  # to where a container can see it
    (folder / "job.json").write_text(json.dumps(job, default=str))
    command = [*_entry(environment), _python(environment), script, task]
    run_program(command, timeout=timeout, env=_variables(), cwd=folder, on_line=context.log)
    if not (folder / "result.json").exists():
        raise TunelatheError(f"{environment.python} ended without finishing the task '{task}'. The run's log has more.")
    return json.loads((folder / "result.json").read_text())


def gptqmodel_environment(tools: Tools) -> PythonEnvironment:
    return tools.gptqmodel or PythonEnvironment(python=sys.executable)


def gptqmodel_version(tools: Tools) -> str | None:
    try:
        version: str | None = _probe(gptqmodel_environment(tools), "gptqmodel")["version"]
    except TunelatheError:
        return None
    return version


def _beside_programs() -> PythonEnvironment:
    serve = shutil.which("trtllm-serve")
    python = serve and (shutil.which("python3", path=Path(serve).parent) or _interpreter_of(Path(serve)))
    return PythonEnvironment(python=python or sys.executable)


def _interpreter_of(script: Path) -> str | None:
    """The Python that runs a program, which pip writes into its first line."""
    with script.open("rb") as file:
        first = file.readline(4096).decode(errors="replace").strip()
    return first[2:] if first.startswith("#!") and "python" in Path(first).name and " " not in first else None


def _probe(environment: PythonEnvironment, package: str) -> Any:
    command = [*_entry(environment), _python(environment), "-c", _PROBE, package]
    lines = output_of(command, timeout=_PROBE_SECONDS, env=_variables())
    for line in reversed(lines):  # a container prints a banner first
        if line.startswith("found {"):
            return json.loads(line.removeprefix("found "))
    raise InputError(f"{environment.python} did not answer as Python does. Check `tools` in the site file.")


def _python(environment: PythonEnvironment) -> str:
    return environment.python if environment.prefix else str(Path(environment.python).expanduser())


def _entry(environment: PythonEnvironment) -> list[str]:
    """What goes before each command. A container inherits no variables, so those that matter are set inside it."""
    if not environment.prefix:
        return []
    variables = _variables()
    user = f"{os.getuid()}:{os.getgid()}"
    prefix = [part.replace("{user}", user).replace("{home}", str(home())) for part in environment.prefix]
    return [*prefix, "env", *(f"{name}={variables[name]}" for name in _PASSED_ON)]


def _variables() -> dict[str, str]:
    defaults = {"TRTLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "PYTHONUNBUFFERED": "1"}
    return defaults | outside_mpi(os.environ) | {"HF_HUB_OFFLINE": "1"}
