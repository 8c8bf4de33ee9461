"""The limits on a caller's JSON schema, and whether a value fits one.

An engine unrolls references and counts into a grammar, so a short schema can cost it minutes. The limits are therefore
on the unrolled schema, and the same for every engine.
"""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from pydantic_core import SchemaError, SchemaValidator, core_schema

from tunelathe.errors import InputError
from tunelathe.inference.patterns import excess_of, with_plain_classes

LARGEST_SCHEMA = 65_536
"""Characters."""
DEEPEST_SCHEMA = 32
"""Schemas inside one another. Following a `$ref` counts as a level."""
MOST_PARTS = 2_000
"""Schemas and `enum` values, with each counted wherever a `$ref` leads to it."""
MOST_PROPERTIES = 200
HIGHEST_COUNT = 1_000
LONGEST_KEY = 200
LONGEST_TEXT = 1_000
"""llama.cpp takes a level of its stack for each character."""

_BY_NAME = ("properties", "dependentSchemas", "$defs", "definitions")
_DEFINITIONS = ("$defs", "definitions")
_LISTED = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_SINGLE = ("items", "additionalProperties", "additionalItems", "contains", "propertyNames", "not", "if", "then", "else")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_UNSUPPORTED = ("patternProperties", "$dynamicRef", "$recursiveRef")
_DROPPED = ("$id", "$schema", "x-guidance", "title", "description", "default", "examples")
"""These would change how a schema is read, or they say nothing of what fits it."""
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}
_ROOT = "#/$defs/whole-schema"


