"""The retrain flow, which `tunelathe run`, schedules, the UI and the API all start.

fetch data ─┐
            ├─ tokenize ─ finetune ─ convert ─ build ─ benchmark ─ gate ─ promote
fetch model ┘                        └── once per engine ──────┘

`pipeline/graph.py` says what each step reads. A step starts as soon as that is ready, as a task of its stage.
"""

from typing import Any

from prefect import flow
from prefect.client.schemas import State

from tunelathe.flows.lifecycle import run_to_its_end
from tunelathe.runs.driver import drive
from tunelathe.tasks.names import RETRAIN_FLOW
from tunelathe.tasks.stages import TaskRunner, benchmark, build, convert, fetch, finetune, gate, tokenize


@flow(name=RETRAIN_FLOW, persist_result=False)
def retrain(recipe: str, data: str = "", model: str = "", overrides: dict[str, Any] = {}) -> State[Any]:  # noqa: B006 - None would add a tab to the form
    """Fine-tune a model, build and measure its engines, and promote one if it passes. Stored steps are not run again.

    Args:
        recipe: The name of a deployed recipe. Or a whole recipe, as YAML text or at an s3:// address.
        data: Training data to use instead of the recipe's, such as s3://bucket/tickets/. Leave empty to keep it.
        model: A base model to use instead of the recipe's: a Hub id or an s3:// folder. Leave empty to keep it.
        overrides: Any other recipe keys to change, such as {"train": {"epochs": 2}}. The rest stay as deployed.
    """
    stages = [fetch, tokenize, finetune, convert, build, benchmark]
    return run_to_its_end((recipe, data, model, overrides), lambda run: drive(run, TaskRunner(run, stages, gate)))
