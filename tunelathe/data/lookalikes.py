"""Looks at a source's first rows, where its columns' names fit more than one reading. A tie is never guessed."""

import re
from collections.abc import Iterator
from pathlib import Path

from tunelathe.data.annotations import is_verdict
from tunelathe.data.column_names import column_key
from tunelathe.data.first_rows import FirstRows, mostly
from tunelathe.data.own_split import is_split_name
from tunelathe.data.rows import looking_at
from tunelathe.data.tag_lookalikes import TagColumns, setting
from tunelathe.data.turns import is_role
from tunelathe.errors import InputError
from tunelathe.recipe.data import Source
from tunelathe.recipe.train import Objective

_LONGEST_CLASS = 60
_CLASS_WORD = re.compile("label|categor|intent|class|sentiment|topic|target")
_CLASS_NAME = re.compile(r"(gold_|true_)?((label|intent|sentiment|topic|target)s?|category|class)(_?(name|text))?")
_TEXT_NAME = re.compile(r"(.*_)?(text|message|body|content|comment|description|utterance|sentence|tweet|post|review)")
_MAIN_TEXTS = ("text", "message", "body", "content", "description", "detail", "details", "passage")
_NAME = re.compile(r"\s*[^\s?!:。]{1,40}(\s[^\s?!:。]{1,20})?(?<!\.)\s*")  # one or two words that are no sentence
_HEADING = re.compile(r"[^?!。\uff1f\uff01]{1,60}(?<!\.)")  # or a person's name, in any script
_UNSPACED = "\u0e00-\u0eff\u3040-\u9fff"  # Thai, Lao, Japanese and Chinese, whose every character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_LEAST_WORDS_OF_PROSE = 3
_PRE_TRAINING = "To pre-train on the text instead, set train.objective: pt."


def settle_columns(
    paths: dict[str, Path],
    source: Source,
    objective: Objective | None,
    notices: list[str],
    *,
    with_answers: bool,
    has_default: bool = False,
    is_only_use: bool = True,
) -> Source:
    """The source as it is to be read, or an error that shows the readings.

    `has_default` says that the model has a system prompt of its own. `is_only_use` says that the source's `system` is
    for no other source, so that it must be meant for some row here.
    """
    with looking_at(paths, source) as rows:
        top = FirstRows(rows, source, with_answers=with_answers)
        _check_prompt(top)
        _check_verdicts(top)
        _check_system(top, has_default=has_default, is_only_use=is_only_use)
        if with_answers and objective in (None, "sft") and not source.columns.says("tags"):
            _propose_flags(top)
            if column := _response_column(top):
                return _with_tags_as_response(top, column, notices)
        if not (top.mapping or source.columns.names or source.shape) and objective in (None, "sft"):
            return _by_content(top, notices)
        return _with_class(top, objective, notices)


def _check_prompt(top: FirstRows) -> None:
    """Refuse a prompt that may be an author's name or a heading, where another column may hold the text."""
    prompt = top.guessed("prompt")
    if not prompt or column_key(prompt) in ("prompt", "text"):
        return
    rivals = [name for name in _rivals(top, prompt) if not _holds(top, name, prompt)]
    if rivals:
        readings = " or ".join(f"`columns: {{prompt: {name}}}`" for name in (*rivals[:4], prompt))
        raise InputError(
            f"In {top.name}, either '{rivals[0]}' or '{prompt}' could be the prompt. Give the source {readings}, "
            f"or `columns: {{prompt: {prompt}, input: {rivals[0]}}}` for both."
        )


def _rivals(top: FirstRows, prompt: str) -> Iterator[str]:
    """The other columns that may hold what is asked."""
    may_be_author = column_key(prompt) == "user" and "assistant" not in top.names
    given_input = top.guessed("input")
    if given_input and not may_be_author:
        return
    names = list(top.first)
    response = top.guessed("response")
    between = names[names.index(prompt) : names.index(response)] if prompt in names and response in names else []
    for name in filter(None, (*top.unused, given_input)):
        key = column_key(name).removeprefix(f"{column_key(prompt)}_")
        if "reply" in key:
            is_rival = False
        elif may_be_author and _TEXT_NAME.fullmatch(key):
            is_rival = bool(top.texts(name))
        elif key in _MAIN_TEXTS:
            is_rival = _is_prose(top.texts(name))
        else:
            is_rival = (may_be_author or name in between) and _is_prose(top.texts(name)) and _says_little(top, prompt)
        if is_rival:
            yield name


