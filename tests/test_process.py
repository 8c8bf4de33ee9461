import contextvars
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from tunelathe.errors import InputError
from tunelathe.process import Program, ProgramError, check_port, output_of, outside_mpi, run_program

STUBBORN_FAMILY = ["sh", "-c", "trap '' TERM; sleep 600 & echo $!; wait"]


def is_gone(pid):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


def test_arguments_are_never_read_by_a_shell():
    assert output_of(["printf", r"%s\n", "$(echo a); b", "*"], timeout=20) == ["$(echo a); b", "*"]


def test_the_command_is_logged_and_output_arrives_while_it_runs():
    lines = []
    with Program(["sh", "-c", r"printf 'caf\351\n' >&2; sleep 600"], on_line=lines.append) as program:
        program.wait_until(lambda: len(lines) == 2, 20)
    assert lines[0].startswith("$ sh -c ")
    assert lines[1] == "caf\ufffd"


def test_a_failure_gives_command_code_and_last_lines():
    with pytest.raises(ProgramError, match=r"(?s)`sh -c .*` failed with exit code 3.*\n  71\n.*\n  100$") as caught:
        run_program(["sh", "-c", "seq 100; exit 3"], timeout=20)
    assert "\n  70\n" not in str(caught.value)


def test_a_killed_program_is_said_to_be_so():
    with pytest.raises(ProgramError, match="memory runs out"):
        run_program(["sh", "-c", "kill -9 $$"], timeout=20)


def test_a_missing_program_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="Cannot start"):
        run_program([tmp_path / "absent"], timeout=20)


def test_a_log_that_fails_does_not_block_the_program(tmp_path):
    def log(line):
        if line == "1":
            raise OSError("the log is full")

    run_program(["sh", "-c", "seq 50000 && touch done"], timeout=20, cwd=tmp_path, on_line=log)
    assert (tmp_path / "done").exists()


@pytest.mark.parametrize("ending", [ProgramError, KeyboardInterrupt])
def test_the_whole_group_ends_at_the_time_limit_and_on_cancellation(ending):
    lines = []
    with pytest.raises(ending), Program(STUBBORN_FAMILY, on_line=lines.append, grace_seconds=0.1) as program:
        program.wait_until(lambda: len(lines) == 2, 20)
        if ending is KeyboardInterrupt:
            raise KeyboardInterrupt
        program.wait(0.1)
    assert is_gone(program.pid)
    assert is_gone(int(lines[1]))


def test_the_whole_group_ends_when_the_parent_is_killed():
    script = f"from tunelathe.process import run_program; run_program({STUBBORN_FAMILY}, timeout=600, on_line=print)"
    with subprocess.Popen([sys.executable, "-u", "-c", script], stdout=subprocess.PIPE, text=True) as parent:
        parent.stdout.readline()
        grandchild = int(parent.stdout.readline())
        os.kill(parent.pid, signal.SIGKILL)
    assert is_gone(grandchild)


def test_a_launchers_variables_are_dropped_and_deliberate_ones_kept():
    kept = {"PATH": "/bin", "OMPI_MCA_btl": "^openib", "OMPI_ALLOW_RUN_AS_ROOT": "1", "PMIX_HOSTNAME": "short"}
    launcher = {"OMPI_COMM_WORLD_RANK": "1", "PMIX_RANK": "1", "SLURM_PROCID": "1", "OMPI_MCA_ess_base_jobid": "7"}
    assert outside_mpi(kept | launcher) == kept


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="Choose another port"):
        check_port(*taken.getsockname())


def test_output_is_handed_on_in_the_callers_context():
    server, seen = contextvars.ContextVar("server", default=None), []
    server.set("ours")
    with Program(["echo", "hello"], on_line=lambda line: seen.append((line, server.get()))) as program:
        program.wait()
    assert ("hello", "ours") in seen
