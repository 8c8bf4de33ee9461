"""Progress as numbers, which the terminal, Prefect's logs and its page each render in their own way."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

_SECONDS_BETWEEN_LINES = 30


@dataclass(frozen=True)
class Progress:
    note: str = ""
    done: float = 0
    total: float = 0
    """0 when it is not known."""
    unit: str = ""
    """What `done` counts, where the count is worth showing."""
    values: dict[str, float] = field(default_factory=dict)
    """Measurements at this point, such as the loss."""

    def __str__(self) -> str:
        count = self.unit and f"{self.unit} {self.done:,.0f}" + (f"/{self.total:,.0f}" if self.total else "")
        values = (f"{name.replace('_', ' ')} {value:.3f}" for name, value in self.values.items())
        return ", ".join(filter(None, [self.note, count, *values]))


OnProgress = Callable[[Progress], None]


def as_lines(write: Callable[[str], None]) -> OnProgress:
    """Render one step's progress for a log: each tenth that has measurements, and otherwise twice a minute."""
    last_time, last_tenth = time.monotonic(), -1.0

    def render(event: Progress) -> None:
        nonlocal last_time, last_tenth
        tenth = 10 * event.done // event.total if event.values and event.total else last_tenth
        if tenth != last_tenth or time.monotonic() - last_time > _SECONDS_BETWEEN_LINES:
            last_time, last_tenth = time.monotonic(), tenth
            write(str(event))

    return render