def _holds(top: FirstRows, column: str, prompt: str) -> bool:
    """Whether a column repeats the prompt, as many sets keep the whole example as a `text` too."""
    return mostly([str(row.get(prompt)).strip()[:100] in str(row.get(column)) for row in top.rows])


def _is_prose(texts: list[str]) -> bool:
    return mostly([len(_WORD.findall(text)) >= _LEAST_WORDS_OF_PROSE for text in texts])


def _says_little(top: FirstRows, column: str) -> bool:
    texts = top.texts(column)
    is_constant = len(texts) > 1 and len(set(texts)) == 1
    return is_constant or mostly([_HEADING.fullmatch(text.strip()) for text in texts])


def _check_verdicts(top: FirstRows) -> None:
    """Refuse an `answer` that may only say whether an annotator accepted the row's `label`."""
    answer = top.guessed("response")
    label = top.names.get("label")
    if answer and label and column_key(answer) == "answer" and mostly(list(map(is_verdict, top.values(answer)))):
        raise InputError(
            f"In {top.name}, '{answer}' could be the response, or a verdict on '{label}'. Give the source "
            f"`columns: {{response: {label}}}` to learn from the accepted rows, or `columns: {{response: {answer}}}`."
        )


def _check_system(top: FirstRows, *, has_default: bool, is_only_use: bool) -> None:
    """Refuse a column that would replace a system prompt that was given, unless it plainly holds the rows' own."""
    column = top.guessed("system")
    if not (column and (has_default or top.source.system)):
        return
    texts = [text for text in top.texts(column) if text != top.source.system]
    if not texts:
        return
    is_in_every_row = bool(top.source.system) and is_only_use and len(texts) == len(top.rows)
    holds_names = column_key(column) == "system" and mostly(list(map(_NAME.fullmatch, texts)))
    if is_in_every_row or holds_names:
        other = "`system`" if top.source.system else "the model's default"
        raise InputError(
            f"In {top.name}, both the column '{column}' and {other} could give the system prompt. Give the source "
            f"`columns: {{system: false}}` to ignore the column, or `columns: {{system: {column}}}` to use it."
        )


def _with_class(top: FirstRows, objective: Objective | None, notices: list[str]) -> Source:
    """How to read a source that has a `text` and no prompt: as texts with their classes, or for pre-training."""
    source = top.source
    text = top.guessed("text")
    if not (text and top.mapping) or source.shape or top.mapping.named:
        return source
    _refuse_single_messages(top)
    if objective not in (None, "sft"):
        return source
    classes = [name for name in top.unused if _may_be_class(top, name)]
    # A name such as `labeler` or `predicted_label` makes a column a rival, but never the response.
    hinted = [name for name in classes if _CLASS_WORD.search(column_key(name))]
    is_named = len(hinted) == 1 and _CLASS_NAME.fullmatch(column_key(hinted[0]))
    classes = hinted if is_named else list(dict.fromkeys(hinted + classes))
    tags = _tags_beside(top, text, classes, is_named=bool(is_named))
    if tags:
        notices.append(f"{top.name} is read as texts with tags, by {setting(prompt=text, tags=tags)}. {_PRE_TRAINING}")
        return top.reading(prompt=text, tags=tags)
    if not classes:
        return source
    readings = " or ".join(f"`columns: {{prompt: {text}, response: {name}}}`" for name in classes[:6])
    if not is_named and (objective or hinted or len(classes) > 1):
        raise InputError(
            f"{top.name} has a text, and {' or '.join(map(repr, classes[:6]))} may be its class. "
            f"To learn an answer from the text, give the source {readings}. {_PRE_TRAINING}"
        )
    training = "" if is_named else f" To train it so, give the source {readings}."
    notices.append(
        f"{top.name} is read with '{text}' as the prompt and '{classes[0]}' as the response.{training} {_PRE_TRAINING}"
    )
    return top.reading(prompt=text, response=classes[0])


