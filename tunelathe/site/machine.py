"""What is known of the machine that a step runs on. A pool declares it, so that the parent can make every key."""

from typing import Annotated

from pydantic import Field

from tunelathe import hardware
from tunelathe.recipe.base import Count, Number, Settings
from tunelathe.site.tools import Tools


class Machine(Settings):
    gpu: str | None = None
    """The GPU's model, or a part of the name that nvidia-smi gives, such as H100."""
    cpu: str | None = None
    """The processor's model, or a part of its name."""
    gpus: Count | None = None
    """How many GPUs one step gets."""
    memory_gb: Annotated[Number, Field(gt=0)] | None = None
    """The memory of each GPU, or of the machine if it has none. Training that cannot fit it is refused."""
    tensorrt_llm: str | None = None
    """The version of TensorRT-LLM."""
    tools: Tools = Tools()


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
