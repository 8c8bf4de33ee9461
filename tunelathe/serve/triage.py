"""Reads a chat request where there is a fallback: what each of the two models would be asked."""

from dataclasses import dataclass

from tunelathe.data.example import RowError
from tunelathe.errors import TunelatheError
from tunelathe.serve.bodies import Json
from tunelathe.serve.briefing import FREE_TEXT, Asked, Briefing
from tunelathe.serve.errors import ApiError
from tunelathe.serve.guard import MOST_BODY_BYTES, RESPONSES, Exchange
from tunelathe.serve.jobs import Job, chat_job
from tunelathe.serve.options import what_is_asked
from tunelathe.serve.response_events import ResponseSpelling
from tunelathe.serve.response_requests import as_chat

_SAMPLING = ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
"""The threshold was certified on the likeliest reply, which is one that sampling could have given."""
_FILLED_IN = ("messages", "tools", "chat_template_kwargs", "default_system")


@dataclass(frozen=True)
class Triaged:
    body: Json
    """As the fallback gets it."""
    logged: Json
    is_chat: bool = True
    """False for a request for /v1/responses that cannot be respelt."""
    is_own: bool = False
    """Whether it is of the version's task."""
    job: Job | None = None
    """None if the small model cannot answer it."""


def triage(body: Json, path: str, exchange: Exchange, briefing: Briefing | None) -> Triaged:
    """`briefing` is that of the exchange's version, if it has one."""
    try:
        body = as_chat(body) if path == RESPONSES else body
    except ApiError as error:
        if str(body.get("previous_response_id")).startswith(f"{ResponseSpelling.id_prefix}-"):  # the id is ours
            raise
        return Triaged(body, {"unread": str(error)}, is_chat=False)
    try:
        asked = Asked.of(body)
    except RowError as error:
        return Triaged(body, {"unread": str(error)})
    logged: Json = {"chat_template_kwargs": {}} | what_is_asked(body)
    logged |= {"messages": asked.messages, "tools": asked.tools, "task": asked.task}
    if briefing is None or not briefing.is_own(asked):
        return Triaged(body, logged)
    job = _job_of(body, asked, exchange, briefing)
    if briefing.teachers_system and not asked.systems:
        body = body | {"messages": [{"role": "system", "content": briefing.teachers_system}, *body["messages"]]}
    if job:
        logged |= {key: job.logged[key] for key in _FILLED_IN}
        told = sum(map(len, asked.systems or [briefing.teachers_system or ""]))
        kept = sum(len(turn["content"]) for turn in job.logged["messages"] if turn["role"] == "system")
        logged |= {"dropped_characters": told - kept} if told != kept else {}
    return Triaged(body, logged, is_own=True, job=job)


def _job_of(body: Json, asked: Asked, exchange: Exchange, briefing: Briefing) -> Job | None:
    """What the small model is asked, unless the request wants what it cannot give, or was not certified for."""
    if len(exchange.body) > MOST_BODY_BYTES:
        return None
    plain = {key: value for key, value in body.items() if key not in _SAMPLING}
    if body.get("response_format") == FREE_TEXT:  # a client's way to say nothing, which must not lift the constraint
        del plain["response_format"]
    if briefing.has_teachers_system(asked):
        plain["messages"] = [turn for turn in asked.messages if turn["role"] != "system"]
    try:
        job = chat_job(plain, exchange.version.chat)
    except (ApiError, RowError, TunelatheError):
        return None
    return None if job.options.n > 1 or job.begun else job
