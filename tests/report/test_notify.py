"""The requests that chat services would get, from a run here and from the Prefect server. None is sent."""

import json
from types import SimpleNamespace

import pytest
import requests
from prefect.blocks.notifications import SlackWebhook
from prefect.server.utilities.user_templates import render_user_template_sync, validate_user_template

from tunelathe.flows.service import notifications
from tunelathe.pipeline.records import RunRecord
from tunelathe.pipeline.result import RunResult
from tunelathe.pipeline.verdict import Finding, Verdict
from tunelathe.report.message import failure_message, verdict_message
from tunelathe.report.notify import notifier_url, send
from tunelathe.site.model import Site

GOV_SLACK = "https://hooks.slack-gov.com/services/T1/B2/c3"
TEAMS = "https://prod-1.westus.logic.azure.com:443/workflows/w/triggers/manual/paths/invoke?api-version=1&sig=s"
DISCORD = f"https://discord.com/api/webhooks/{'1' * 18}/{'t' * 64}"
LINK = f"https://prefect.example/account/{'a' * 36}/workspace/{'w' * 36}/runs/flow-run/{'r' * 36}"


@pytest.fixture
def sent(monkeypatch):
    def answer(_session, request, **_):
        requested.append(request)
        response = requests.Response()
        response.status_code, response._content = 200, b"ok"
        return response

    requested = []
    monkeypatch.setattr(requests.Session, "send", answer)
    monkeypatch.setattr(notifications, "run_url", lambda flow_run: LINK)
    return requested


def from_here(message=None, error=""):
    assert send(Site(notify={"url_env": "HOOK"}), message or failure_message("kinds", "1", error), LINK) == []


def from_the_server(message=None, error=""):
    """As an automation does it: with the block, and the templates filled from the event."""
    url = notifier_url("HOOK")
    labels = {"prefect.resource.name": "1", "prefect.state-name": "Failed", "prefect.state-message": error}
    event = SimpleNamespace(resource=labels, payload=vars(message) if message else {})
    context = {"event": event, "flow_run": SimpleNamespace(parameters={"recipe": "kinds"})}
    parts = {}
    for part, template in notifications._templates("kinds", "kinds", url).items():
        validate_user_template(template)
        parts[part] = render_user_template_sync(template, context)
    SlackWebhook(url=url).notify(**parts)


def refusal(*texts):
    facts = {"promoted": False, "engine": "model", "metric": "exact_match", "alias": "production", "version": None}
    rules = [Finding(rule="min_score", passed=False, text=text) for text in texts]
    gate = Verdict(passed=False, reasons=list(texts), rules=rules, **facts)
    return verdict_message(RunResult.of(RunRecord(run="1", name="kinds", gate=gate)), "s3://store/reports/1.html")


senders = pytest.mark.parametrize("sender", [from_here, from_the_server])


@senders
@pytest.mark.parametrize("query", ["", "?footer=no"])
def test_slack_for_governments_gets_the_message(sent, monkeypatch, sender, query):
    monkeypatch.setenv("HOOK", GOV_SLACK + query)

    sender(error="It broke.")

    assert [request.url for request in sent] == [GOV_SLACK]
    assert "It broke." in sent[0].body


@senders
@pytest.mark.parametrize("message", [None, refusal("Too low.")], ids=["failure", "verdict"])
def test_teams_gets_each_line_as_a_paragraph(sent, monkeypatch, sender, message):
    monkeypatch.setenv("HOOK", TEAMS)

    sender(message, "It broke.")

    text = json.loads(sent[0].body)["attachments"][0]["content"]["body"][-1]["text"]
    assert text.endswith(f"\n\n{LINK}")
    assert text.split("\n\n") == [line for line in text.splitlines() if line]


@senders
@pytest.mark.parametrize("error", ["x" * 10**4, "@all](" * 10**3], ids=["plain", "longer once disarmed"])
def test_a_long_error_fits_discord_with_its_link(sent, monkeypatch, sender, error):
    monkeypatch.setenv("HOOK", DISCORD)

    sender(error=error)

    (content,) = [json.loads(request.body)["content"] for request in sent]
    assert 1500 < len(content) <= 2000
    assert content.endswith(f"...\n{LINK}")


@senders
def test_a_long_verdict_fits_discord_with_each_of_its_rules(sent, monkeypatch, sender):
    monkeypatch.setenv("HOOK", DISCORD)

    sender(refusal("a" * 1900, "b" * 1900, "Too low."))

    (content,) = [json.loads(request.body)["content"] for request in sent]
    assert len(content) <= 2000
    assert content.endswith(f"b...\nFailed: Too low.\nReport: s3://store/reports/1.html\n{LINK}")


def test_a_long_path_for_a_name_fits_discord(sent, monkeypatch):
    monkeypatch.setenv("HOOK", DISCORD)
    from_here(failure_message("folder/" * 500, None, "x" * 10**4))
    assert len(json.loads(sent[0].body)["content"]) <= 2000
