"""What is known of the machine that a step runs on. A pool declares it, so that the parent can make every key."""

from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator

from tunelathe import hardware
from tunelathe.recipe.base import Count, Location, Number, Settings
from tunelathe.recipe.engines import ENGINE_TYPES


class PythonEnvironment(Settings):
    """An environment for a package that cannot share tunelathe's own. A string stands for `python`."""

    shorthand = "python"

    python: str = Field("python3", min_length=1)
    """Its interpreter."""
    prefix: list[str] = []
    """Goes before every command, to enter a container. `{home}` is the folder to mount, and `{user}` is UID:GID."""

    @field_validator("python")
    @classmethod
    def _resolve_path(cls, python: str, info: ValidationInfo) -> str:
        """Start a relative path at the site file's folder. A bare name is left to be looked for on PATH."""
        relative = "/" in python and not python.startswith("~")
        return str(info.context / python) if relative and info.context else python


class Tools(Settings):
    tensorrt_llm: PythonEnvironment | None = None
    """The default is the environment of the trtllm-serve on PATH."""
    gptqmodel: PythonEnvironment | None = None
    """The default is tunelathe's own."""
    llama_cpp: Location | None = None
    """The folder with llama-server, llama-quantize and llama-imatrix. The default is PATH."""


class Equipment(Settings):
    gpu: str | None = None
    """The GPU's model, or a part of the name that nvidia-smi gives, such as H100."""
    cpu: str | None = None
    """The processor's model, or a part of its name."""
    gpus: Count | None = None
    """How many GPUs one step gets."""
    memory_gb: Annotated[Number, Field(gt=0)] | None = None
    """The memory of each GPU, or of the machine if it has none. Training that cannot fit it is refused."""
    tools: Tools = Tools()


class Machine(Equipment):
    toolchains: dict[str, str] = {}
    """The declared version of each backend's toolchain, by the backend's name."""
    expects_gpu: bool = False
    """Whether it is a pool that has the label `gpu` or declares one."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Gather the keys that are named after a backend, as a pool's are, into `toolchains`."""
        keys = {name.replace("-", "_"): name for name in ENGINE_TYPES}
        if not isinstance(value, dict) or not value.keys() & keys:
            return value
        versions = {name: value[key] for key, name in keys.items() if value.get(key)}
        return {key: each for key, each in value.items() if key not in keys} | {"toolchains": versions}


class Place(Settings):
    pool: str | None = None
    """None is the process that runs the flow."""
    machine: Machine = Machine()
    labels: list[str] = []

    @property
    def has_gpu(self) -> bool:
        return bool(self.machine.gpu or self.machine.gpus or "gpu" in self.labels)

    @property
    def cpu(self) -> str:
        """What speed figures measured on its processor are filed under."""
        return self.machine.cpu or f"the undeclared processor of {self.pool}"


def this_machine(tools: Tools) -> Machine:
    return Machine(gpu=hardware.gpu(), cpu=hardware.cpu(), tools=tools)
