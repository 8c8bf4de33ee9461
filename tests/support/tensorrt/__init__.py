"""A stand-in for an installation of TensorRT-LLM: its programs, its Python package, gptqmodel and nvidia-smi.

They enforce the contract that was read from NVIDIA's documentation and source. Their figures mean nothing.
A path in a comment is under tensorrt_llm/ in NVIDIA's repository, unless it begins with cpp/.
"""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

from tests.support import needs
from tunelathe.site.machine import Machine, Tools

HERE = Path(__file__).parent
H100 = "NVIDIA H100 80GB HBM3, 9.0"


def contract_file():
    path = needs.ROOT.parent / "shared" / "reference" / "tensorrt-llm-contract.json"
    return path if path.exists() else needs.missing("../shared/reference/tensorrt-llm-contract.json")


class StandIn:
    def __init__(self, folder, patch, version="1.2.1", gpus=(H100, H100)):
        self.folder, packages = folder, folder / "packages"
        for name, number in (("tensorrt_llm", version), ("gptqmodel", "7.7.0")):
            (packages / f"{name}-{number}.dist-info").mkdir(parents=True)
            (packages / f"{name}-{number}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {number}\n")
            (packages / name).mkdir()
            shutil.copyfile(HERE / "package.py", packages / name / "__init__.py")
        self._settings = {"contract": str(contract_file()), "generation": version[:3], "version": version}
        self._settings["capability"] = float(gpus[0].rpartition(",")[2]) if gpus else None
        self.misbehave()
        self.python = self._script(
            "bin/python3",
            f"export STAND_IN={shlex.quote(str(folder))} PYTHONPATH={shlex.quote(f'{packages}:{HERE}')}\n"
            f'export PATH="$STAND_IN/bin:$PATH"\nexec {shlex.quote(sys.executable)} "$@"',
        )
        for name in ("serve", "bench", *(["build"] if version < "1.3" else [])):
            self._script(f"bin/trtllm-{name}", shlex.join(["exec", self.python, f"{HERE}/programs.py", name]) + ' "$@"')
        self._script("driver/nvidia-smi", "\n".join(self._smi_line(gpu) for gpu in gpus))
        patch.setenv("PATH", f"{folder / 'driver'}:{os.environ['PATH']}")
        self.tools = {"tensorrt_llm": self.python, "gptqmodel": self.python}
        self.machine = Machine(tools=Tools(**self.tools))

    def misbehave(self, **faults):
        """By program, as in `bench="hang"`."""
        (self.folder / "settings.json").write_text(json.dumps(self._settings | {"faults": faults}))

    def calls(self, name):
        path = self.folder / "calls.jsonl"
        calls = map(json.loads, path.read_text().splitlines()) if path.exists() else []
        return [call for call in calls if call["name"] == name]

    @staticmethod
    def _smi_line(gpu):
        return f'case "$1" in *compute_cap*) echo "{gpu}";; *) echo "{gpu.partition(",")[0]}";; esac'

    def _script(self, name, text):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return str(path)
