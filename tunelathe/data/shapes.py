"""Turns a row, whatever its shape, into an Example."""

from collections import Counter
from typing import Any

from tunelathe.data.api_calls import holds_conversation, is_failure, read_request, read_response
from tunelathe.data.cells import CellFinder
from tunelathe.data.columns import OBJECTIVES, ColumnMap, ShapeError, has_usual_column, parse_label
from tunelathe.data.example import UNTRAINED, Example, LoggedRow, Message, PassedOverError, Rejection, RowError
from tunelathe.data.masks import speaks_of_training
from tunelathe.data.parts import read_content
from tunelathe.data.pretokenized import read_sequences
from tunelathe.data.turns import WEIGHT_IN, TurnReader, check_turns, read_tools, read_transcript, take_tools
from tunelathe.data.values import as_text, plain_json, refuse_repeated, structure, structure_or_text
from tunelathe.errors import InputError
from tunelathe.models.template import REASONING_KEYS, THINK, THINK_END, reasoning_of
from tunelathe.recipe.data import Columns, Source
from tunelathe.recipe.train import Objective

_MOST_KEYS_NAMED = 20
_NOT_OPTIONS = frozenset({"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"})


class Shaper:
    """Turns the rows of one source into examples. Without an objective, the first usable row decides it."""

    def __init__(self, source: Source, objective: Objective | None) -> None:
        self.objective = objective
        self.shapes: Counter[str] = Counter()
        self.unread_keys: dict[str, tuple[str, int]] = {}
        """Keys inside turns and parts that had no effect, each with the file and line where it was first met."""
        self._source = source
        self._origin = ("", 0)
        self._turns = TurnReader(source.tags, self._note)
        self._is_training = objective is not None
        """Whether what a row says of training matters. A teacher's questions are trained on, and `predict`'s not."""
        self._answered = CellFinder(source.columns, source.shape, with_answers=True)
        self._asked = CellFinder(source.columns, None, with_answers=False, for_training=self._is_training)
        # The log has a shape of its own, whatever the columns of the sources beside it.
        self._logged = CellFinder(Columns(), None, with_answers=True)
        self._logged_asked = CellFinder(Columns(), None, with_answers=False)
        self.unused_columns = self._answered.unused_columns
        """It grows as rows are read."""

    def examples(self, row: Any, name: str, line: int) -> list[Example | Rejection]:
        """A row's examples: one, unless it only holds other rows, as SQuAD's articles hold passages and questions."""
        try:
            return [self._example(row, name, line)]
        except RowError as error:
            inner = self._inner_rows(row) if isinstance(error, ShapeError) else []
            found = [example for each in inner for example in self.examples(each, name, line)]
            has_answers = any(each.is_passed_over if isinstance(each, Rejection) else not each.text for each in found)
            return found if has_answers else [error.at(name, line)]

    def question(self, row: Any, name: str, line: int) -> Example:
        """What a row asks, without any answer that it has. Raises RowError."""
        example = self._begin(row, name, line)
        inner = [] if self._source.columns.names else self._inner_rows(example.columns)
        asking = ("messages", "prompt", "input", "text")
        if len(inner) == 1 and has_usual_column(inner[0], "prompt") and not has_usual_column(example.columns, *asking):
            example.columns = inner[0]  # a row gets one reply, so it may hold only one other
        finder = self._logged_asked if example.is_logged else self._asked
        mapping, cells = finder.find(example.columns, None, name, line)
        cells = _with_request(cells)
        messages = self._prompt(cells, mapping)
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        check_turns([*messages, {"role": "assistant", "content": "the answer"}])
        self._add_system(messages, cells)
        self._fill_context(example, messages, cells)
        return example

    def _begin(self, row: Any, name: str, line: int) -> Example:
        self._origin = name, line
        if isinstance(row, RowError):
            raise row
        refuse_repeated(row)
        if isinstance(row, LoggedRow):
            return Example(name, line, columns=row, is_logged=True, only_teaches=row.only_teaches)
        if isinstance(row, dict):
            return Example(name, line, columns=row)
        if isinstance(row, list) and self._turns.are_turns(row):
            return Example(name, line, columns={"messages": row})
        raise RowError("not a JSON object")

    def _inner_rows(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        """The objects in the row's one list of them, each with the row's other columns."""
        lists = [
            name
            for name, value in row.items()
            if isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
        ]
        if len(lists) != 1 or self._turns.are_turns(row[lists[0]]):
            return []
        outer = {name: value for name, value in row.items() if name != lists[0]}
        return [outer | item for item in row[lists[0]]]

    def _example(self, row: Any, name: str, line: int) -> Example:
        self._is_training = True
        example = self._begin(row, name, line)
        finder = self._logged if example.is_logged else self._answered
        mapping, cells = finder.find(example.columns, self.objective, name, line)
        if mapping.shape == "text":
            example.text = as_text(cells["text"], "the text")
            if not example.text.strip():
                raise RowError("the text is empty")
        elif mapping.shape == "tokens":
            example.tokens = read_sequences(cells, self.objective)
        else:
            self._fill_chat(example, cells, mapping)
        if self.objective is None:
            self.objective = "dpo" if len(example.tokens or []) == 2 else OBJECTIVES[mapping.shape][0]
            finder.forget()
        self.shapes[mapping.shape] += 1
        return example

    def _note(self, key: str) -> None:
        """Remember a key that has no effect. One that may mask a turn must have one."""
        if self._is_training and speaks_of_training(key) and not key.startswith(WEIGHT_IN):
            name, line = self._origin
            raise InputError(
                f"{name}, line {line} has '{key:.40}' inside a turn, which speaks of training but is not understood. "
                "Write `weight: 0` in each turn that is not to be trained, and remove that key."
            )
        if len(self.unread_keys) < _MOST_KEYS_NAMED:
            self.unread_keys.setdefault(key[:40], self._origin)

    def _text(self, value: Any, what: str) -> str:
        """The text of a cell that stands for one turn."""
        content = read_content(value, what, self._note)
        if content.calls or content.results or content.reasoning or content.untrained:
            raise RowError(f"{what} holds more than text; write it as a turn, with its `role`")
        return content.text

    def _fill_chat(self, example: Example, given: dict[str, Any], mapping: ColumnMap) -> None:
        cells = _with_request(given)
        messages = self._prompt(cells, mapping)
        if mapping.shape == "preference":
            messages, example.chosen, example.rejected = self._pair(messages, cells, mapping)
        elif "response" in cells:
            messages += self._answer(messages, cells, mapping, is_request=cells is not given)
        replies = [turn for turn in messages if turn["role"] == "assistant"]
        if cells["is_last_only"]:
            _untrain(replies[:-1])
        for turn in replies:
            _set_reasoning_apart(turn)
        self._add_system(messages, cells)
        if example.chosen and example.rejected:
            for side in (example.chosen, example.rejected):
                check_turns([turn | {"weight": 0} for turn in messages] + side)
        else:
            check_turns(messages)
        if mapping.shape == "labelled":
            example.label = parse_label(cells["label"])
            if example.label is None:
                raise RowError(f"the label {as_text(cells['label'], 'the label')[:40]!r} is neither true nor false")
        self._fill_context(example, messages, cells)

    def _add_system(self, messages: list[Message], cells: dict[str, Any]) -> None:
        if messages and messages[0]["role"] != "system":
            system = self._text(cells["system"], "the system prompt") if "system" in cells else ""
            if system := system if system.strip() else self._source.system or "":
                messages.insert(0, {"role": "system", "content": system})

    def _fill_context(self, example: Example, messages: list[Message], cells: dict[str, Any]) -> None:
        example.messages = messages
        in_turns = take_tools(messages)
        example.tools = (read_tools(cells["tools"]) if "tools" in cells else None) or in_turns
        if in_turns and example.tools != in_turns:
            raise RowError("its turns and its column of tools list different tools; keep one list")
        if cells.get("options"):
            example.chat_template_kwargs = read_options(cells["options"])

    def _answer(
        self, prompt: list[Message], cells: dict[str, Any], mapping: ColumnMap, *, is_request: bool
    ) -> list[Message]:
        """The turns that the response's column adds. Beside a conversation that has its answer, it adds none."""
        column = mapping.columns["response"]
        is_answered = prompt[-1]["role"] == "assistant"
        is_stray = "messages" in cells and not self._source.columns.says("response", "tags")
        if is_stray and is_answered:
            return []
        value = cells["response"]
        turn = None if mapping.fields else read_response(value)
        if turn is None and (is_request or (value and "messages" in cells)) and is_failure(value):
            raise PassedOverError("its request has no reply")
        if is_request and holds_conversation(value):
            raise RowError(
                f"'{column}' holds a whole conversation; read it with `columns: {{messages: {column}.messages}}`"
            )
        has_replies = mapping.shape != "labelled" and any(each["role"] == "assistant" for each in prompt)
        answers_last_turn = prompt[-1]["role"] == "user" and value not in (None, "")
        if (turn or is_request) and not is_answered:
            _untrain(prompt)  # each earlier reply was the response of a request of its own
        elif is_stray and has_replies and not answers_last_turn:
            return []
        if isinstance(value, list) and any(isinstance(item, str | int) for item in value):
            raise RowError(f"'{column}' is a list, not text; if it is a set of tags, name it in `columns.tags`")
        answer = self._said(turn or _span_text(value), "assistant", column)
        if not (is_answered and answer[0]["role"] == "assistant"):
            return answer
        if "messages" in cells and answer[0]["content"] == prompt[-1]["content"]:
            return []
        raise RowError(f"the prompt ends in an assistant turn; put the whole answer in '{column}'")

    def _prompt(self, cells: dict[str, Any], mapping: ColumnMap) -> list[Message]:
        if "messages" in cells:
            return self._turns.read(cells["messages"], mapping.columns.get("messages", "messages"))
        if "prompt" not in cells:
            return []
        if isinstance(prompt := cells["prompt"], dict) and prompt and all(str(key).isdigit() for key in prompt):
            raise RowError("it is a whole table, as pandas writes one by default; use to_json(orient='records')")
        messages = self._said(prompt, "user", mapping.columns["prompt"])
        _untrain(messages)  # a prompt given as turns is context, as in TRL
        if "input" in cells and (more := self._text(cells["input"], f"'{mapping.columns['input']}'")).strip():
            messages[-1]["content"] = "\n".join(filter(None, [messages[-1]["content"], more]))
        return self._history(cells["history"]) + messages if cells.get("history") else messages

    def _said(self, value: Any, role: str, column: str, *, may_be_whole: bool = False) -> list[Message]:
        if type(value) is str:
            if not self._turns.are_written_turns(value, None if may_be_whole else role, column):
                return [{"role": role, "content": as_text(value, column)}]
        elif not self._turns.are_turns(value):
            return [{"role": role, "content": self._text(value, f"'{column}'")}]
        return self._turns.read(value, column)

    def _history(self, value: Any) -> list[Message]:
        pairs = structure(value, "the history")
        if self._turns.are_turns(pairs):
            return self._turns.read(pairs, "history")
        if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
            raise RowError("the history is not a list of [prompt, response] pairs")
        return [
            {"role": role, "content": as_text(text, "the history")}
            for pair in pairs
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]

    def _pair(
        self, prompt: list[Message], cells: dict[str, Any], mapping: ColumnMap
    ) -> tuple[list[Message], list[Message], list[Message]]:
        sides = []
        for side in ("chosen", "rejected"):
            may_be_transcript = not prompt and type(cells[side]) is str
            transcript = read_transcript(as_text(cells[side], side)) if may_be_transcript else None
            sides.append(transcript or self._said(cells[side], "assistant", mapping.columns[side], may_be_whole=True))
        chosen, rejected = sides
        if chosen[0]["role"] != "assistant" and chosen[-1]["role"] == rejected[0]["role"] == "assistant":
            rejected = chosen[:-1] + rejected  # ms-swift gives only the answer that differs
        if chosen == rejected:
            raise RowError("the chosen and the rejected answer are the same")
        if chosen[0]["role"] != "assistant":  # each side is the whole conversation
            shared = next((i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), 0)
            prompt, chosen, rejected = _merged(prompt, chosen[:shared]), chosen[shared:], rejected[shared:]
        elif not prompt:
            raise RowError("the chosen and the rejected answer have no prompt; give it in a `prompt` column")
        if not prompt or not chosen[0]["role"] == rejected[0]["role"] == "assistant":
            raise RowError("the chosen and the rejected answer do not follow one shared prompt")
        return prompt, chosen, rejected


def read_options(value: Any) -> dict[str, Any] | None:
    """Read chat_template_kwargs."""
    options = plain_json(structure(value, "chat_template_kwargs"))
    if not isinstance(options, dict | None):
        raise RowError("chat_template_kwargs is not a JSON object")
    if taken := _NOT_OPTIONS.intersection(options or ()):
        raise RowError(f"chat_template_kwargs cannot set '{min(taken)}'")
    return options or None


def _with_request(cells: dict[str, Any]) -> dict[str, Any]:
    """The cells with those of the request that stands for the prompt. They are the same object if none does."""
    request = read_request(cells.get("prompt") or cells.get("messages"))
    return cells | request if request else cells


def _untrain(turns: list[Message]) -> None:
    for turn in turns:
        if turn["role"] == "assistant":
            turn["weight"] = 0


def _set_reasoning_apart(turn: Message) -> None:
    """What precedes a lone closing tag is reasoning: a server's template wrote the opening one in the prompt."""
    thought, closed, answer = turn["content"].partition(THINK_END)
    is_quoted = thought.count("`") % 2
    if closed and not (THINK in thought or is_quoted or UNTRAINED in turn or reasoning_of(turn)):
        turn["content"] = answer.lstrip("\n")
        turn[REASONING_KEYS[0]] = thought.strip()


def _span_text(value: Any) -> Any:
    """The text of the first answer span, which SQuAD gives as a list or as columns."""
    is_written = type(value) is str and value.startswith(("{", "[")) and '"answer_start"' in value
    spans = structure_or_text(value) if is_written else value
    span = spans[0] if isinstance(spans, list) and spans else spans
    if not (isinstance(span, dict) and {"text", "answer_start"} <= span.keys()):
        return value
    return next(iter(span["text"]), "") if isinstance(span["text"], list) else span["text"]


def _merged(given: list[Message], shared: list[Message]) -> list[Message]:
    """The prompt that both sides start with, and what a separate prompt column adds to it."""
    said = "\n".join(turn["content"] for turn in shared)
    if shared and any(turn["role"] == "user" and turn["content"].strip() not in said for turn in given):
        raise RowError("the prompt differs from the one that the chosen and the rejected answer start with")
    has_system = not shared or shared[0]["role"] == "system"
    return shared if has_system else [turn for turn in given[:1] if turn["role"] == "system"] + shared
