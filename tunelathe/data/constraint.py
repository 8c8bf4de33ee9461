"""What a reply must be: one of a version's labels, JSON of its shape, or JSON that fits a caller's schema."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tunelathe.files import read_json

CONSTRAINT_FILE = "constraint.json"
"""In the tokenize step's output `constraint`. It may hold rare labels, which an export's leaves out."""


class Constraint(BaseModel, frozen=True):
    """It has a grammar or a schema. Both are text, so that what is compiled from them can be cached."""

    grammar: str | None = None
    """In GBNF, which every engine reads."""
    json_schema: str | None = None
    summary: str = ""
    """In words that hold no row's text."""

    @classmethod
    def of_schema(cls, schema: dict[str, Any]) -> "Constraint":
        return cls(json_schema=json.dumps(schema))

    @classmethod
    def one_of(cls, texts: list[str]) -> "Constraint":
        """The space is what some tokenizers put before a first word."""
        return cls(grammar=f'root ::= " "? ({" | ".join(map(literal, texts))})\n')


def literal(text: str) -> str:
    """A text as GBNF spells it."""
    escaped = (each if each >= " " and each not in '"\\' else f"\\x{ord(each):02x}" for each in text)
    return f'"{"".join(escaped)}"'


def read_constraint(folder: Path) -> Constraint | None:
    stored = read_json(folder / CONSTRAINT_FILE)
    return Constraint(**stored) if stored else None
