"""The one place that starts outside programs.

Each runs in a process group of its own, which is killed when we are done with it, are cancelled, or die: a
watchdog holds a pipe from this process and kills the group when the pipe closes, as it does even on SIGKILL.
"""

import collections
import contextlib
import logging
import os
import shlex
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from pathlib import Path
from typing import Self

from tunelathe.errors import InputError, TunelatheError

logger = logging.getLogger(__name__)

_WATCHDOG = 'read _; kill -s KILL -- "-$0"'
_LINES_KEPT = 30
GRACE_SECONDS = 5.0
_LAUNCHER_VARIABLES = (
    *("MPI_", "OMPI_", "PMIX_", "PMI_", "SLURM_", "UCX_"),
    *("I_MPI_", "HYDRA_", "KMP_", "MPICH_", "MV2_", "CRAY_"),
)
# Open MPI's launcher sets some OMPI_MCA_ variables too, to tell a process which job it belongs to.
_LAUNCHER_MCA = ("OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_MCA_pmix", "OMPI_MCA_initial_wdir")
_DELIBERATE_VARIABLES = ("OMPI_MCA_", "OMPI_ALLOW_RUN_AS_ROOT", "PMIX_HOSTNAME")


class ProgramError(TunelatheError):
    """An outside program failed. The message has its command, its exit code and its last output."""


class Program:
    """A running program, stopped when the `with` block ends. Its output goes line by line to `on_line`."""

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        on_line: Callable[[str], None] = logger.debug,
        grace_seconds: float = GRACE_SECONDS,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.command = [str(part) for part in command]
        self._grace_seconds = grace_seconds
        self._stopping = threading.RLock()
        self._last_lines: collections.deque[str] = collections.deque(maxlen=_LINES_KEPT)
        on_line(f"$ {shlex.join(self.command)}")
        try:
            self._process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=env,
                cwd=cwd,
                text=True,
                errors="replace",
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(
                f"Cannot start {self.command[0]}: {error.strerror}. Check that it is installed."
            ) from error
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        # Without the caller's context, a line logged to Prefect would find no server and start one of its own.
        self._reader = threading.Thread(target=copy_context().run, args=(self._forward, on_line), daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def wait(self, timeout: float | None = None) -> None:
        """Return once the program has succeeded."""
        if not self._poll(lambda: not self.running, timeout):
            raise self.failure(f"did not finish within {timeout:g} s")
        if self._process.returncode:
            raise self.failure(f"failed with {self._ending()}")

    def wait_until(self, ready: Callable[[], bool], timeout: float) -> None:
        """Return once a server is `ready`, watching that it has not died meanwhile."""
        if not self._poll(lambda: not self.running or ready(), timeout):
            raise self.failure(f"was not ready within {timeout:g} s")
        if not self.running:
            raise self.failure(f"stopped with {self._ending()} before it was ready")

    def failure(self, what: str) -> ProgramError:
        """Stop the program, and describe what went wrong with it."""
        self.stop()
        output = "".join(f"\n  {line}" for line in self._last_lines) or " none"
        return ProgramError(f"`{shlex.join(self.command)}` {what}. Its last output:{output}")

    def stop(self) -> None:
        """Ask the whole group to end, then kill what is left of it."""
        with self._stopping:  # several requests may find at once that a server has died
            if self._watchdog.returncode is not None:
                return
            try:
                if self.running:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(self.pid, signal.SIGTERM)
                        os.killpg(self.pid, signal.SIGCONT)  # one that is suspended would never see it
                    self._poll(lambda: not self.running, self._grace_seconds)
            finally:
                self._watchdog.communicate(b"\n")
                self._process.wait()
                self._reader.join(timeout=2)

    def kill(self) -> None:
        """End the whole group at once, for a program that no longer responds."""
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def _ending(self) -> str:
        code = self._process.returncode
        if code >= 0:
            return f"exit code {code}"
        hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
        return f"exit code {code} ({signal.strsignal(-code)}{hint})"

    def _forward(self, on_line: Callable[[str], None]) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in output:
                if line := line.rstrip():
                    self._last_lines.append(line)
                    try:
                        on_line(line)
                    except Exception:  # the program would block on a pipe that nobody reads
                        logger.debug("A line of output was lost.", exc_info=True)

    @staticmethod
    def _poll(done: Callable[[], bool], timeout: float | None) -> bool:
        start = time.monotonic()
        while not done():
            if timeout is not None and time.monotonic() - start > timeout:
                return False
            time.sleep(0.05)
        return True


def run_program(
    command: Sequence[str | Path],
    *,
    timeout: float,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    on_line: Callable[[str], None] = logger.debug,
) -> None:
    with Program(command, env=env, cwd=cwd, on_line=on_line) as program:
        program.wait(timeout)


def output_of(command: Sequence[str | Path], *, timeout: float, env: Mapping[str, str] | None = None) -> list[str]:
    """The lines that a short program prints."""
    lines: list[str] = []
    run_program(command, timeout=timeout, env=env, on_line=lines.append)
    return lines[1:]  # the first is the command


def outside_mpi(environment: Mapping[str, str]) -> dict[str, str]:
    """An environment without MPI's variables, for a program that starts MPI and must not join our own job."""
    kept = {
        name: value
        for name, value in environment.items()
        if not name.startswith(_LAUNCHER_VARIABLES)
        or (name.startswith(_DELIBERATE_VARIABLES) and not name.startswith(_LAUNCHER_MCA))
    }
    return {"PMIX_HOSTNAME": "localhost"} | kept  # Open MPI 5 fails on a long host name, such as a pod's


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise InputError(f"Cannot listen on {host}, port {port}: {reason}. Choose another port or host.") from error


def check_port(host: str, port: int) -> None:
    listen(host, port).close()
