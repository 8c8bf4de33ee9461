"""The automations by which the server sends a site's messages about deployed runs.

The server sends them all, since a run whose worker is killed cannot. Workers therefore never hold an address.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any
from uuid import UUID

from prefect.blocks.notifications import SlackWebhook
from prefect.client.orchestration import SyncPrefectClient

from tunelathe.files import sha256
from tunelathe.flows.client import read_all, run_url
from tunelathe.flows.service.automations import apply_automation
from tunelathe.report.message import DISARMED, LONGEST_BODY, subject_of
from tunelathe.report.notify import line_break, notifier_url
from tunelathe.site.model import Outcome, Site
from tunelathe.tasks.names import FAILED_STATES, MODEL_EVENTS, RUN_LABEL

_EVENTS: dict[Outcome, list[str]] = {
    "promoted": [MODEL_EVENTS["promoted"]],
    "refused": [MODEL_EVENTS["refused"]],
    "failed": [f"prefect.flow-run.{name}" for name in (*FAILED_STATES, "Crashed", "TimedOut")],
}
_SAME_FAILURE_SECONDS = 600  # a run, its worker and the reaper may each report one crash


class Notifications:
    """Keeps an automation and a block for each notifier of each deployment. Making one checks the addresses."""

    def __init__(self, client: SyncPrefectClient, site: Site) -> None:
        self._client = client
        of_runs = {variable: [each for each in told if each in _EVENTS] for variable, told in site.notifiers.items()}
        self._notifiers = {variable: outcomes for variable, outcomes in of_runs.items() if outcomes}
        """`serve` tells of drift itself."""
        self._urls = {variable: notifier_url(variable) for variable in self._notifiers}
        self._existing = read_all(client.read_automations)

    def apply(self, name: str, recipe: str, deployments: Collection[UUID]) -> None:
        """Make the automations of the site's deployment `name` match the site. `recipe` is its recipe's name."""
        prefix = f"tunelathe: report {name} to "
        for variable, outcomes in self._notifiers.items():
            url = self._urls[variable]
            # Of Prefect's blocks, this one passes any address on to Apprise. Its custom webhook logs its URL.
            block = SlackWebhook(url=url).save(_block_name(name, variable), overwrite=True)
            action = {"type": "send-notification", "block_document_id": block} | _templates(name, recipe, url)
            settings = {"name": prefix + variable, "trigger": _trigger(outcomes, deployments), "actions": [action]}
            apply_automation(self._client, settings)
        for old in self._existing:
            if old.name.startswith(prefix) and (variable := old.name.removeprefix(prefix)) not in self._notifiers:
                self._client.delete_automation(old.id)
                with suppress(ValueError):  # someone has deleted it
                    SlackWebhook.delete(_block_name(name, variable))


def _block_name(name: str, variable: str) -> str:
    return f"tunelathe-{sha256(f'{name} {variable}'.encode())[:16]}"  # Prefect allows few characters


def _trigger(outcomes: Collection[Outcome], deployments: Collection[UUID]) -> dict[str, Any]:
    """Fires once for each try at a run of these deployments. Steps on pools are runs of other deployments."""
    return {
        "type": "event",
        "posture": "Reactive",
        "match": {"prefect.resource.id": ["prefect.flow-run.*", "tunelathe.model.*"]},
        "match_related": {"prefect.resource.id": [f"prefect.deployment.{each}" for each in deployments]},
        "expect": [event for outcome in outcomes for event in _EVENTS[outcome]],
        "for_each": ["prefect.resource.id", "prefect.run-count", RUN_LABEL],
        "within": _SAME_FAILURE_SECONDS,
    }


def _templates(name: str, recipe: str, url: str) -> dict[str, str]:
    """A verdict's event brings its message along. A failure's is made here, from the state that the run ended in."""
    whose = f"{{{{ '{recipe}' if flow_run.parameters.recipe == '{name}' else 'another recipe' }}}}"
    run, state, error = (
        _as_text(f"event.resource['prefect.{label}']") for label in ("resource.name", "state-name", "state-message")
    )
    failure = f"{whose}, run {run} of the deployment {name}\n{state}: {error}"
    failure = _filtered(failure, f"truncate({LONGEST_BODY}, true, leeway=0)")
    subject, body = (
        f"{{% if event.payload.{part} %}}{{{{ event.payload.{part} }}}}{{% else %}}{otherwise}{{% endif %}}"
        for part, otherwise in (("subject", subject_of(whose, "failed")), ("body", failure))
    )
    linked = f"{body}\n{run_url('{{ flow_run.id }}')}"
    return {"subject": subject, "body": _filtered(linked, _replacing("\n", line_break(url)))}


def _as_text(expression: str) -> str:
    """The Jinja that shows a value as `report.message` would."""
    filters = [_replacing(obeyed, harmless) for obeyed, harmless in DISARMED.items()]
    return "{{ " + " | ".join([expression, *filters]) + " }}"


def _replacing(old: str, new: str) -> str:
    return f"replace({json.dumps(old)}, {json.dumps(new)})"


def _filtered(template: str, jinja_filter: str) -> str:
    return f"{{% filter {jinja_filter} %}}{template}{{% endfilter %}}"
