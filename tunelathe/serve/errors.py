"""Failures as OpenAI's clients expect them."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from tunelathe.data.example import RowError
from tunelathe.errors import InputError, TransientError, TunelatheError, describe
from tunelathe.inference.prompts import PromptTooLongError
from tunelathe.process import ProgramError

logger = logging.getLogger(__name__)

ENGINE_STOPPED = "The engine has stopped, and is being started again."

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """A refusal with its status. `details` are further keys of the reply's `error`."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        details: dict[str, Any] | None = None,
        retry_after: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self._param = param
        self._code = code
        self._details = details or {}
        self._retry_after = retry_after or ("1" if status in (429, 503) else None)

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """What a client is told of any exception. Details of the server's own faults go to the operator alone."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, f"{error.detail}.")
        if isinstance(error, RowError):
            return cls(400, f"The request cannot be read: {error}.")
        if isinstance(error, PromptTooLongError):
            return cls(400, str(error), code="context_length_exceeded")
        if isinstance(error, InputError) and not isinstance(error, TransientError):
            return cls(400, str(error))
        logger.error("A request failed: %s", describe(error), exc_info=not isinstance(error, TunelatheError))
        if isinstance(error, ProgramError):
            return cls(503, ENGINE_STOPPED)
        return cls(500, "The engine failed on this request. The server's output says why.")

    def document(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        message = str(self).encode(errors="backslashreplace").decode()  # it may quote half of a surrogate pair
        param = self._param and self._param.encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": kind, "param": param, "code": self._code} | self._details}

    def response(self) -> JSONResponse:
        headers = {"www-authenticate": "Bearer"} if self.status == 401 else {}
        headers |= {"retry-after": self._retry_after} if self._retry_after else {}
        return JSONResponse(self.document(), self.status, headers)
