"""The short messages that say how a run ended, for a chat room or an e-mail. Whatever came from a user stays text."""

from dataclasses import dataclass

from tunelathe.escapes import visible
from tunelathe.pipeline.result import RunResult
from tunelathe.report.table import finding_mark, model_heading, percent, verdict
from tunelathe.site.model import Outcome

# Discord takes 2,000 characters in all. These leave about 300 for the link that follows the body.
LONGEST_BODY = 1500
_LONGEST_NAME = 170
_LONGEST_REPORT_LINE = 400
_ELLIPSIS = "..."
DISARMED = {
    "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
    ">": "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}",
    "](": "] (",
    **{f"@{group}": f"@\N{ZERO WIDTH SPACE}{group}" for group in ("channel", "here", "everyone", "all")},
}
"""What a chat service would take for a mention, a tag or a disguised link, and the look-alike that is sent instead."""


@dataclass(frozen=True)
class Message:
    outcome: Outcome
    subject: str
    body: str
    """Stands alone, since some webhooks show no subject."""


def subject_of(name: str, outcome: Outcome) -> str:
    return f"tunelathe: {name} {'failed' if outcome == 'failed' else f'was {outcome}'}"


def verdict_message(result: RunResult, report: str | None) -> Message | None:
    """The message about a run that the gate promoted or refused. Any other verdict is no news."""
    gate = result.gate
    if not gate or (gate.passed and not gate.promoted):
        return None
    outcome: Outcome = "promoted" if gate.promoted else "refused"
    scored = [model for model in result.models if model.score(gate.metric) is not None]
    scores = ", ".join(f"{model_heading(result, model)} {percent(model.score(gate.metric))}" for model in scored)
    lines = [f"{result.name}, run {result.run}", verdict(result) or "", f"{gate.metric}: {scores or 'no scores'}."]
    lines += [f"{finding_mark(rule)}: {rule.text}" for rule in gate.rules]
    ending = "\n" + _cut(_as_text(f"Report: {report}"), _LONGEST_REPORT_LINE) if report else ""
    return Message(outcome, subject_of(result.name, outcome), _fitted(lines, LONGEST_BODY - len(ending)) + ending)


def failure_message(name: str, run: str | None, error: str) -> Message:
    """The message about a run that failed. One whose recipe could not be read has no id, and a path for a name."""
    lines = [f"{name}, run {run}" if run else name, f"Failed: {error}"]
    return Message("failed", subject_of(_cut(_as_text(name), _LONGEST_NAME), "failed"), _fitted(lines, LONGEST_BODY))


def drift_message(version: str, max_error: float) -> Message:
    """The message about a version whose audit has shown that its error budget is broken."""
    text = (
        f"The audit shows that {version} answers more than its budget of {max_error * 100:g}% of the requests "
        "otherwise than the fallback does. So every request goes to the fallback until the next version is promoted."
    )
    return Message("drift", f"tunelathe: {_as_text(version)} has drifted", _as_text(text))


def _fitted(lines: list[str], room: int) -> str:
    """The lines as text of at most `room` characters. The longest are cut, so that none pushes another out."""
    shown = list(map(_as_text, lines))
    widths = range(room, len(_ELLIPSIS), -1)
    width = next((width for width in widths if sum(min(len(line), width) + 1 for line in shown) <= room), room)
    return _cut("\n".join(_cut(line, width) for line in shown), room)


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - len(_ELLIPSIS)] + _ELLIPSIS


def _as_text(text: str) -> str:
    shown = visible(text)
    for obeyed, harmless in DISARMED.items():
        shown = shown.replace(obeyed, harmless)
    return shown
