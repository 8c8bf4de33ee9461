"""Those who are told about runs, on loopback: a webhook, and a real MLflow server."""

import contextlib
import json
import os
import sys

import httpx

from tests.support.services import answers
from tests.support.web import web_server
from tunelathe.process import Program, free_port

TOKEN = "not-for-logs-either"


class Webhook:
    """Keeps what is posted to `url`. `broken` answers 500 and repeats its path, and nothing listens at `down`."""

    def __init__(self, web):
        self.url, self.broken = f"{web.url}/hook/{TOKEN}?key=a%2Bb", f"{web.url}/broken/{TOKEN}"
        self.down = f"http://localhost:{free_port()}/{TOKEN}"
        self.posts = []
        web.route = self._receive

    def _receive(self, request):
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        if not self.url.endswith(request.path):
            return 500, {}, f"Cannot POST {request.path}".encode()
        self.posts.append(body)
        return 200, {}, b"ok"

    def about(self, text):
        return [post for post in self.posts if text in post["text"]]


@contextlib.contextmanager
def webhook():
    with web_server() as web:
        yield Webhook(web)


class Tracking:
    def __init__(self, url):
        self.url = url

    def get(self, path, **query):
        return httpx.get(f"{self.url}/api/2.0/mlflow/{path}", params=query).raise_for_status().json()

    def runs(self, experiment):
        """The experiment's runs by name, each with its `params`, `metrics` and `tags` as mappings."""
        found = self.get("experiments/get-by-name", experiment_name=experiment)["experiment"]["experiment_id"]
        runs = httpx.post(f"{self.url}/api/2.0/mlflow/runs/search", json={"experiment_ids": [found]}).json()["runs"]
        assert len({run["info"]["run_name"] for run in runs}) == len(runs)
        return {
            run["info"]["run_name"]: run["info"]
            | {kind: {each["key"]: each["value"] for each in values} for kind, values in run["data"].items()}
            for run in runs
        }

    def artifact(self, run, name):
        return httpx.get(f"{self.url}/get-artifact", params={"run_id": run["run_id"], "path": name}).text


@contextlib.contextmanager
def mlflow_server(folder):
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", "sqlite:///mlflow.db"]
    with Program(command, env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}, cwd=folder) as server:
        server.wait_until(lambda: answers(f"http://127.0.0.1:{port}/health"), 180)
        yield Tracking(f"http://127.0.0.1:{port}")
