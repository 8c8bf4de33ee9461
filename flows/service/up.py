"""A Prefect server, a worker for each process pool, and the site's deployments, all on this machine."""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil

from tunelathe.environment import home
from tunelathe.errors import InputError
from tunelathe.flows.server import Server, lasting_server
from tunelathe.process import Program
from tunelathe.site.model import Site
from tunelathe.store.store import Store

_WORKER_SETTINGS = {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_WORKER_HEARTBEAT_SECONDS": "10"}
_WORKER_START_SECONDS = 180
_RUN_STOP_SECONDS = 15


@dataclass
class Service:
    server: Server
    workers: list[Program]
    deployed: dict[str, Any]

    def watch(self) -> None:
        """Wait until one of the programs dies, and raise its failure."""
        while all(program.running for program in (self.server, *self.workers)):
            time.sleep(0.5)
        raise next(program for program in (self.server, *self.workers) if not program.running).failure("stopped")


def start_worker(pool: str, environment: dict[str, str]) -> Program:
    prefect = [sys.executable, "-P", "-m", "prefect", "--no-prompt"]
    command = [*prefect, "worker", "start", "--type", "process", "--pool", pool]
    return Program(command, env=_WORKER_SETTINGS | environment)


@contextmanager
def up(site: Site, store: Store, port: int) -> Iterator[Service]:
    _check_port(port)
    password = os.environ.get("PREFECT_API_AUTH_STRING") or os.environ.get("PREFECT_SERVER_API_AUTH_STRING")
    with ExitStack() as stack:
        server = stack.enter_context(lasting_server(port, password))
        # Runs start in temporary folders, so every path that they inherit must be absolute.
        os.environ.update(PREFECT_API_URL=server.api_url, TUNELATHE_HOME=str(home()))
        os.environ.update({"PREFECT_API_AUTH_STRING": password} if password else {})
        os.environ.setdefault("PREFECT_HOME", str(home() / "prefect"))
        from prefect.client.schemas.objects import WorkerStatus

        from tunelathe.flows.client import connect
        from tunelathe.flows.service.deploy import deploy

        server.wait_until_healthy()
        pools = [name for name, pool in site.pools.items() if pool.type == "process"]
        # The server is this command's own, and so are the workers of those pools.
        deployed = deploy(site, store, take_over=True, reads_in_place=site.parent_pool in pools)
        with connect() as client:
            earlier = {worker.id for pool in pools for worker in client.read_workers_for_work_pool(pool)}

            def has_new_worker(pool: str) -> bool:
                workers = client.read_workers_for_work_pool(pool)
                return any(worker.status == WorkerStatus.ONLINE and worker.id not in earlier for worker in workers)

            workers = [stack.enter_context(start_worker(pool, dict(os.environ))) for pool in pools]
            stack.callback(_stop_runs, workers)
            for pool, worker in zip(pools, workers, strict=True):
                worker.wait_until(lambda: has_new_worker(pool), _WORKER_START_SECONDS)  # noqa: B023 - used at once
        yield Service(server, workers, deployed)


def _stop_runs(workers: list[Program]) -> None:
    """End the workers' flow runs.

    Prefect gives each run a process group of its own, which stopping its worker would not reach.
    """
    runs: list[psutil.Process] = []
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            runs += psutil.Process(worker.pid).children(recursive=True)
    try:
        for process in runs:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        psutil.wait_procs(runs, timeout=_RUN_STOP_SECONDS)
    finally:
        for process in runs:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _check_port(port: int) -> None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None
