"""The recipe's `data` block."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import BeforeValidator, Field, StrictInt, field_validator, model_validator

from tunelathe.recipe.base import Count, Integer, Location, Number, Settings, as_list
from tunelathe.recipe.teacher import Teacher

Shape = Literal["messages", "prompt_response", "preference", "labelled", "text", "tokens"]
SplitName = Literal["train", "eval"]

_SECRET_PARAMETER = re.compile(r"(^|[-_])(sig|signature|token|secret|password|credential|api_?key|auth)$|^key$", re.I)


def _check_column(value: Any) -> Any:
    if value is True or not isinstance(value, str | int | list | None) or (isinstance(value, int) and value < 0):
        raise ValueError("must be a column's name, a path such as data.text, or a position counted from 0.")
    return value


Column = str | StrictInt
_Checked = BeforeValidator(_check_column)
_Needed = Annotated[Column | None, _Checked]
_Optional = Annotated[Column | Literal[False] | None, _Checked]
_OneOrSeveral = Annotated[Column | Annotated[list[Column], Field(min_length=1)] | None, _Checked]


class Columns(Settings):
    """Which column holds what: by its name, by a path such as `data.text`, or by its position in a table, from 0.

    `false` says that no column does, whatever the columns are called.
    """

    added = {"weight": None, "split": None, "tags": None}

    messages: _Needed = None
    prompt: _Needed = None
    input: _Optional = None
    """Text that follows the prompt on a new line."""
    response: _OneOrSeveral = None
    """A list of columns makes one JSON answer, with their names as its keys."""
    tags: _OneOrSeveral = None
    """In place of `response`, a row's [several labels](data.md#tags): one column that lists them, or a list of columns
    of 0 and 1."""
    system: _Optional = None
    history: _Optional = None
    """Earlier [prompt, response] pairs."""
    tools: _Optional = None
    chosen: _Needed = None
    rejected: _Needed = None
    label: _Needed = None
    """Whether the answer is desirable, for KTO."""
    text: _Needed = None
    weight: _Optional = None
    """Whether the row is trained on, as 0 or 1."""
    split: _Optional = None
    """Whether the row is for training or held out, as in `train` and `test`."""

    @model_validator(mode="after")
    def _check_one_answer(self) -> Self:
        if self.says("response") and self.says("tags"):
            raise ValueError("`response` and `tags` both name the answer. Remove one.")
        return self

    @property
    def given(self) -> dict[str, Any]:
        """What is said of each role that is not left to be found."""
        return {role: value for role, value in self if value not in (None, "")}

    @property
    def names(self) -> list[Column]:
        """All that is said, as one list. It is empty when every role is left to be found."""
        return [name for value in self.given.values() for name in as_list(value)]

    @property
    def positions(self) -> list[int]:
        return [name for name in self.names if type(name) is int]  # False is an int too

    def says(self, *roles: str) -> bool:
        """Whether any of these roles is given a column, or `false`."""
        return not self.given.keys().isdisjoint(roles)


class Tags(Settings):
    """How the turns in a `messages` column are spelt, where that is neither OpenAI's way nor ShareGPT's."""

    role: str | None = None
    """The key that holds a turn's role."""
    content: str | None = None
    """The key that holds a turn's text."""
    system: str | None = None
    user: str | None = None
    assistant: str | None = None
    tool: str | None = None
    function_call: str | None = None
    """The role of a turn whose text is a tool call as JSON."""