def _by_content(top: FirstRows, notices: list[str]) -> Source:
    """How to read a table whose names say nothing: by its one column of sentences and its one of repeating labels."""
    names = list(top.rows[0]) if top.rows and () not in top.rows[0].values() else []
    classes = [name for name in names if _may_be_class(top, name)]
    texts = [name for name in names if name not in classes and _is_prose(top.texts(name))]
    if len(classes) != 1 or len(texts) != 1:
        return top.source
    (text,), (label,) = texts, classes
    is_a_row = label in map(str, top.values(label)) or _is_prose([text])  # the table has no header
    if is_a_row or TagColumns(top).may_be_tags(label):
        return top.source
    notices.append(f"{top.name} is read with '{text}' as the prompt and '{label}' as the response.")
    return top.reading(prompt=text, response=label)


def _tags_beside(top: FirstRows, text: str, classes: list[str], *, is_named: bool) -> str | list[str] | None:
    """What holds a text's tags, if that is beyond doubt. `is_named` says that its one class has a class's name."""
    if "input_ids" in top.names:  # its `labels` are tokens
        return None
    found = TagColumns(top)
    columns = classes if is_named else top.unused
    listing = [name for name in columns if found.are_named_tags(name)]
    if len(listing) == 1:
        return listing[0]
    doubtful = listing or [name for name in columns if found.may_be_tags(name)]
    if doubtful:
        raise InputError(f"{found.question(doubtful[0], prompt=text)} {_PRE_TRAINING}")
    flags = found.flags(columns)
    others = [name for name in classes if name not in flags]
    if flags and (others or not found.are_alike(flags)):
        raise InputError(f"{found.proposal(text, flags, others)} {_PRE_TRAINING}")
    return flags or None


def _response_column(top: FirstRows) -> str | None:
    """The one column that is the answer, unless a list in it would mean something other than tags."""
    if not top.mapping or top.mapping.fields:
        return None
    column = top.mapping.columns.get("response")
    if top.source.columns.says("response"):
        return None if column_key(column) == "accept" else column  # Prodigy lists even a single choice
    # A list called `answers` has several ways to say one answer.
    is_plain = top.mapping.shape == "prompt_response" and column_key(column) != "answers"
    return top.guessed("response") if is_plain else None


def _with_tags_as_response(top: FirstRows, column: str, notices: list[str]) -> Source:
    """How to read a source whose response may list tags. Text that was given as the response stays one."""
    found = TagColumns(top)
    if not found.has_tags(top.first.get(column)):  # which spares free text a look at more rows
        return top.source
    if found.are_given_tags(column):
        return top.reading(response=None, tags=top.source.columns.given.get("response", column))
    if found.may_be_tags(column) and not found.are_json(column):
        notices.append(found.question(column, prompt=top.source.columns.prompt))
    return top.source


def _propose_flags(top: FirstRows) -> None:
    """Where a text has no usual name, and so no shape fits, show how the columns of 0 and 1 beside it are read."""
    given = top.source.columns
    is_unanswered = not top.mapping or (top.mapping.shape == "text" and given.says("prompt"))
    if not is_unanswered or top.source.shape or given.given.keys() - {"prompt"}:
        return
    if not top.rows or () in top.rows[0].values():  # it may hold other rows, or a request
        return
    found = TagColumns(top)
    flags = found.flags(top.rows[0])
    texts = [name for name in top.rows[0] if _is_prose(top.texts(name))] if flags else []
    if texts:
        longest = max(texts, key=lambda name: sum(map(len, top.texts(name))))
        raise InputError(found.proposal(given.given.get("prompt", longest), flags, []))


def _refuse_single_messages(top: FirstRows) -> None:
    role = next((top.names[key] for key in ("role", "from", "speaker") if key in top.names), None)
    if role and all(is_role(row.get(role)) for row in top.rows):
        kind = "a tree" if "parent_id" in top.names else "conversations"
        raise InputError(
            f"The rows of {top.name} are single messages of {kind}, not texts of their own. "
            "Join each conversation into one row of `messages`, or set `shape: text`."
        )


def _may_be_class(top: FirstRows, column: str) -> bool:
    """Whether a column has short values that repeat. One with a class's usual name need not: files come sorted."""
    values = top.values(column)
    is_short = all(isinstance(each, str | int | float) and len(str(each)) <= _LONGEST_CLASS for each in values)
    if not (values and is_short) or is_split_name(column):
        return False
    return bool(_CLASS_WORD.search(column_key(column))) or 1 < len(set(values)) <= 2 * len(values) / 3
