"""The task that begins a deployed run, or picks up the one that an earlier try of the same flow run began."""

import os
from typing import Any

from prefect.context import FlowRunContext

from tunelathe.errors import InputError
from tunelathe.pipeline.deployed import read_deployed, requested_recipe
from tunelathe.pipeline.observer import Observer
from tunelathe.pipeline.run import Run
from tunelathe.site.model import Site
from tunelathe.store.store import open_store
from tunelathe.tasks.names import DEPLOYED_VARIABLE, STORE_VARIABLE
from tunelathe.tasks.step import patient_task


@patient_task("begin", "check and pin")
def begin(recipe: str, data: str, model: str, overrides: dict[str, Any]) -> Run:
    if DEPLOYED_VARIABLE not in os.environ:
        raise InputError("This flow is started by `tunelathe run`, or by a deployment that `tunelathe deploy` made.")
    store = open_store(os.environ[STORE_VARIABLE])
    deployed = read_deployed(store, os.environ[DEPLOYED_VARIABLE])
    site = Site.model_validate(deployed.site)
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    run_id = f"{context.flow_run.expected_start_time:%Y%m%d-%H%M%S}-{context.flow_run.id.hex[-8:]}"
    if run := Run.resume(run_id, site, store):
        return run
    requested, access = requested_recipe(deployed, recipe, data, model, overrides)
    return Run.begin(requested, site, store, Observer(), access=access, run_id=run_id)
