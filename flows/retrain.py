"""The retrain flow.

fetch data ─┐
            ├─ tokenize ─ finetune ─ convert ─ build ─ benchmark
fetch model ┘                        └── once per engine ──────┘
"""

from contextvars import ContextVar

from prefect import flow

from tunelathe.flows.stages import run_stage
from tunelathe.pipeline.run import Run
from tunelathe.tasks.benchmark import benchmark
from tunelathe.tasks.build import build
from tunelathe.tasks.convert import convert
from tunelathe.tasks.fetch import fetch
from tunelathe.tasks.finetune import finetune
from tunelathe.tasks.tokenize import tokenize

begun_run: ContextVar[Run] = ContextVar("begun_run")


@flow(name="tunelathe-retrain", persist_result=False)
def retrain() -> None:
    """Fine-tune a model, build its engines and measure them. Steps that the store already has are not run again."""
    with begun_run.get() as run:
        run_stage(run, fetch)
        run_stage(run, tokenize)
        run_stage(run, finetune)
        run_stage(run, convert)
        run_stage(run, build)
        run_stage(run, benchmark)
