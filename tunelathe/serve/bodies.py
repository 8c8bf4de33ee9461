"""Reads the JSON body of a request, and writes the parts that every kind of reply shares."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.responses import Response

from tunelathe.data.call_syntax import refuse_constant
from tunelathe.data.values import TOO_DEEP, is_too_deep
from tunelathe.serve.errors import ApiError

Json = dict[str, Any]

M = TypeVar("M", bound=BaseModel)


def read_object(body: bytes) -> Json:
    """A body's JSON object, without the keys that are null."""
    try:
        values = json.loads(body, parse_constant=refuse_constant)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    except RecursionError:
        raise ApiError(400, f"The body is {TOO_DEEP}.") from None
    if not isinstance(values, dict) or is_too_deep(values):
        raise ApiError(400, f"The body is {TOO_DEEP}." if isinstance(values, dict) else "The body must be an object.")
    return {key: value for key, value in values.items() if value is not None}


def validated(kind: type[M], values: Json) -> M:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])[:80] if first["loc"] else None
        raise ApiError(400, f"{name or 'The body'}: {first['msg']}.", param=name) from None


def json_response(document: Json) -> Response:
    text = json.dumps(document, ensure_ascii=False)
    # A call's JSON may spell half of a surrogate pair.
    return Response(text.encode(errors="backslashreplace"), media_type="application/json")


def event_line(document: Json) -> bytes:
    return f"data: {json.dumps(document)}\n\n".encode()
