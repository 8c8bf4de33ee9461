"""Connects to the Prefect server in PREFECT_API_URL, or says in one message why that cannot be done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import PrefectHTTPStatusError
from prefect.settings import get_current_settings, temporary_settings

from tunelathe.errors import InputError, UnreachableError


@contextmanager
def connect() -> Iterator[SyncPrefectClient]:
    # The variable may have been set since Prefect was imported.
    url = os.environ.get("PREFECT_API_URL") or get_current_settings().api.url
    if not url:
        raise InputError("No Prefect server is set. Set PREFECT_API_URL to its address, which ends in /api.")
    with temporary_settings({"api.url": url}):
        _check(url)
        with get_client(sync_client=True) as client:
            yield client


def run_url(flow_run: UUID) -> str:
    """The address of a flow run's page in the UI. Call while connected."""
    base = os.environ.get("PREFECT_UI_URL") or (get_current_settings().api.url or "").rstrip("/").removesuffix("/api")
    return f"{httpx.URL(base).copy_with(userinfo=b'')}/v2/runs/flow-run/{flow_run}"


def _check(url: str) -> None:
    shown = httpx.URL(url).copy_with(userinfo=b"")
    try:
        with temporary_settings({"client.max_retries": 0}), get_client({"timeout": 10}, True) as client:
            client.read_flows(limit=1)
    except PrefectHTTPStatusError as error:
        status = error.response.status_code
        if status in (401, 403):
            raise InputError(
                f"Prefect at {shown} refused the login. Set PREFECT_API_AUTH_STRING to USER:PASSWORD."
            ) from None
        raise UnreachableError(f"{shown} answered HTTP {status}. Check that PREFECT_API_URL ends in /api.") from None
    except (httpx.HTTPError, RuntimeError, ValueError):
        raise UnreachableError(f"Cannot reach Prefect at {shown}. Start it, or correct PREFECT_API_URL.") from None
