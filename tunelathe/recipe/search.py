"""The recipe's `search` block, and the trainings that it stands for."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

from tunelathe.errors import InputError, suggestion
from tunelathe.files import canonical_json, sha256
from tunelathe.recipe.base import as_list, validate
from tunelathe.recipe.train import Lora, Train

Search = dict[str, list[Any]] | Literal["auto"]
MODEL = "model"
RATE = "train.learning_rate"

_NOT_SEARCHED = {
    **dict.fromkeys((f"train.{key}" for key in Train.placement), "only says how training runs"),
    "train.objective": "must suit the rows",
    **dict.fromkeys(("train.rewards", "train.max_new_tokens"), "is what the candidates are judged by"),
}
_TRAIN_KEYS = [f"train.{key}" for key in (*Train.model_fields, *(f"lora.{key}" for key in Lora.model_fields))]
# Three probes of a third each, and the best of their rates three times as long, cost four plain trainings.
_PROBED_RATES, _PROBE_SHARE, _LONGER = (1, 0.5, 2), 1 / 3, 3
_LONGEST_NAME = 70


class Trial(NamedTuple):
    settings: dict[str, Any]
    """What it changes in the recipe, by dotted key."""
    follows: dict[str, Any] | None = None
    """The settings of the trial that must win the first round for this one to be trained."""


def searched_values(block: Mapping[Any, Any], prefix: str = "") -> dict[str, list[Any]]:
    """Each dotted key's values. The keys may come nested, as `--set` leaves them."""
    found: dict[str, list[Any]] = {}
    for name, value in block.items():
        if (key := f"{prefix}{name}") in ("train", "train.lora") and isinstance(value, Mapping):
            found |= searched_values(value, f"{key}.")
        elif key in _NOT_SEARCHED:
            raise ValueError(f"{key} {_NOT_SEARCHED[key]}, so it cannot be searched. Set it under `train`.")
        elif key not in (MODEL, *_TRAIN_KEYS):
            raise ValueError(f"unknown key '{key}'. {suggestion(key, [MODEL, *_TRAIN_KEYS])}")
        elif value == []:
            raise ValueError(f"{key} has no values. List some, or remove it.")
        else:
            found[key] = list(as_list(value))
    return found


def train_value(key: str, value: Any) -> Any:
    """A searched value as `train` would hold it, so that 2e-3 and 0.002 are one candidate."""
    try:
        held = with_settings(Train(), {key: value}).model_dump(mode="json")
    except InputError as error:
        raise ValueError(str(error).replace("train: ", "train.", 1)) from None
    for name in key.split(".")[1:]:
        held = held[name]
    return held


def with_settings(train: Train, settings: Mapping[str, Any]) -> Train:
    values = train.model_dump()
    for key, value in settings.items():
        if key != MODEL:
            (values["lora"] if key.count(".") == 2 else values)[key.rpartition(".")[2]] = value
    return validate(Train, values, "train")


def trial_count(search: Search) -> int:
    return len(_PROBED_RATES) + 1 if isinstance(search, str) else math.prod(map(len, search.values()))


def grid(search: Mapping[str, list[Any]]) -> list[Trial]:
    return [Trial(dict(zip(search, values, strict=True))) for values in itertools.product(*search.values())]


def automatic(train: Train) -> Iterator[Trial]:
    """Short probes around the recipe's rate, each with the long training that follows if it wins."""
    longer: dict[str, Any] = {"train.epochs": train.epochs * _LONGER} if train.epochs else {}
    longer |= {} if train.objective == "classify" else {"train.keep_best": True}
    if isinstance(limit := train.max_steps, int):
        short: float = math.ceil(limit * _PROBE_SHARE)
        longer["train.max_steps"] = limit * _LONGER
    else:
        short = float(f"{(limit or 1) * _PROBE_SHARE:.2g}")
    for factor in _PROBED_RATES:
        rate = {RATE: float(f"{train.peak_learning_rate * factor:.3g}")}
        yield Trial(probe := rate | {"train.max_steps": short})
        yield Trial(rate | longer, probe)


def trial_name(settings: Mapping[str, Any]) -> str:
    """A label that follows from the settings alone, so that it stays when the search is widened."""

    def short(key: str, value: Any) -> str:
        if key == MODEL:
            return "@".join(filter(None, [PurePosixPath(value["source"]).name, value["revision"]]))
        return f"{key.removeprefix('train.')}={value if isinstance(value, str) else json.dumps(value)}"

    name = ",".join(itertools.starmap(short, settings.items()))
    plain = re.sub(r"[^\w.,=@+-]", "", name, flags=re.ASCII)[:_LONGEST_NAME]
    return name if plain == name else marked(plain, settings)


def marked(name: str, settings: Mapping[str, Any]) -> str:
    """A name that tells apart settings which would otherwise share one."""
    return f"{name}-{sha256(canonical_json(settings))[:6]}"
