"""Writes tool calls that keep to their tools' schemas: one that is forced, or one in place of a broken one.

No grammar is needed for a template's own syntax. That text goes into the prompt, and the model writes only the name,
as one of the tools', and then the arguments, under that tool's schema.
"""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunelathe.data.call_syntax import Call
from tunelathe.data.constraint import Constraint
from tunelathe.data.replies import ReplyParser, plain_call
from tunelathe.errors import InputError
from tunelathe.inference.grammars import checked_schema
from tunelathe.inference.prompts import Prompt, PromptWriter
from tunelathe.inference.schemas import fault_in
from tunelathe.inference.written import Written
from tunelathe.work.defaults import Turns

Write = Callable[[list[int], int, Constraint], Written]
"""Generates from a prompt's ids, for at most so many tokens."""

_DEMAND = "Answer by calling one of these tools. Write its name, and then its arguments as JSON."
_ANY_ARGUMENTS = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}}


def schemas_of(tools: Turns | None) -> dict[str, dict[str, Any]]:
    """The schema of each tool's arguments, by its name."""
    schemas = {}
    for tool in tools or ():
        function = tool.get("function", tool)
        parameters = function.get("parameters") or _NO_ARGUMENTS
        schemas[function["name"]] = _ANY_ARGUMENTS | (parameters if isinstance(parameters, dict) else {})
    return schemas


def with_tools_as_text(messages: Turns, tools: Turns) -> Turns:
    """A conversation for a template that has no tools. Its last turn asks for a call, and earlier calls are text."""

    def spelt(turn: Mapping[str, Any]) -> Mapping[str, Any]:
        calls = [plain_call(call["function"]) for call in turn.get("tool_calls", ())]
        rest = {key: value for key, value in turn.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, [turn["content"], *calls]))}

    *earlier, last = map(spelt, messages)
    demand = "\n".join([_DEMAND, *map(_described, tools)])
    return [*earlier, {**last, "content": f"{last['content']}\n\n{demand}"}]


def _described(tool: Mapping[str, Any]) -> str:
    """Given all of it as JSON, a weak model takes the tool's name for one of its arguments."""
    ((name, schema),) = schemas_of([tool]).items()
    description = tool["function"].get("description") or ""
    return f"{name}: {description}\nThe schema of its arguments: {json.dumps(schema, ensure_ascii=False)}"


@dataclass
class CallWriter:
    """Writes calls in answer to one prompt. Each may take `limit` tokens, with the template's own text around it."""

    prompt: Prompt
    limit: int
    parser: ReplyParser
    prompts: PromptWriter
    write: Write
    steps: list[Written] = field(default_factory=list)
    """All that it has had generated."""

    def forced(self, names: Sequence[str], earlier: Sequence[Call] = ()) -> Call | None:
        """A call of one of the tools named, after the `earlier` ones. None if it is cut off or breaks its schema."""
        frame = self.parser.call_frame(self.prompt.text, self.prompts.as_text(list(earlier)))
        name = names[0]
        if len(names) > 1:
            # With what follows it, a name does not lose to a longer one that begins alike.
            by_text = {each + frame.name_end: each for each in names}
            picked = self._step(frame.before_name, Constraint.one_of(list(by_text)))
            if picked is None or picked.lstrip(" ") not in by_text:
                return None
            name = by_text[picked.lstrip(" ")]
        text = self._step(frame.before_arguments(self.prompts.as_text(name)), checked_schema(self._schema(name)))
        with contextlib.suppress(ValueError):
            call = {"name": name, "arguments": json.loads(text or "", strict=False)}
            return call if self._fits(call) else None
        return None

    def mended(self, calls: Sequence[Call]) -> list[Call]:
        """The calls, with each broken one written again, or left out if that fails too."""
        names = list(schemas_of(self.prompt.tools))
        kept: list[Call] = []
        for call in calls:
            if self._fits(call):
                kept.append(call)
                continue
            with contextlib.suppress(InputError):  # the engine may refuse the schema, which no caller has forced
                again = self.forced([call["name"]] if call["name"] in names else names, kept)
                kept += [again] if again else []
        return kept

    def _fits(self, call: Call) -> bool:
        is_offered = call["name"] in schemas_of(self.prompt.tools)
        return is_offered and fault_in(call["arguments"], self._schema(call["name"])) is None

    def _schema(self, name: str) -> dict[str, Any]:
        """Data sets describe tools in many ways, so one whose schema cannot be kept to takes any arguments."""
        schema = schemas_of(self.prompt.tools)[name]
        try:
            checked_schema(schema)
        except InputError:
            return _ANY_ARGUMENTS
        return schema

    def _step(self, begun: str, constraint: Constraint) -> str | None:
        """What the model writes after `begun`, unless it is cut off. A space belongs to the token after it."""
        ids = self.prompts.extended(self.prompt, begun.rstrip(" ")).ids
        room = self.limit - (len(ids) - len(self.prompt.ids))
        if room < 1:
            return None
        written = self.write(ids, room, constraint)
        self.steps.append(written)
        return written.text if written.ending.stopped else None
