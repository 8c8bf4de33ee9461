"""Gets one request's whole answer: from the store, or else from the endpoint, with as much room as it needs."""

from typing import Any

from tunelathe.errors import InputError
from tunelathe.files import canonical_json, sha256
from tunelathe.inference.endpoint.connection import Connection
from tunelathe.inference.endpoint.message import Completion
from tunelathe.inference.endpoint.outcome import EndOfRun, Rejected, RowFault, Settled, of_choice, of_control
from tunelathe.site.endpoint import Endpoint
from tunelathe.work.base import Answers

_LIMIT, _NEWER_LIMIT = "max_tokens", "max_completion_tokens"
_MORE_ROOM = (2048, 8192, 32768)
_REPEATED_CHARACTERS = 200
# Some servers take a `response_format` only with a prompt that names JSON.
_CONTROL = {"messages": [{"role": "user", "content": "Reply with an empty JSON object."}]}
_SHOWN_CHARACTERS = 80

Request = dict[str, Any]


class Requester:
    """Without `may_grow`, the limit on a reply's length is the user's own, and is kept."""

    def __init__(self, endpoint: Endpoint, connection: Connection, answers: Answers, *, may_grow: bool) -> None:
        self._endpoint = endpoint
        self._connection = connection
        self._answers = answers
        self._may_grow = may_grow and not endpoint.options.keys() & {_LIMIT, _NEWER_LIMIT}
        self._refused: set[str] = set()
        """The parameters of ours that the server has said it does not take."""

    def key(self, request: Request, *marks: str) -> str:
        return sha256(canonical_json([self._endpoint.identity(), request, *marks]))

    def stored(self, request: Request) -> Completion | None:
        first = self._stored(self.key(request))
        if self._may_grow and (first is None or first.is_cut):
            return self._stored(self.key(request, "more room"))
        return first

    def ask(self, request: Request) -> Completion | RowFault:
        """Ask the endpoint, and store the answer if it is whole."""
        outcome = self._checked(request)
        key = self.key(request)
        if self._may_grow and not isinstance(outcome, EndOfRun) and outcome.is_cut:
            outcome = self._with_more_room(request, outcome)
            key = self.key(request, "more room")
        if isinstance(outcome, EndOfRun):
            raise InputError(f"{self._endpoint.url} {outcome.reason} Its answers so far are stored.")
        if isinstance(outcome, Completion):
            if _is_all_reasoning(outcome):
                prompt = str(request["messages"][-1].get("content"))[:_SHOWN_CHARACTERS]
                raise InputError(
                    f"{self._endpoint.url} spent a reply's whole limit on reasoning, and gave no answer to "
                    f"{prompt!r}. Raise `max_new_tokens`, or have it reason less by its `options`."
                )
            self._answers[key] = outcome.as_stored()
        return outcome

    def _stored(self, key: str) -> Completion | None:
        """A stored answer, if it is whole. Earlier releases stored fragments too."""
        choice = self._answers.get(key)
        outcome = of_choice(choice, choice) if choice else None
        return outcome if isinstance(outcome, Completion) and not _is_all_reasoning(outcome) else None

    def _with_more_room(self, request: Request, cut: Completion | RowFault) -> Settled:
        """Ask again until the reply ends. It stays cut off if the model has no more room to give."""
        for room in _MORE_ROOM:
            outcome = self._checked(request, {_LIMIT: room})
            if isinstance(outcome, Rejected):
                break
            if isinstance(outcome, EndOfRun) or not outcome.is_cut or _repeats_itself(outcome):
                return outcome
            cut = outcome
        return cut

    def _checked(self, request: Request, more_room: Request | None = None) -> Settled:
        """Send a request. A rejection stands only if it comes again after a control request was answered."""
        sent = request | (more_room or {})
        outcome = self._send(sent)
        if isinstance(outcome, Rejected) and outcome.blames_limit:
            if more_room:
                return outcome
            # With no limit, a server gives the room that the prompt leaves.
            request = sent = {name: value for name, value in request.items() if name not in (_LIMIT, _NEWER_LIMIT)}
            outcome = self._send(sent)
        if not isinstance(outcome, Rejected):
            return outcome
        return of_control(self._send(request | _CONTROL)) or self._send(sent)

    def _send(self, request: Request) -> Settled:
        """Send a request, without any parameter of ours that the server turns down."""
        while True:
            sent = self._respelt(request)
            outcome = self._connection.send(sent)
            if not isinstance(outcome, Rejected) or outcome.blames_limit:
                return outcome
            refused = {name for name in sent.keys() - self._endpoint.options if _is_refused(name, outcome.complaint)}
            if not refused:
                return outcome
            self._refused.update(refused)

    def _respelt(self, request: Request) -> Request:
        sent = {name: value for name, value in request.items() if name not in self._refused}
        if _LIMIT in request and _LIMIT not in sent:
            sent.setdefault(_NEWER_LIMIT, request[_LIMIT])
        return sent


def _is_refused(parameter: str, complaint: str) -> bool:
    """Whether the complaint is about a parameter that reasoning models do not take."""
    if parameter == _LIMIT:
        return _LIMIT in complaint and (_NEWER_LIMIT in complaint or "support" in complaint)
    return parameter == "temperature" and parameter in complaint


def _repeats_itself(cut: Completion | RowFault) -> bool:
    """Whether a reply would fill any limit. Any other may be reasoning, whose opening tag was in the prompt."""
    if isinstance(cut, RowFault) or cut.has_reasoned or cut.is_empty:
        return False
    return cut.content.count(cut.content[-_REPEATED_CHARACTERS:]) > 2


def _is_all_reasoning(completion: Completion) -> bool:
    return completion.is_cut and completion.is_empty
