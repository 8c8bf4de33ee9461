"""JSON values as they were written: a number keeps its spelling until something needs it as a number."""

import datetime
import decimal
import functools
import json
import math
import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any

from tunelathe.data.example import RowError

MOST_CHARACTERS = 16_000_000
"""In one row."""
MOST_NESTING = 64
TOO_LONG = f"longer than the limit of {MOST_CHARACTERS:,} characters"
TOO_DEEP = f"nested more deeply than the limit of {MOST_NESTING} levels"
_encode = json.JSONEncoder(ensure_ascii=False).encode


class JsonNumber(str):
    """A bare JSON number."""

    __slots__ = ()


class Repeated(dict[str, Any]):
    """An object that had a key twice, of which JSON readers silently keep the second."""

    pairs: list[tuple[str, Any]]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) == len(pairs):
        return value
    repeated = Repeated(value)
    repeated.pairs = pairs
    return repeated


def _decoder(nan: float | None) -> json.JSONDecoder:
    return json.JSONDecoder(
        parse_int=JsonNumber,
        parse_float=JsonNumber,
        parse_constant=lambda name: nan if name == "NaN" else JsonNumber(name),
        object_pairs_hook=_object,
    )


DECODER = _decoder(None)  # pandas writes a missing value as NaN, which must not become the answer "NaN"
NAN = float("nan")
"""A NaN that a JSON file spelt out. Only JSON gets it back: elsewhere it is a missing value."""
CARRYING_DECODER = _decoder(NAN)


def refuse_repeated(value: Any) -> None:
    if type(value) is Repeated:
        ((key, _),) = Counter(key for key, _ in value.pairs).most_common(1)
        raise RowError(f"the key '{key}' appears twice")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_NESTING + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    return True


def structure(value: Any, what: str) -> Any:
    """A list or an object, which tables and some JSON files hold as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        value = DECODER.decode(value)
    except json.JSONDecodeError as error:
        raise RowError(f"{what} is not valid JSON ({error.msg})") from None
    except RecursionError:
        raise RowError(f"{what} is {TOO_DEEP}") from None
    if is_too_deep(value):
        raise RowError(f"{what} is {TOO_DEEP}")
    return value


def structure_or_text(value: Any) -> Any:
    """What a cell holds if it is JSON text, or else the cell."""
    try:
        return structure(value, "")
    except RowError:
        return value


def plain_json(value: Any) -> Any:
    """A value with real numbers, for a chat template to print: 180 stays whole beside 20.5."""
    if isinstance(value, dict):
        refuse_repeated(value)
        return {as_text(key, "a key"): plain_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_json(item) for item in value]
    if isinstance(value, JsonNumber):
        if not math.isfinite(float(value)):
            raise RowError(f"the number {value:.20} is out of range")
        return int(value) if value.lstrip("-").isdigit() else float(value)
    return value if value is None or isinstance(value, int | float) else as_text(value, "a value")


def dump_json(value: Any, *, is_carried: bool = False) -> str:
    """JSON in which each number is spelt as it was read. What `is_carried` is never refused, nor loses a key."""
    dump: Callable[[Any], str] = carried_json if is_carried else dump_json
    if isinstance(value, JsonNumber):
        return str(value)
    if isinstance(value, dict):
        if not is_carried:
            refuse_repeated(value)
        pairs = value.pairs if isinstance(value, Repeated) else value.items()
        return "{" + ", ".join(f"{dump(str(key))}: {dump(item)}" for key, item in pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(dump, value)) + "]"
    if is_carried:
        return _encode(value if isinstance(value, str) or value is NAN else shown_json(value))
    if isinstance(value, bytes):  # refused wherever it is read, and never stored
        return '[{"type": "binary file"}]'
    if hasattr(value, "tolist"):  # NumPy's and torch's
        return dump(value.tolist())
    return _encode(value if value is None or isinstance(value, int | float) else as_text(value, "a value"))


carried_json = functools.partial(dump_json, is_carried=True)


def as_text(value: Any, what: str) -> str:
    if type(value) is str:
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise RowError(f"{what} holds half of a surrogate pair") from None
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str | int | float | decimal.Decimal | uuid.UUID):
        return str(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise RowError(f"{what} is {'a list' if isinstance(value, list) else f'of type {type(value).__name__}'}, not text")


def shown_json(value: Any) -> Any:
    """Any cell as a JSON value, to be passed on and not read. What JSON cannot hold becomes text, or null."""
    if isinstance(value, dict):
        return {shown_json(str(key)): shown_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [shown_json(item) for item in value]
    if value is None or isinstance(value, RowError) or (isinstance(value, float) and not math.isfinite(value)):
        return None
    try:
        return plain_json(value)
    except (RowError, ValueError):
        return str(value).encode(errors="backslashreplace").decode()
