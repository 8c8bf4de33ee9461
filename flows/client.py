"""Connects to the Prefect server in PREFECT_API_URL, or says in one message why that cannot be done."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import PrefectHTTPStatusError
from prefect.settings import get_current_settings, temporary_settings

from tunelathe.errors import InputError, UnreachableError
from tunelathe.tasks.cloud import is_cloud

T = TypeVar("T")


@contextmanager
def connect() -> Iterator[SyncPrefectClient]:
    with _given_server() as url:
        _check(url)
        with get_client(sync_client=True) as client:
            yield client


@contextmanager
def _given_server() -> Iterator[str]:
    # The variable may have been set since Prefect was imported.
    url = os.environ.get("PREFECT_API_URL") or get_current_settings().api.url
    if not url:
        raise InputError("No Prefect server is set. Set PREFECT_API_URL to its address, which ends in /api.")
    with temporary_settings({"api.url": url}):
        yield url


def read_all(read: Callable[..., list[T]], **query: Any) -> list[T]:
    """Every result of one of the client's queries, which the server answers a page at a time."""
    found: list[T] = []
    while page := read(offset=len(found), sort="CREATED_DESC", **query):
        found += page
    return found


def run_url(flow_run: UUID | str) -> str:
    """The address of a flow run's page in the UI."""
    with _given_server() as url:
        if is_cloud():
            return f"{get_current_settings().ui_url}/runs/flow-run/{flow_run}"
    base = os.environ.get("PREFECT_UI_URL") or url.rstrip("/").removesuffix("/api")
    return f"{httpx.URL(base).copy_with(userinfo=b'')}/v2/runs/flow-run/{flow_run}"


def _check(url: str) -> None:
    shown = httpx.URL(url).copy_with(userinfo=b"")
    try:
        with temporary_settings({"client.max_retries": 0}), get_client({"timeout": 10}, True) as client:
            client.read_flows(limit=1)
    except PrefectHTTPStatusError as error:
        status = error.response.status_code
        if status in (401, 403):
            login = "PREFECT_API_KEY to an API key" if is_cloud() else "PREFECT_API_AUTH_STRING to USER:PASSWORD"
            raise InputError(f"Prefect at {shown} refused the login. Set {login}.") from None
        ending = "/accounts/ID/workspaces/ID" if is_cloud() else "/api"
        raise UnreachableError(
            f"{shown} answered HTTP {status}. Check that PREFECT_API_URL ends in {ending}."
        ) from None
    except (httpx.HTTPError, RuntimeError, ValueError):
        raise UnreachableError(f"Cannot reach Prefect at {shown}. Start it, or correct PREFECT_API_URL.") from None
