"""A real Prefect server with basic auth, an S3 server, and process workers that share no folder."""

import contextlib
import json
import os
import shutil
import time

import psutil
import pytest
import yaml

from tests.support import services
from tests.support.listeners import webhook
from tests.support.projects import Project, cli
from tunelathe.flows.server import lasting_server
from tunelathe.flows.service.up import start_worker
from tunelathe.process import free_port

PASSWORD = "operator:not-for-logs"
UNSCORED = {"data": {"train": "train.jsonl", "holdout": 0}}


def eventually(look, seconds=240, pause=0.5):
    """The first true value that `look` gives."""
    deadline = time.monotonic() + seconds
    while not (value := look()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
    return value


def alive(processes):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if running(process)]


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class Api:
    """Asks a Prefect server at `url` through `http`. Its messages go to `hook`."""

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def post(self, path, body=None):
        response = self.http.post(path, json=body or {})
        return response.raise_for_status().json() if response.content else None

    def deployment(self, name="kinds"):
        return self.get(f"/deployments/name/tunelathe-retrain/{name}")["id"]

    def start(self, overrides=None, key=None, **parameters):
        body = {"parameters": parameters | {"overrides": overrides or {}}, "idempotency_key": key}
        return self.post(f"/deployments/{self.deployment()}/create_flow_run", body)["id"]

    def state(self, flow_run):
        return self.get(f"/flow_runs/{flow_run}")["state"]

    def set_state(self, flow_run, kind):
        self.post(f"/flow_runs/{flow_run}/set_state", {"state": {"type": kind}})

    def ended(self, flow_run):
        final = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
        return eventually(lambda: (state := self.state(flow_run))["type"] in final and state, 400)

    def children(self, flow_run):
        query = {"flow_runs": {"parent_flow_run_id": {"any_": [flow_run]}}, "sort": "EXPECTED_START_TIME_ASC"}
        return self.post("/flow_runs/filter", query)

    def artifacts(self, flow_run):
        found = self.post("/artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [flow_run]}}})
        return {artifact["key"]: artifact["data"] for artifact in found}

    def message(self, flow_run):
        """The one message that the webhook gets about a run."""
        (post,) = eventually(lambda: self.hook.about(flow_run))
        assert post["text"].endswith(f"\n{self.url}/v2/runs/flow-run/{flow_run}")
        return post

    def events(self, *names):
        return self.post("/events/filter", {"filter": {"event": {"name": names}}})["events"]

    def training(self, flow_run):
        """Returns once the parent's page shows training under way."""
        assert eventually(lambda: self.artifacts(flow_run).get("training")) < 100

    def logs(self, flow_run):
        return self.post("/logs/filter", {"logs": {"flow_run_id": {"any_": [flow_run]}}, "sort": "TIMESTAMP_ASC"})


class Cluster(Api):
    def __init__(self, folder, s3_server, model):
        self.folder, self.s3, self._model = folder, s3_server, model
        self.bucket = s3_server.new_bucket()
        self.store = f"{self.bucket}/store"
        self._port = free_port()
        self.workers = {}
        self._stack = contextlib.ExitStack()
        self.hook = self._stack.enter_context(webhook())
        self.start_server()
        self.environment = os.environ | s3_server.environment
        self.environment |= {"PREFECT_API_URL": self.server.api_url, "PREFECT_API_AUTH_STRING": PASSWORD}
        self.http = services.client(self.server.api_url, auth=tuple(PASSWORD.split(":")))
        self.site = {
            "store": self.store,
            "pools": {
                "general": {},
                "gpus": {"labels": ["gpu"], "concurrency": 2},
                "idle": {"labels": ["gpu", "h100"]},
            },
            "deployments": {"kinds": "project/recipe.yaml"},
            "allow": {"sources": [f"{self.bucket}/incoming/"]},
            "dispatch": {"worker_wait_seconds": 45},
            "notify": [{"url_env": "HOOK"}, *({"url_env": name, "when": "promoted"} for name in ("BROKEN", "DOWN"))],
        }

    def start_server(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TUNELATHE_HOME", str(self.folder / "server"))
            self.server = lasting_server(self._port, PASSWORD)
        self.server.wait_until_healthy()
        self.url = self.server.url

    def start_worker(self, pool):
        own = self.folder / f"worker-{pool}-{time.monotonic_ns()}"
        own.mkdir()
        folders = {name: str(own) for name in ("TUNELATHE_HOME", "PREFECT_HOME", "HF_HOME", "TMPDIR")}
        self.workers[pool] = start_worker(pool, self.environment | folders)

    def runs_of(self, pool):
        """The processes that the pool's worker has started."""
        return alive(psutil.Process(self.workers[pool].pid).children(recursive=True))

    def close(self):
        for pool, worker in self.workers.items():
            kill(self.runs_of(pool) if worker.running else [])
            worker.stop()
        self.server.stop()
        self._stack.close()

    def cli(self, *arguments):
        """As the operator, who alone has the notifiers' addresses."""
        addresses = {"HOOK": self.hook.url, "BROKEN": self.hook.broken, "DOWN": self.hook.down}
        return cli(*arguments, env=self.environment | addresses | {"TUNELATHE_HOME": str(self.folder / "operator")})

    def deploy(self, **deployments):
        """The recipe's files are gone afterwards, so workers can have them only from the bucket."""
        project = self.folder / "project"
        Project(project, shutil.copytree(self._model, project / "base"), **UNSCORED)
        site = self.site | {"deployments": self.site["deployments"] | deployments}
        (self.folder / "site.yaml").write_text(yaml.safe_dump(site, sort_keys=False))
        done = self.cli("deploy", "--site", self.folder / "site.yaml", "--json")
        shutil.rmtree(project)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def result(self, flow_run):
        """The run as the store has it, once it has completed."""
        state = self.ended(flow_run)
        assert state["type"] == "COMPLETED", state["message"]
        return json.loads(self.cli("show", flow_run[-8:], "--store", self.store, "--json").stdout)
