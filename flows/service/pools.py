"""Creates or updates the site's work pools."""

import asyncio
from pathlib import Path
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate, WorkPoolUpdate
from prefect.exceptions import ObjectNotFound
from prefect.workers.utilities import get_default_base_job_template_for_infrastructure_type

from tunelathe.errors import InputError, suggestion
from tunelathe.files import read_json
from tunelathe.site.model import Pool


def job_template(name: str, pool: Pool) -> dict[str, Any]:
    """The pool's base job template, with its `job` settings and its labels as the defaults of the variables."""
    if pool.template:
        template = read_json(Path(pool.template))
        problem = f"{pool.template} is missing, or is not a Prefect base job template"
    else:
        default = asyncio.run(get_default_base_job_template_for_infrastructure_type(pool.type))
        template = default or {}
        problem = f"Prefect has no template for its type. Install prefect-{pool.type}, or set `template`"
    variables = template.get("variables", {}).get("properties")
    if not variables or "job_configuration" not in template:
        raise InputError(f"pools.{name}: {problem}.")
    labels = {f"tunelathe/{label}": "true" for label in pool.labels} | pool.job.get("labels", {})
    for key, value in (pool.job | ({"labels": labels} if "labels" in variables else {})).items():
        if key not in variables:
            raise InputError(f"pools.{name}.job: its template has no variable '{key}'. {suggestion(key, variables)}")
        variables[key]["default"] = value
    return template


def check_pool(client: SyncPrefectClient, name: str, pool: Pool) -> bool:
    """Whether the server has the pool already."""
    try:
        existing = client.read_work_pool(name)
    except ObjectNotFound:
        return False
    if existing.type != pool.type:
        raise InputError(
            f"The server's pool {name} is of type {existing.type}, and Prefect cannot change it to {pool.type}. "
            "Give the pool another name, or delete the old one."
        )
    return True


def apply_pool(client: SyncPrefectClient, name: str, pool: Pool, template: dict[str, Any]) -> None:
    settings: dict[str, Any] = {
        "base_job_template": template,
        "concurrency_limit": pool.concurrency,
        "description": f"tunelathe labels: {', '.join(pool.labels) or 'none'}",
    }
    if check_pool(client, name, pool):
        client.update_work_pool(name, WorkPoolUpdate(**settings))
    else:
        client.create_work_pool(WorkPoolCreate(name=name, type=pool.type, **settings))