def bounded(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema without its notes. Raises InputError for one that is over a limit, or that refers outside itself."""
    if len(json.dumps(schema)) > LARGEST_SCHEMA:
        raise _refusal(f"has over {LARGEST_SCHEMA:,} characters")
    plain: dict[str, Any] = _without_notes(schema, 1)
    for key, value in _entries(plain):
        if len(str(key)) > LONGEST_KEY:
            raise _refusal(f"has a key of over {LONGEST_KEY} characters")
        if isinstance(value, str) and len(value) > LONGEST_TEXT:
            raise _refusal(f"has a value of over {LONGEST_TEXT:,} characters")
        if key == "$ref" and isinstance(value, str):  # llama.cpp follows even those outside a schema's keywords
            _resolved(plain, value)
    parts = 0
    for part in _unrolled(plain, plain, {"#": True}, 1):
        values = part.get("enum")
        parts += 1 + (len(values) if isinstance(values, list) else 0)
        if parts > MOST_PARTS:
            raise _refusal(f"has over {MOST_PARTS:,} parts and `enum` values, once each `$ref` is followed")
    return plain


def narrowed(schema: dict[str, Any]) -> dict[str, Any]:
    """A bounded schema as a reply is written to it: with no key that it does not name, and as llama.cpp reads it."""
    result: dict[str, Any] = _narrowed(schema, may_close=True)
    refers_to_root = any(entry == ("$ref", _ROOT) for entry in _entries(result))
    if not (refers_to_root or "$ref" in result):
        return result
    # llama.cpp has no `$ref` to the whole schema, and does not look into definitions that stand beside a `$ref`.
    definitions = {key: result.pop(key) for key in _DEFINITIONS if isinstance(result.get(key), dict)}
    definitions["$defs"] = definitions.get("$defs", {}) | {_ROOT.rpartition("/")[2]: result}
    return {"anyOf": [{"$ref": _ROOT}]} | definitions


def _narrowed(schema: Any, *, may_close: bool) -> Any:
    """Objects are closed because a weak model would add keys until it is cut off."""
    if not isinstance(schema, dict):
        return schema
    if "allOf" in schema:  # its parts add keys to one another
        may_close = False
    result = _with_children(schema, lambda child: _narrowed(child, may_close=may_close))
    named = result.get("properties")
    names_all = isinstance(named, dict) and all(str(key) in named for key in _as_list(result.get("required")))
    if may_close and names_all and not _COMBINING & result.keys():
        result.setdefault("additionalProperties", False)
    if result.get("$ref") == "#":
        result["$ref"] = _ROOT
    if isinstance(result.get("pattern"), str):
        result["pattern"] = with_plain_classes(result["pattern"])
    return result


def fault_in(value: Any, schema: dict[str, Any]) -> str | None:
    """Why a value does not fit a schema that is within the limits, or None if it does."""
    import jsonschema
    import referencing

    def pattern(_: Any, expression: str, text: Any, __: Any) -> Iterator[Exception]:
        # Rust's engine takes linear time, where Python's could hold the whole server up.
        matcher = SchemaValidator(core_schema.str_schema(pattern=expression))
        if isinstance(text, str) and not matcher.isinstance_python(text):
            yield jsonschema.ValidationError(f"{text!r} does not match {expression!r}")

    kind = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"pattern": pattern})
    validator = kind(_without_notes(schema, 1), registry=referencing.Registry())  # an empty registry fetches nothing
    try:
        fault = next(validator.iter_errors(value), None)
    except (SchemaError, RecursionError, AttributeError, TypeError):  # a spelling that only the grammars read
        return None
    return fault and f"{fault.message:.200}"


def _refusal(reason: str) -> InputError:
    return InputError(f"The JSON schema {reason}. Simplify it.")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _with_children(schema: dict[str, Any], change: Any) -> dict[str, Any]:
    """A copy of a schema, with `change` applied to each schema that stands directly in it."""
    result = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            result[key] = {name: change(child) for name, child in value.items()}
        elif key in _LISTED and isinstance(value, list):
            result[key] = list(map(change, value))
        elif key in _SINGLE:
            result[key] = change(value)
    return result


def _without_notes(schema: Any, depth: int) -> Any:
    if not isinstance(schema, dict):
        return schema
    _check_depth(depth)
    kept = {key: value for key, value in schema.items() if key not in _DROPPED}
    return _with_children(kept, lambda child: _without_notes(child, depth + 1))


def _check_depth(depth: int) -> None:
    if depth > DEEPEST_SCHEMA:
        raise _refusal(f"is nested more than {DEEPEST_SCHEMA} deep, once each `$ref` is followed")


def _entries(value: Any) -> Iterator[tuple[str | int, Any]]:
    """Every key or index with its value, at any depth."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(_as_list(value)):
        yield key, item
        yield from _entries(item)


def _resolved(root: dict[str, Any], target: str) -> Any:
    start, *steps = target.split("/")
    if start != "#":
        raise InputError(f"The JSON schema's `$ref` {target!r:.100} is not a path inside it. Put that part in `$defs`.")
    found: Any = root
    try:
        for step in steps:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        raise InputError(f"The JSON schema's `$ref` {target!r:.100} leads nowhere. Correct it.") from None
    return found


def _unrolled(schema: Any, root: dict[str, Any], followed: dict[str, bool], depth: int) -> Iterator[dict[str, Any]]:
    """Each part of a schema, checked, as often as it is used. A `$ref` back to where it came from is not followed.

    `followed` has the references that led here, and for each whether it still describes the same value.
    """
    if not isinstance(schema, dict):
        return
    _check_depth(depth)
    _check_keywords(schema)
    yield schema
    for key, value in schema.items():
        children: list[Any] = []
        if key not in _DEFINITIONS:
            _with_children({key: value}, children.append)
        for child in children:
            yield from _unrolled(
                child, root, followed if key in _COMBINING else dict.fromkeys(followed, False), depth + 1
            )
    target = schema.get("$ref")
    if not isinstance(target, str):
        return
    if followed.get(target):
        raise _refusal("has a `$ref` that leads back to itself, with no object or array between")
    if target not in followed:
        yield from _unrolled(_resolved(root, target), root, followed | {target: True}, depth + 1)


def _check_keywords(schema: dict[str, Any]) -> None:
    for key, value in schema.items():
        if key in _UNSUPPORTED:
            raise _refusal(f"has `{key}`, which not every engine keeps to")
        if key in _COUNTS and isinstance(value, int | float) and value > HIGHEST_COUNT:
            raise _refusal(f"has a `{key}` over {HIGHEST_COUNT:,}")
        if key == "properties" and isinstance(value, dict) and len(value) > MOST_PROPERTIES:
            raise _refusal(f"has an object with over {MOST_PROPERTIES} properties")
        if key == "pattern" and isinstance(value, str) and (excess := excess_of(value)):
            raise _refusal(f"has a `pattern` with {excess}")
