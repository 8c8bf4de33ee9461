import json
import os
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.support.cluster import alive, eventually
from tests.support.projects import cli
from tunelathe.process import free_port


@pytest.mark.slow
def test_up_serves_the_recipe_in_this_folder_and_ctrl_c_stops_everything(project):
    port = free_port()
    command = [sys.executable, "-P", "-m", "tunelathe", "up", "--port", str(port)]
    with subprocess.Popen(
        command, cwd=project.folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as up:
        try:
            assert any(f"UI is at http://127.0.0.1:{port}" in line for line in up.stdout)
            assert "<html" in httpx.get(f"http://127.0.0.1:{port}", follow_redirects=True).text
            assert "Choose another with --port" in cli("up", project.recipe, "--port", port).stderr
            environment = os.environ | {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
            assert cli("trigger", "kinds", "--set", "train.epochs=99999", env=environment).returncode == 0
            eventually(
                lambda: [run for run in json.loads(cli("runs", "--json").stdout)["runs"] if len(run["steps"]) == 4]
            )
            processes = psutil.Process(up.pid).children(recursive=True)
            pids = {process.pid for process in processes}  # asking each in turn would fail on one that has just ended
            listening = {c.laddr.ip for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"}
            assert listening == {"127.0.0.1"}
        finally:
            up.send_signal(signal.SIGINT)
        assert (up.wait(120), up.stdout.read()) == (0, "")
    assert not alive(processes)
