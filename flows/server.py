"""Starts a Prefect server on loopback. Prefect is not imported here, so the server can start while it loads.

Prefect would start its own temporary server, but that one writes to the terminal, hears Ctrl-C before the flow can
record it, and outlives a killed run.
"""

import os
import secrets
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import httpx

from tunelathe.environment import home, make_folder
from tunelathe.process import GRACE_SECONDS, Program, free_port
from tunelathe.store.scratch import scratch_folder

_START_SECONDS = 180


class Server(Program):
    def __init__(
        self, folder: Path, settings: Mapping[str, str], port: int | None = None, *, is_embedded: bool = False
    ) -> None:
        """`folder` holds its database."""
        self._is_embedded = is_embedded
        port = port or free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.api_url = f"{self.url}/api"
        make_folder(folder)
        # The user's own Prefect settings could point this server at another database.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        environment |= {
            "PREFECT_HOME": str(folder),
            "PREFECT_API_URL": self.api_url,
            "PREFECT_SERVER_ANALYTICS_ENABLED": os.environ.get("PREFECT_SERVER_ANALYTICS_ENABLED", "false"),
        }
        program = "tunelathe.flows.embedded" if is_embedded else "tunelathe.flows.lasting"
        command = [sys.executable, "-P", "-m", program, "--port", str(port)]
        super().__init__(command, env=environment | dict(settings), cwd=folder, grace_seconds=0)

    def wait_until_healthy(self) -> None:
        with httpx.Client(trust_env=False, timeout=5) as client:

            def healthy() -> bool:
                try:
                    return client.get(f"{self.api_url}/health").is_success
                except httpx.TransportError:
                    return False

            self.wait_until(healthy, _START_SECONDS)
        # Until now it heeded no signal. An embedded one has nothing to save.
        self._grace_seconds = 0 if self._is_embedded else GRACE_SECONDS


def lasting_server(port: int, password: str | None) -> Server:
    """A server with the UI, schedules and automations."""
    settings = {
        # Kept in memory, leases are lost in a restart, and Prefect then kills the healthy runs that held them.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        # Apprise's warnings name the host of a notifier that is down, and Prefect copies them into an event.
        "PREFECT_LOGGING_ROOT_LEVEL": "ERROR",
        "PREFECT_SERVER_UI_API_URL": "/api",  # the page's own origin, under whatever name or tunnel it was opened
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home() / "server" / "ui"),
    }
    return Server(
        home() / "server", settings | ({"PREFECT_SERVER_API_AUTH_STRING": password} if password else {}), port
    )


class EmbeddedServer(ExitStack):
    """A server for one run, started on demand. It has no UI and no schedules, and is closed to other users."""

    def __init__(self) -> None:
        super().__init__()
        self.password = f"tunelathe:{secrets.token_urlsafe()}"
        self._server: Server | None = None

    def start(self) -> Server:
        """Start it unless it has been, without waiting for it to come up."""
        if self._server is None:
            settings = {"PREFECT_SERVER_API_AUTH_STRING": self.password}
            folder = self.enter_context(scratch_folder())
            self._server = self.enter_context(Server(folder, settings, is_embedded=True))
        return self._server
