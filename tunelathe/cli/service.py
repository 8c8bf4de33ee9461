"""The commands for running as a service: `deploy`, `up` and `trigger`."""

import contextlib
import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from tunelathe.cli import options
from tunelathe.cli.output import console, plain, print_json, print_warning
from tunelathe.errors import REFUSED_EXIT_CODE

Recipes = Annotated[
    list[Path] | None,
    typer.Argument(metavar="[RECIPE]...", help="Recipes to deploy besides the site's, each by its name."),
]


def deploy(
    recipes: Recipes = None,
    take_over: Annotated[
        bool,
        typer.Option("--take-over", help="Replace pools and deployments of the same names that use another store."),
    ] = False,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Create or update the site's pools, deployments and automations on the server in PREFECT_API_URL."""
    from tunelathe.pipeline.deployed import site_to_deploy
    from tunelathe.store.store import open_store

    settings = site_to_deploy(site, recipes)
    from tunelathe.flows.service.deploy import deploy as apply

    deployed = apply(settings, open_store(store, settings), take_over=take_over)
    if as_json:
        print_json(deployed)
    else:
        _print_deployed(deployed)


def up(
    recipes: Recipes = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="Where the server listens, on 127.0.0.1.")] = 4200,
    store: options.Store = None,
    site: options.Site = None,
) -> None:
    """Start a Prefect server, workers and the deployments on this machine. Ctrl-C stops them all."""
    from tunelathe.cli.progress import TerminalProgress
    from tunelathe.flows.service.up import up as start
    from tunelathe.pipeline.deployed import site_to_deploy
    from tunelathe.store.store import open_store

    settings = site_to_deploy(site, recipes)
    opened = open_store(store, settings)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        with TerminalProgress() as progress:
            progress.activity("Starting Prefect and its workers")
            service = stack.enter_context(start(settings, opened, port))
        _print_deployed(service.deployed)
        lines = [f"\nTo start runs from another terminal: export PREFECT_API_URL={service.server.api_url}"]
        lines.append(f"Prefect's UI is at {service.server.url} - Ctrl-C stops everything.")
        console().print(*map(plain, lines), sep="\n", soft_wrap=True)
        service.watch()


def trigger(
    deployment: Annotated[str, typer.Argument(help="A deployment's name in the site file.")],
    data: Annotated[str | None, typer.Option(help="Training data to use instead of the recipe's.")] = None,
    model: Annotated[str | None, typer.Option(help="A base model to use instead of the recipe's.")] = None,
    assignments: options.Set = None,
    key: Annotated[
        str | None, typer.Option("--idempotency-key", help="Asking again with the same key gives the same run.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Follow the run, and print what `run` prints.")] = False,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Start a deployed recipe through the API of the server in PREFECT_API_URL."""
    from tunelathe.cli.progress import TerminalProgress
    from tunelathe.cli.result import print_result
    from tunelathe.flows.client import connect, run_url
    from tunelathe.flows.service.trigger import follow, start, store_of
    from tunelathe.pipeline.result import RunResult
    from tunelathe.recipe.load import parse_assignments
    from tunelathe.site.model import load_site

    given = {"data": data, "model": model, "overrides": parse_assignments(assignments or [])}
    expected = store or (site and load_site(site).store)
    with connect() as client:
        flow_run = start(client, deployment, {name: value for name, value in given.items() if value}, key)
        started = {"flow_run": str(flow_run.id), "url": run_url(flow_run.id)}
        if as_json and not wait:
            print_json(started)
        else:
            console(stderr=wait).print(plain(f"{flow_run.name}: {started['url']}"), soft_wrap=True)
        if expected and (used := store_of(client, flow_run)) != (
            expected.rstrip("/") if "://" in expected else str(Path(expected).expanduser().absolute())
        ):
            print_warning(f"this deployment keeps its results in {used}, not in {expected}.")
        if not wait:
            return
        with TerminalProgress() as progress:
            summary, error = follow(client, flow_run, progress)
    if summary and as_json:
        print_json(summary)
    elif summary:
        print_result(RunResult.model_validate(summary))
    if error:
        raise error
    if summary and summary["status"] == "refused":
        raise typer.Exit(REFUSED_EXIT_CODE)


def _print_deployed(deployed: dict[str, Any]) -> None:
    lines = [f"store       {deployed['store']}"]
    for pool in deployed["pools"]:
        lines.append(f"pool        {pool['name']} ({pool['type']}): {', '.join(pool['labels']) or 'no labels'}")
    for each in deployed["deployments"]:
        schedule = f", on the schedule {each['cron']} in {each['timezone']}" if each["cron"] else ""
        lines.append(f"deployment  {each['name']}{schedule}")
    lines += [f"Note: {notice}" for notice in deployed["notices"]]
    console().print(*map(plain, lines), sep="\n", soft_wrap=True)
