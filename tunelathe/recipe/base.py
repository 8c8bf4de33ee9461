"""What every block of settings shares: strict keys, and the split between identity and placement."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from tunelathe.errors import InputError, suggestion

_IDENTITY = "identity"
_LONGEST_PATH, _LONGEST_NAME = 4000, 255


class Settings(BaseModel):
    """A block of settings. Every field enters cache keys unless declared otherwise, so none can give a stale hit."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    placement: ClassVar[frozenset[str]] = frozenset()
    """Fields that say where or how work runs, and cannot change its result."""

    added: ClassVar[dict[str, Any]] = {}
    """Fields that came after a release, each with the value that does what that release did. At that value a field
    is left out of keys, so adding it reruns nothing. The value never changes, even if the default does."""

    shorthand: ClassVar[str | None] = None
    """The field that a string stands for, where one is written in place of the block."""

    def identity(self) -> dict[str, Any]:
        """The settings as they are hashed: JSON values, without placement or unused additions at any depth."""
        return self.model_dump(mode="json", context=_IDENTITY)

    @pydantic.model_serializer(mode="wrap")
    def _drop_unhashed(self, dump: pydantic.SerializerFunctionWrapHandler, info: pydantic.SerializationInfo):  # type: ignore[no-untyped-def]
        values = dump(self)  # an annotated return type would replace the model's JSON Schema
        if info.context == _IDENTITY:
            unused = {name for name, value in self.added.items() if getattr(self, name) == value}
            return {name: value for name, value in values.items() if name not in self.placement | unused}
        return values

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, value: Any) -> Any:
        value = cls.expand(value)
        if isinstance(value, Mapping) and (unknown := [str(key) for key in value if key not in cls.model_fields]):
            raise ValueError(" ".join(f"unknown key '{key}'. {suggestion(key, cls.model_fields)}" for key in unknown))
        return value

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Turn a shorthand into the mapping that it stands for."""
        return {cls.shorthand: value} if cls.shorthand and isinstance(value, str) else value


def as_list(value: Any) -> Any:
    """Wrap a single item in a list, for keys that take either."""
    return value if isinstance(value, list | tuple) else [value]


def _no_booleans(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would read `epochs: yes` as 1
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


def check_path_length(location: str) -> None:
    """Refuse a path that is longer than any file system or the Hub takes."""
    parts = location.encode(errors="replace").split(b"/")
    if "://" not in location and (len(location) > _LONGEST_PATH or max(map(len, parts)) > _LONGEST_NAME):
        raise ValueError(
            f"{location:.40}... has {len(location):,} characters. A path may have {_LONGEST_PATH:,}, and each name in "
            f"it {_LONGEST_NAME}."
        )


def resolve_location(location: str, info: ValidationInfo) -> str:
    folder: Path | None = info.context
    check_path_length(location)
    if folder is None or "://" in location:
        return location
    return str(folder / Path(location).expanduser())


def _resolve_model(source: str, info: ValidationInfo) -> str:
    """Take `a/b` for a folder when there is one, and for a Hub id otherwise."""
    if source == "auto":
        return source
    path = resolve_location(source, info)
    return path if source.startswith((".", "~")) or Path(path).exists() else source


Integer = Annotated[int, BeforeValidator(_no_booleans)]
Number = Annotated[float, BeforeValidator(_no_booleans)]
Count = Annotated[Integer, Field(ge=1, le=10**12)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=80)]
Labels = Annotated[list[Name], BeforeValidator(as_list)]
Location = Annotated[str, Field(min_length=1), AfterValidator(resolve_location)]
"""A URL, or a path that starts at the folder of the file it is written in."""
ModelSource = Annotated[str, Field(min_length=1), AfterValidator(_resolve_model)]


class ModelOrEndpoint(Settings):
    """A model that is asked for answers or grades, and not trained."""

    model: ModelSource | None = None
    """A Hub id, a folder or NAME@ALIAS, which runs where the base model is scored."""
    endpoint: Name | None = None
    """Or else one of the site file's `endpoints`."""

    @pydantic.model_validator(mode="after")
    def _check_one(self) -> Self:
        if (self.endpoint is None) == (self.model is None):
            raise ValueError("give either `endpoint` or `model`.")
        return self


S = TypeVar("S", bound=Settings)


def validate(model: type[S], values: object, origin: str, folder: Path | None = None) -> S:
    """Validate `values`, reporting every problem at once under the name `origin`."""
    try:
        return model.model_validate(values, context=folder)
    except pydantic.ValidationError as error:
        problems = [_problem(detail) for detail in error.errors()]
        lines = f" {problems[0]}" if len(problems) == 1 else "".join(f"\n  {problem}" for problem in problems)
        raise InputError(f"{origin}:{lines}") from None


def _problem(detail: Mapping[str, Any]) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in detail["loc"]).lstrip(".")
    match detail["type"]:
        case "missing":
            return f"{path} is required."
        case "value_error":
            message = str(detail["ctx"]["error"])
        case "model_type":
            message = f"must be a mapping of keys to values, not {detail['input']!r:.60}."
        case "string_pattern_mismatch":
            message = f"{detail['input']!r} must start with a letter or digit, and hold only those and . _ -"
        case _:
            message = f"{detail['msg'].removeprefix('Input ')}, not {detail['input']!r:.60}."
    return f"{path}: {message}" if path else message
