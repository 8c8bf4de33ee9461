"""What `forget` found or removed, and what it cannot reach. It holds none of the texts."""

from typing import Literal

from pydantic import BaseModel


class Place(BaseModel):
    """One file, or Prefect's database."""

    kind: str
    name: str
    bytes: int | None = None
    entries: int | None = None
    """How many of its lines or cells, where only those go."""


class LearnedVersion(BaseModel):
    version: str
    aliases: list[str]
    files: Literal["removed", "kept"]
    """They are kept for as long as an alias names it."""


class Receipt(BaseModel):
    """Its fields are the keys of `forget --json`."""

    removed: bool
    when: str
    store: str
    texts: int
    """How many different ones were looked for."""
    fingerprints: list[str] = []
    """The files by which later runs know the texts."""
    places: list[Place] = []
    runs: list[str] = []
    versions: list[LearnedVersion] = []
    notices: list[str] = []
    """What the user has yet to do."""
    out_of_reach: list[str] = []
