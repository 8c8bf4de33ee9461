"""`tunelathe up` with a labelled pool and a webhook, and a browser that presses the buttons of its UI."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import yaml

from tests.support import needs, services
from tests.support.cluster import Api, alive, eventually
from tests.support.listeners import webhook
from tests.support.projects import Project, cli
from tunelathe.process import free_port

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class Service(Api):
    def __init__(self, process, project, url, hook, environment):
        self._process = process
        self._environment = environment
        self.project = project
        self.url = url
        self.hook = hook
        self.http = services.client(f"{url}/api")

    def document(self, *arguments):
        return json.loads(cli(*arguments, "--json", env=self._environment).stdout)

    def run_processes(self):
        """Those that the workers have started for runs."""
        programs = psutil.Process(self._process.pid).children()
        return alive([process for program in programs for process in program.children(recursive=True)])

    def until_idle(self):
        eventually(lambda: not self.run_processes(), 90)

    def until(self, flow_run, name):
        eventually(lambda: self.state(flow_run)["name"] == name, 120)

    def state_names(self, flow_run):
        return [state["name"] for state in self.get(f"/flow_run_states/?flow_run_id={flow_run}")]


@contextlib.contextmanager
def running_up(folder, model, **deployment):
    project = Project(folder / "project", model, gate={})
    site = {"pools": {"general": {}, "gpus": {"labels": ["gpu"]}}, "notify": {"url_env": "HOOK"}}
    site["deployments"] = {"kinds": {"recipe": "project/recipe.yaml"} | deployment}
    (folder / "site.yaml").write_text(yaml.safe_dump(site, sort_keys=False))
    port = free_port()
    command = [sys.executable, "-P", "-m", "tunelathe", "up", "--site", folder / "site.yaml", "--port", str(port)]
    with webhook() as hook:
        environment = os.environ | {"TUNELATHE_HOME": str(folder / "home"), "HOOK": hook.url}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as up:
            try:
                assert any("UI is at" in line for line in up.stdout)
                yield Service(up, project, f"http://127.0.0.1:{port}", hook, environment)
            finally:
                up.send_signal(signal.SIGINT)


@contextlib.contextmanager
def browser_page():
    """A page that can reach nothing but loopback."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=needs.program("chromium"), args=_FLAGS)
        page = browser.new_page(viewport={"width": 1300, "height": 1100})
        page.set_default_timeout(60_000)
        page.route("**/*", lambda route: route.continue_() if "//127.0.0.1" in route.request.url else route.abort())
        yield page


def press(page, url, flow_run, button):
    """Choose a button in a run's menu, and confirm it."""
    page.goto(f"{url}/v2/runs/flow-run/{flow_run}")
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name=button, exact=True).click()
    dialog = page.get_by_role("alertdialog").or_(page.get_by_role("dialog"))

    def is_the_order(response):
        request = response.request
        return flow_run in request.url and (request.method == "DELETE" or request.url.endswith(("set_state", "resume")))

    with page.expect_response(is_the_order) as answer:
        dialog.get_by_role("button", name=button).last.click()
    assert answer.value.ok, answer.value.text()
    page.goto("about:blank")  # or it would go on drawing the run's graph
