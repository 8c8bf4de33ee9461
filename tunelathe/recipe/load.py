"""Reads a recipe from YAML and applies overrides to it."""

import contextlib
import copy
import functools
import os
import re
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from tunelathe.errors import InputError
from tunelathe.files import sha256
from tunelathe.recipe.base import validate
from tunelathe.recipe.model import RECIPE_FILE, UNNAMED, Recipe

MOST_YAML_BYTES = 2**20
_MOST_VALUES = 100_000
_CHARACTERS_PER_VALUE = 100
_YAML = (".yaml", ".yml")
_LONGEST_NAME = 70


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """Refuses a key written twice, of which YAML would silently keep the second, and aliases that grow without end.

    Only libyaml's parser takes a `?` in a value between braces, and only Python's composer survives deep nesting.
    """

    def __init__(self, stream: str | bytes) -> None:
        yaml.CSafeLoader.__init__(self, stream)
        yaml.composer.Composer.__init__(self)

    def construct_document(self, node: yaml.Node) -> Any:
        @functools.cache
        def size(node: yaml.Node) -> int:
            if isinstance(node, yaml.ScalarNode):
                return 1 + len(node.value) // _CHARACTERS_PER_VALUE
            return 1 + sum(
                map(size, chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value)
            )

        if size(node) > _MOST_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it holds over {_MOST_VALUES:,} values, counting what aliases repeat")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    if len(text) > MOST_YAML_BYTES:
        raise InputError(f"{origin} is over the limit of 1 MiB for settings. Rows belong in a file that `data` names.")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid YAML in UTF-8: {str(error).splitlines()[0]}.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = parse_yaml(file.read(MOST_YAML_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold a YAML mapping of keys to values.")
    return values


def load_recipe(path: Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """`path` is a recipe, or a folder with a recipe.yaml. Relative paths, overridden ones too, start beside it.

    It may also be a data file, which stands for the default recipe. Paths then start in the working folder.
    """
    if path.is_dir():
        path = path / RECIPE_FILE
    if not path.exists():
        what = "recipe" if path.suffix in (*_YAML, "") else "recipe or data file"
        raise InputError(f"There is no {what} at {path}. Check the path, or write a recipe with `tunelathe init`.")
    if not _is_recipe(path):
        return _default_recipe(path, overrides or {})
    values = apply_overrides(read_yaml(path), overrides or {})
    return validate(Recipe, values, str(path), path.absolute().parent).read_from(path)


def _is_recipe(path: Path) -> bool:
    """Whether a file is YAML by its name, or holds a mapping whose `data` is a block and not a list of rows."""
    if path.suffix.lower() in _YAML or not path.is_file():
        return True
    with contextlib.suppress(InputError):
        return path.suffix.lower() in ("", ".json", ".txt") and isinstance(read_yaml(path).get("data"), dict)
    return False


def _default_recipe(file: Path, overrides: Mapping[str, Any]) -> Recipe:
    values = apply_overrides({"data": {"train": str(file.absolute())}, "gate": {}}, overrides)
    recipe = validate(Recipe, {"name": _name_after(file)} | values, str(file), Path.cwd())
    return recipe.read_from(file, is_named_after_it="name" not in values)


def _name_after(file: Path) -> str:
    """A name that the registry takes. Letters that it cannot hold still tell two files apart, by a hash."""
    stem = Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", file.name, flags=re.IGNORECASE)).stem
    plain = re.sub(r"[^A-Za-z0-9._-]+", "-", stem).strip("._-")[:_LONGEST_NAME]
    if plain and stem.isascii():
        return plain
    return f"{plain or 'data'}-{sha256(os.fsencode(stem))[:6]}"


def recipe_names_in(folder: Path) -> set[str]:
    """The names of the recipes that lie directly in a folder."""
    names = set()
    for path in chain(folder.glob("*.yaml"), folder.glob("*.yml")):
        with contextlib.suppress(InputError):
            values = read_yaml(path)
            if isinstance(values.get("data"), dict) and "train" in values["data"]:
                names.add(str(values.get("name", UNNAMED)))
    return names


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`train.epochs=2` becomes {"train.epochs": 2}. Values are YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (equals and key.strip()):
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in --set train.epochs=2.")
        overrides[key.strip()] = parse_yaml(value, f"--set {key}")
    return overrides


def apply_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge mappings at every depth and replace anything else. Keys may be dotted paths, with list indexes."""
    merged = copy.deepcopy(dict(values))
    for key, value in overrides.items():
        merged = _merge(merged, _path(key), value, str(key))
    return merged


def _path(key: object) -> list[str]:
    return re.sub(r"\[(\d+)]", r".\1", str(key)).split(".")


def _merge(old: Any, path: list[str], new: Any, key: str) -> Any:
    if not path:
        if not isinstance(new, Mapping):
            return new
        for name, value in new.items():
            old = _merge(old, _path(name), value, f"{key}.{name}")
        return {} if old is None else old
    head, *rest = path
    if head.isdigit():
        items = old if isinstance(old, list) else [] if old is None else [old]
        if int(head) >= len(items):
            raise InputError(f"Cannot set {key}: that list has {len(items)} items, counted from 0.")
        items[int(head)] = _merge(items[int(head)], rest, new, key)
        return items
    if isinstance(old, list):
        if len(old) != 1:
            raise InputError(f"Cannot set {key}: say which of the list's {len(old)} items, as in engines.0.name.")
        return [_merge(old[0], path, new, key)]
    if not isinstance(old, dict):
        old = {"source": old} if isinstance(old, str) else {}  # a string is short for its `source`
    old[head] = _merge(old.get(head), rest, new, key)
    return old
