"""Makes a Prefect server match a site file. Everything is checked first, and repeating it changes nothing."""

from contextlib import suppress
from typing import Any
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.client.schemas.objects import ConcurrencyLimitStrategy, ConcurrencyOptions
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound

from tunelathe.environment import NO_TELEMETRY
from tunelathe.errors import InputError
from tunelathe.flows.client import connect, read_all
from tunelathe.flows.retrain import retrain
from tunelathe.flows.service.automations import (
    HEARTBEAT_SECONDS,
    apply_automation,
    data_trigger,
    drift_trigger,
    reaper,
    start_limit,
)
from tunelathe.flows.service.notifications import Notifications
from tunelathe.flows.service.pools import apply_pool, check_pool, job_template
from tunelathe.flows.step import step
from tunelathe.pipeline.deployed import publish, read_deployed
from tunelathe.recipe.model import UNNAMED
from tunelathe.site.model import Deployment, Site
from tunelathe.store.store import Store
from tunelathe.tasks.names import DEPLOYED_VARIABLE, RETRAIN_FLOW, STORE_VARIABLE, TAG, deployed_store

_JOB_ENVIRONMENT = {
    "PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(HEARTBEAT_SECONDS),
    "PREFECT_CLIENT_MAX_RETRIES": "8",  # outlasts a server restart of some minutes
}


def deploy(site: Site, store: Store, *, take_over: bool = False, reads_in_place: bool = False) -> dict[str, Any]:
    """Apply a site file. Without `take_over`, it refuses names that the server has for another store.

    With `reads_in_place`, runs read the recipes' local files where they are, and no copies are made.
    """
    if not store.url.startswith("s3://") and any(pool.type != "process" for pool in site.pools.values()):
        raise InputError(f"Containers cannot reach the folder {store.url}. Set the site's `store` to an s3:// address.")
    schedules = {name: _schedule(name, deployment) for name, deployment in site.deployments.items() if deployment.cron}
    with connect() as client:
        templates = {name: job_template(name, pool) for name, pool in site.pools.items()}
        for name, pool in site.pools.items():
            check_pool(client, name, pool)
        taken = _held_by_others(client, site, store)
        if taken and not take_over:
            raise InputError(
                f"Another site already has these names on this server: {'; '.join(taken)}. Rename them in the site "
                f"file. If this is that site, and its store has moved to {store.url}, add --take-over."
            )
        notifications = Notifications(client, site)
        digest = publish(site, store, reads_in_place=reads_in_place)
        server = _Server(client, site, {STORE_VARIABLE: store.url, DEPLOYED_VARIABLE: digest})
        apply_automation(client, reaper())
        for name, pool in site.pools.items():
            apply_pool(client, name, pool, templates[name])
            if pool.labels:
                server.apply(step, name, name)
            elif pool.type == "kubernetes":
                apply_automation(client, start_limit(name, site.dispatch.start_wait_seconds))
        recipes, deployments = read_deployed(store, digest).recipes, []
        for name, deployment in site.deployments.items():
            ids = server.apply_recipe(name, schedules.get(name))
            model = recipes[name].get("name", UNNAMED)
            notifications.apply(name, model, ids)
            if recipes[name].get("defer"):
                apply_automation(client, drift_trigger(name, model, ids[-1]))
            deployments.append({"name": name, "id": str(ids[0])} | deployment.model_dump(exclude={"recipe"}))
        return {
            "store": store.url,
            "pools": [{"name": name, "type": pool.type, "labels": pool.labels} for name, pool in site.pools.items()],
            "deployments": deployments,
            "notices": [f"Took over {each}." for each in taken] + server.strays(),
        }


def _our_deployments(client: SyncPrefectClient) -> list[DeploymentResponse]:
    return read_all(client.read_deployments, deployment_filter=DeploymentFilter(tags=DeploymentFilterTags(all_=[TAG])))


def _held_by_others(client: SyncPrefectClient, site: Site, store: Store) -> list[str]:
    """The site's pools and deployments that the server has for another store, each as a phrase."""
    existing = _our_deployments(client)
    # A pool that already serves this store stays ours, whatever was left behind on it.
    pools = site.pools.keys() - {each.work_pool_name for each in existing if deployed_store(each) == store.url}
    held = set()
    for each in existing:
        if (theirs := deployed_store(each)) != store.url:
            if each.work_pool_name in pools:
                held.add(f"the pool {each.work_pool_name}, with the store {theirs}")
            if each.name in site.deployments and "recipe" in each.parameters:
                held.add(f"the deployment {each.name}, with the store {theirs}")
    return sorted(held)


def _schedule(name: str, deployment: Deployment) -> CronSchedule:
    try:
        return CronSchedule(cron=deployment.cron or "", timezone=deployment.timezone)
    except ValueError:
        raise InputError(
            f"deployments.{name}.cron: '{deployment.cron}' is not a cron expression. "
            f'For 02:00 daily, write "0 2 * * *".'
        ) from None


class _Server:
    def __init__(self, client: SyncPrefectClient, site: Site, variables: dict[str, str]) -> None:
        self._client, self._site, self._variables = client, site, variables
        self._applied: set[UUID] = set()

    def apply(self, flow: Flow[..., Any], name: str, pool: str, **settings: Any) -> UUID:
        # The job's `command` stays unset: Prefect's own supervisor is what makes cancelling reach every process.
        environment = NO_TELEMETRY | _JOB_ENVIRONMENT | self._site.pools[pool].job.get("env", {}) | self._variables
        deployment = self._client.create_deployment(
            self._client.create_flow(flow),
            name,
            work_pool_name=pool,
            entrypoint=f"{flow.fn.__module__}.{flow.fn.__name__}",
            parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
            enforce_parameter_schema=True,
            description=(flow.description or "").partition("\n")[0],
            job_variables={"env": environment},
            tags=[TAG],
            **settings,
        )
        self._applied.add(deployment)
        return deployment

    def apply_recipe(self, name: str, schedule: CronSchedule | None) -> list[UUID]:
        """Create or update a recipe's deployments, and return their ids, the schedule's last.

        A schedule gets a deployment of its own, because its limit of one run would also cancel API runs.
        """
        pool, parameters = self._site.parent_pool, {"recipe": name}
        assert pool is not None
        deployment = self.apply(retrain, name, pool, parameters=parameters)
        apply_automation(self._client, data_trigger(name, deployment))
        scheduled = f"{name} (scheduled)"
        if schedule:
            on_schedule = self.apply(
                retrain,
                scheduled,
                pool,
                parameters=parameters,
                schedules=[DeploymentScheduleCreate(schedule=schedule, slug="cron")],
                concurrency_limit=1,
                concurrency_options=ConcurrencyOptions(collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW),
            )
            return [deployment, on_schedule]
        with suppress(ObjectNotFound):
            self._client.delete_deployment(self._client.read_deployment_by_name(f"{RETRAIN_FLOW}/{scheduled}").id)
        return [deployment]

    def strays(self) -> list[str]:
        """Notices of deployments that the site file no longer lists.

        Another site file may share the server, so deployments that this one does not list are only pointed out.
        """
        return [
            f"The deployment '{deployment.name}' uses this store but is not in the site file, and still runs. "
            "Delete it in Prefect if it is no longer wanted."
            for deployment in _our_deployments(self._client)
            if deployment.id not in self._applied and deployed_store(deployment) == self._variables[STORE_VARIABLE]
        ]
