"""Estimates training's peak memory on a device, and says what would fit when it does not.

The estimates for the CPU are checked by benchmarks/estimates.py. Those for GPUs are reasoned, not measured.
"""

from dataclasses import dataclass, replace

import torch

from tunelathe.models.load import ONE_GPU_SHARE, best_device
from tunelathe.models.skeleton.model import elements
from tunelathe.recipe.train import Train
from tunelathe.site.machine import Place
from tunelathe.train import memory
from tunelathe.train.estimate import Footprint
from tunelathe.train.objectives import RULES

PROCESS_BYTES = 0.55e9
"""Python with torch and transformers loaded, or a CUDA context."""
_FOUR_BIT_BYTES = 0.52


@dataclass(frozen=True)
class Device:
    what: str
    is_gpu: bool
    count: int
    """On one machine."""
    bytes: float | None
    """Of each. None when the site file does not say."""


def device_of(place: Place, processes: int | None = None) -> Device:
    machine = place.machine
    if place.pool is None:
        device = best_device()
        count = processes or max(1, torch.cuda.device_count())
        return Device("this machine", device.type == "cuda", count, memory.device_bytes(device))
    each = machine.memory_gb and machine.memory_gb * 2**30
    return Device(f"the pool {place.pool}", place.has_gpu, processes or machine.gpus or 1, each)


def peak_bytes(model: Footprint, train: Train, device: Device, *, least: bool = False) -> float:
    """Estimate peak memory on each GPU or CPU process. `least` is with the smallest micro-batches."""
    width = 2 if device.is_gpu else 4
    linear = elements(model.weights, "linear")
    state = {
        "lora": model.parameters * width + model.adapter * 16,
        "qlora": linear * _FOUR_BIT_BYTES + (model.parameters - linear) * width + model.adapter * 16,
        "frozen": model.parameters * 4,
    }.get(train.method, model.parameters * 16)
    is_large = device.bytes is not None and state > ONE_GPU_SHARE * device.bytes
    if train.method != "qlora" and (train.sharding == "fsdp" or (train.sharding == "auto" and is_large)):
        state /= device.count * train.nodes
    largest = max(weight.elements for weight in model.weights)
    fixed = PROCESS_BYTES + state + (8 * largest if train.method == "full" else 0)
    sequence = model.longest * (2 if RULES[train.rows_objective].paired else 1)
    smallest = fixed + sequence * (model.layers * model.width + 2 * model.kept_per_block) * width
    tokens = max(sequence, min(memory.MOST_TOKENS["cuda" if device.is_gpu else "cpu"], sequence * train.batch_size))
    usual = fixed + tokens * (model.layers + 1) * model.kept_per_block * width
    if least:
        return smallest
    return min(usual, max(smallest, memory.USABLE_SHARE * device.bytes)) if device.bytes else usual


def fit_problems(model: Footprint, train: Train, device: Device) -> list[str]:
    def needed(settings: Train, where: Device) -> float:
        return peak_bytes(model, settings, where, least=True) * (1 if where.is_gpu else where.count)

    def fits(where: Device = device, **changes: str) -> bool:
        return where.bytes is None or needed(train.model_copy(update=changes), where) <= where.bytes

    if device.bytes is None or fits():
        return []
    cheaper = {"full": ("lora", "qlora"), "lora": ("qlora",)}.get(train.method, ())
    if train.objective == "classify":  # which is never sharded
        remedy = "Use `method: frozen`, or a smaller model."
        size = needed(train, device) / 2**30
        return [f"Training needs at least {size:,.1f} GiB, more than {device.what} has. {remedy}"]
    ways = [
        f"{name} (`method: {name.lower()}`)"
        for name in ("LoRA", "QLoRA")
        if name.lower() in cheaper
        if fits(method=name.lower())
    ]
    counts = (2**power for power in range(1, 8) if 2**power > device.count) if device.is_gpu else ()
    if enough := next((count for count in counts if fits(replace(device, count=count), sharding="auto")), None):
        ways.append(f"{enough * train.nodes} such GPUs, sharded")
    remedy = f"What would fit: {'; '.join(ways)}." if ways else "Use more memory, a smaller model or shorter rows."
    return [
        f"Training with `method: {train.method}` needs at least {needed(train, device) / 2**30:,.1f} GiB"
        f"{' on each GPU' if device.is_gpu else ''}, and {device.what} has {device.bytes / 2**30:,.1f}. {remedy}"
    ]


def scoring_problems(model: Footprint, device: Device) -> list[str]:
    """Why a model does not fit the GPUs that score it, which share out its layers."""
    weights = 2 * model.parameters
    if not device.is_gpu or device.bytes is None:
        return []
    # Layers are not cut, so one GPU may get a layer more than its share.
    room = memory.USABLE_SHARE * device.bytes - PROCESS_BYTES - (weights / model.layers if device.count > 1 else 0)
    if weights <= room * device.count:
        return []
    return [
        f"Scoring loads the model in 16 bits, which takes {weights / 2**30:,.1f} GiB, and {device.what} has "
        f"{device.count} x {device.bytes / 2**30:,.1f}, of which it may fill {memory.USABLE_SHARE:.0%}. "
        "Give it more `gpus`, choose a larger pool with `benchmark.labels`, or use a smaller model."
    ]


def merging_bytes(model: Footprint) -> float:
    """The peak of work that takes one tensor at a time."""
    return PROCESS_BYTES + 12 * max(weight.elements for weight in model.weights)


def merging_problems(model: Footprint, place: Place) -> list[str]:
    declared = None if place.has_gpu else place.machine.memory_gb
    room = declared and declared * 2**30 if place.pool else memory.device_bytes(torch.device("cpu"))
    if room is None or merging_bytes(model) <= room:
        return []
    return [
        f"Merging needs {merging_bytes(model) / 2**30:,.1f} GiB for the model's largest tensor, and "
        f"{f'the pool {place.pool}' if place.pool else 'this machine'} has {room / 2**30:,.1f}. "
        "Choose a larger pool with `convert.labels`."
    ]