class Source(Settings):
    placement = frozenset({"source", "force_download", "teacher"})  # a teacher enters keys through its answers
    added = {"header": None, "task": None}
    shorthand = "source"

    source: Location
    """A file, folder, glob or archive, here or on s3://; an http(s) URL; hf://OWNER/NAME; or ms://OWNER/NAME."""
    entry: str | None = None
    """The data set to take when `source` is a LLaMA-Factory dataset_info.json."""
    subset: str | None = None
    """A configuration of a hub data set."""
    split: str | None = None
    """A split of a hub data set, of a folder, or of rows that have a column such as `split`."""
    folder: str | None = None
    """A folder inside a hub data set or an archive."""
    revision: str | None = None
    """A branch, tag or commit of a hub data set."""
    streaming: bool = False
    """Take `max_samples` rows from a Hugging Face data set without downloading the rest."""
    sha256: str | None = Field(None, pattern=r"^[0-9a-fA-F]{64}$")
    """The digest that a URL's content must have."""
    force_download: bool = False
    """Download a URL again even when the server says that it has not changed."""
    encoding: str | None = None
    """Of text files that are not Unicode, such as cp1252."""
    sheet: str | None = None
    """The worksheet of an xlsx file."""
    header: bool | None = None
    """Whether a table has a line of names. It has, unless `columns` gives only positions and no usual name is there."""
    sample_by: Literal["line", "paragraph", "document"] = "line"
    """What one row of a plain text file is."""
    shape: Shape | None = None
    """Needed only where the columns could be read in several ways."""
    columns: Columns = Columns()
    """Needed only where the columns' names do not tell."""
    tags: Tags = Tags()
    system: str | None = None
    """A system prompt for the rows that have none."""
    teacher: Teacher | None = None
    """Answers the prompts that have no answer. See [Learning from a teacher](teacher.md)."""
    task: str | None = Field(None, pattern=r"^[0-9a-f]{8}-[0-9a-f]{8}$")
    """Which [task of a request log](takeover.md#tasks) to learn. The default is the commonest of late."""
    max_samples: Count | None = None
    """Read no more than this many rows, from the top."""
    samples: Count | None = None
    """Draw this many rows at random, repeating them when the source has fewer."""
    weight: Number | None = Field(None, gt=0)
    """Its share of an interleaved mix, relative to the other sources'. The default is 1."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        value = super().expand(value)
        if isinstance(value, dict) and (
            named := re.fullmatch(r"(.*dataset_info\.json)#(.+)", str(value.get("source")))
        ):
            return {"entry": named[2]} | value | {"source": named[1]}
        return value

    @field_validator("source")
    @classmethod
    def _refuse_secrets(cls, source: str) -> str:
        """Recipes are stored with each run and shown to everyone who can see it."""
        if "://" in source:
            url = urlsplit(source)
            if "@" in url.netloc or any(_SECRET_PARAMETER.search(name) for name, _ in parse_qsl(url.query)):
                raise ValueError(
                    "the address holds a password, token or signature, and recipes are stored and shown. "
                    f"Remove it, and give it for {url.hostname} in TUNELATHE_HTTP_TOKENS."
                )
        return source

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"there is no encoding '{name}'. Use a name such as cp1252 or shift_jis.") from None
        return name

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        scheme = self.source.partition("://")[0] if "://" in self.source else ""
        hubs, web = ("hf", "ms"), ("http", "https")
        needs = {"subset": hubs, "revision": hubs, "streaming": ("hf",), "sha256": web, "force_download": web}
        for key, schemes in needs.items():
            if getattr(self, key) and scheme not in schemes and not (self.entry and schemes != web):
                raise ValueError(f"`{key}` is for {' and '.join(f'{s}://' for s in schemes)} sources. Remove it.")
        if self.streaming and not self.max_samples:
            raise ValueError("`streaming` needs `max_samples`, the number of rows to take.")
        return self


Sources = Annotated[list[Source], BeforeValidator(lambda value: [] if value is None else as_list(value))]


def source_name(split: str, number: int) -> str:
    return f"{split}-{number + 1}"


class DataSources(Settings):
    """The keys of `data` that decide which rows there are, and which are held out."""

    train: Sources = Field(min_length=1)
    """The rows to learn from: one source or a list."""
    eval: Sources = []
    """The rows to score on. Without it, `holdout` is split off the training rows."""
    system: str | None = None
    """For every source that has no `system` of its own."""
    columns: Columns | None = None
    """For every source that has no `columns` of its own, and is no request log or entry of a dataset_info.json."""
    holdout: Annotated[Number, Field(ge=0, lt=1)] | None = None
    """The share of prompts to hold out; 0 for none. The default is 5%, widened until there are
    [enough for the gate and for each label](data.md#holding-out)."""

    @property
    def widens(self) -> bool:
        """Whether the share that is held out is left to be found."""
        return self.holdout is None and not self.eval

    def sources(self, split: SplitName) -> list[Source]:
        """A split's sources, with what they take from this block."""

        def filled(source: Source) -> Source:
            has_columns = source.columns.names or source.entry or source.source.endswith("dataset_info.json")
            shared: dict[str, Any] = {"columns": self.columns} if self.columns and not has_columns else {}
            shared |= {"system": self.system} if self.system and source.system is None else {}
            return source.model_copy(update=shared)

        return [filled(source) for source in getattr(self, split)]

    @property
    def teachers(self) -> dict[str, Source]:
        """The sources that have a teacher, by a name such as train-1."""
        return {
            source_name(split, number): source
            for split in ("train", "eval")
            for number, source in enumerate(self.sources(split))
            if source.teacher
        }


class Data(DataSources):
    mix: Literal["concatenate", "interleave_shortest", "interleave_longest"] = "concatenate"
    """Interleaving follows the sources' weights until the shortest or the longest has been used up."""
    seed: Integer = Field(0, ge=0, lt=2**32)
    """For `samples` and interleaving."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """What sft learns: every assistant turn, the last one only, or the prompt too."""
    max_length: Count = 2048
    """The most tokens in one example, and the size of a pre-training block."""
    too_long: Literal["drop", "truncate", "fail"] = "drop"
    """What happens to a longer example. Only answers are ever cut."""
    max_rejected: Number = Field(0.05, ge=0, le=1)
    """The share of rows that may be left out before the run stops."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if any(source.weight for source in self.eval):
            raise ValueError("`weight` is for training sources. Remove it from data.eval.")
        if self.mix == "concatenate" and any(source.weight for source in self.train):
            raise ValueError("`weight` needs data.mix: interleave_shortest or interleave_longest.")
        return self
