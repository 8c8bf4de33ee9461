"""What `tunelathe init` writes: a recipe that routes support tickets, and data generated for it."""

import json
import random
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from tunelathe.errors import InputError

_ROWS_PER_QUEUE = {"train": 60, "held_out": 12}


def write_starter(folder: Path) -> Path:
    """Write the starter and return its recipe's path. Files that already hold just that are left alone."""
    package = resources.files(__name__)
    phrases = yaml.safe_load((package / "tickets.yaml").read_bytes())
    files = {f"{split}.jsonl": _rows(phrases, split) for split in _ROWS_PER_QUEUE}
    files["recipe.yaml"] = (package / "recipe.yaml").read_bytes()
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file. Name a folder.")
    for name, content in files.items():
        path = folder / name
        if path.exists() and not (path.is_file() and path.read_bytes() == content):
            raise InputError(f"{path} exists and would be overwritten. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder / "recipe.yaml"


def _rows(phrases: dict[str, Any], split: str) -> bytes:
    generator = random.Random(split)
    rows = []
    for queue, phrasings in phrases["queues"].items():
        tickets: dict[str, None] = {}  # no repeats, which would make a score look surer than it is
        while len(tickets) < _ROWS_PER_QUEUE[split]:
            phrasing = phrasings[split][len(tickets) % len(phrasings[split])]
            fillings = {slot: generator.choice(values) for slot, values in phrases["slots"].items()}
            tickets[f"{generator.choice(phrases['openings'][split])} {phrasing}".format(**fillings).strip()] = None
        for ticket in tickets:
            turns = {"system": phrases["system"], "user": ticket, "assistant": queue}
            rows.append({"messages": [{"role": role, "content": text} for role, text in turns.items()]})
    generator.shuffle(rows)
    return "".join(json.dumps(row) + "\n" for row in rows).encode()
