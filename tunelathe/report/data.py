"""What the report shows of a run's rows, read from the tokenize step's account of them."""

from pydantic import BaseModel, Field

from tunelathe.data.example import Rejection


class SourceAccount(BaseModel):
    split: str
    files: list[str]
    rows: int
    shapes: list[str]


class Bin(BaseModel):
    start: int = Field(alias="from")
    end: int = Field(alias="to")
    rows: int


class Lengths(BaseModel):
    unit: str
    histogram: list[Bin]


class Flagged(BaseModel):
    count: int


class DataReport(BaseModel):
    train_rows: int
    eval_rows: int
    validation_rows: int = 0
    rejected_rows: int
    rejected: list[Rejection]
    duplicates: Flagged
    sources: list[SourceAccount]
    lengths: Lengths | None = None
