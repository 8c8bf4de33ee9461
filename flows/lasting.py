"""The program of the Prefect server that `up` starts.

Its API can set a job's command. So without a password it answers only its own user, and no other server's web page.
"""

import asyncio
import os
import sys
from pathlib import Path

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose
from uvicorn.protocols.http.h11_impl import H11Protocol

from tunelathe.flows.patience import patient
from tunelathe.web_pages import is_from_foreign_page

_REFUSAL = (
    "This server has no password, so it answers only its own user's programs and its own pages, at 127.0.0.1 or "
    "localhost. To let others in, set PREFECT_API_AUTH_STRING=user:password for `tunelathe up`."
)
_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_ESTABLISHED = "01"


class _Protocol(H11Protocol):
    """Notes, once for each connection, whether another user of this machine made it."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        is_other_user = not (self.client and self.server) or _is_other_user(self.client[1], self.server[1])
        self.app_state = self.app_state | {"is_other_user": is_other_user}


def _is_other_user(client_port: int, server_port: int | None) -> bool:
    """Whether the kernel lists a connection's other end under another user than ours or root."""
    for table in filter(Path.exists, _SOCKET_TABLES):
        for line in table.read_text().splitlines():
            _, local, remote, state, _, _, _, user, *_ = line.split()
            if local.endswith(f":{client_port:04X}") and remote.endswith(f":{server_port:04X}"):
                return state != _ESTABLISHED or int(user) not in (0, os.geteuid())  # a closed one is listed as root's
    return False


def _guarded(app: ASGIApp) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not _is_refused(scope):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose(1008)(scope, receive, send)
        else:
            await PlainTextResponse(_REFUSAL, 403)(scope, receive, send)

    return guard


def _is_refused(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    return bool(scope["state"]["is_other_user"]) or is_from_foreign_page(headers.get("host"), headers.get("origin"))


if __name__ == "__main__":
    from prefect.server.api.server import create_app

    port = int(sys.argv[-1])
    app = patient(create_app())
    if os.environ.get("PREFECT_SERVER_API_AUTH_STRING"):
        uvicorn.run(app, host="127.0.0.1", port=port, log_level="error")
    else:
        uvicorn.run(_guarded(app), host="127.0.0.1", port=port, log_level="error", http=_Protocol)
