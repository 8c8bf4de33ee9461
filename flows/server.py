"""Starts a Prefect server on loopback. Prefect is not imported here, so the server can start while it loads.

Prefect would start its own temporary server, but that one writes to the terminal, hears Ctrl-C before the flow can
record it, and outlives a killed run.
"""

import os
import secrets
import sys
from collections.abc import Mapping
from typing import Self

import httpx
from filelock import FileLock

from tunelathe.environment import home
from tunelathe.process import Program, free_port

_START_SECONDS = 180
_EMBEDDED = "prefect"


class Server(Program):
    def __init__(self, settings: Mapping[str, str], port: int | None = None, state: str = _EMBEDDED) -> None:
        port = port or free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.api_url = f"{self.url}/api"
        folder = home() / state
        folder.mkdir(parents=True, exist_ok=True)
        # The user's own Prefect settings could point this server at another database.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        environment |= {
            "PREFECT_HOME": str(folder),
            "PREFECT_API_URL": self.api_url,
            "PREFECT_SERVER_ANALYTICS_ENABLED": os.environ.get("PREFECT_SERVER_ANALYTICS_ENABLED", "false"),
        }
        command = [sys.executable, "-P", "-m", "uvicorn", "--factory", "prefect.server.api.server:create_app"]
        command += ["--host", "127.0.0.1", "--port", str(port), "--log-level", "error"]
        # Servers that start at once would all migrate the database, so each waits until the one before it is up.
        self._starting = FileLock(folder / "starting.lock", thread_local=False)
        self._starting.acquire()
        self._unfinished = folder / "unfinished"
        if state == _EMBEDDED:
            self._discard_unfinished()
            if not (folder / "prefect.db").exists():
                self._unfinished.touch()
        super().__init__(command, env=environment | dict(settings), cwd=folder)

    def stop(self) -> None:
        if is_starting := self._starting.is_locked:
            self._grace_seconds = 0  # it heeds no signal until it is up
        super().stop()
        if is_starting:
            self._discard_unfinished()
            self._starting.release()

    def _discard_unfinished(self) -> None:
        """Delete a database that no server has come up on. One that was killed while making it may have broken it."""
        if self._unfinished.exists():
            for path in (*self._unfinished.parent.glob("prefect.db*"), self._unfinished):
                path.unlink()

    def wait_until_healthy(self) -> None:
        with httpx.Client(trust_env=False, timeout=5) as client:

            def healthy() -> bool:
                try:
                    return client.get(f"{self.api_url}/health").is_success
                except httpx.TransportError:
                    return False

            self.wait_until(healthy, _START_SECONDS)
        self._unfinished.unlink(missing_ok=True)
        self._starting.release()


def lasting_server(port: int, password: str | None) -> Server:
    """A server with the UI, schedules and automations. Its database is its own, since embedded servers come and go."""
    settings = {
        # Kept in memory, leases are lost in a restart, and Prefect then kills the healthy runs that held them.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        # Apprise's warnings name the host of a notifier that is down, and Prefect copies them into an event.
        "PREFECT_LOGGING_ROOT_LEVEL": "ERROR",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home() / "server" / "ui"),
    }
    return Server(settings | ({"PREFECT_SERVER_API_AUTH_STRING": password} if password else {}), port, "server")


class EmbeddedServer:
    """A server for one run, started on demand. It has no UI and no schedules, and is closed to other users."""

    def __init__(self) -> None:
        self.password = f"tunelathe:{secrets.token_urlsafe()}"
        self._server: Server | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._server:
            self._server.stop()

    def start(self) -> Server:
        """Start it unless it has been, without waiting for it to come up."""
        self._server = self._server or Server(
            {"PREFECT__SERVER_EPHEMERAL": "1", "PREFECT__SERVER_FINAL": "1"}
            | {"PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false", "PREFECT_SERVER_API_AUTH_STRING": self.password}
        )
        return self._server
