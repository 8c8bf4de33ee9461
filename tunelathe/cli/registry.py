"""The registry's commands: `models`, `promote`, `rollback` and `import`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

import tunelathe
from tunelathe.cli import options
from tunelathe.cli.output import local_time, print_hint, print_json, print_lines, print_table, print_warning

if TYPE_CHECKING:
    from tunelathe.registry.versions import Move

Alias = Annotated[str, typer.Option("--alias", "--to", metavar="ALIAS", help="The alias to move.")]


def models(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="One model, with its whole history.")] = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """List the registry's versions and aliases."""
    from tunelathe.report.table import headline
    from tunelathe.store.registry import existing_log, model_names

    opened = options.opened(store, site)
    logs = [existing_log(opened, each) for each in ([name] if name else model_names(opened))]
    if as_json:
        listed = [
            {"name": log.name, "aliases": log.aliases, "versions": [log.describe(number) for number in log.versions]}
            | {"history": [change.model_dump(exclude={"added", "id", "format"}) for change in log.changes]}
            for log in logs
        ]
        return print_json({"models": listed})
    if not logs:
        return print_lines(f"The registry in {opened.url} is empty. A recipe's `gate`, `promote` or `import` fills it.")
    rows = [["version", "aliases", "what", "quality", "run", "added"]]
    for log in logs:
        for number in reversed(log.versions):
            if name or number > len(log.versions) - 5 or number in log.aliases.values():
                version = log.describe(number)
                rows.append(
                    [f"{log.name}@{number}", _standing(version), version["title"], headline(version["quality"])]
                )
                rows[-1] += [version["run"] or "imported", local_time(version["when"])]
    print_table(rows)
    if name:
        print_lines("", *(f"{local_time(c.when)}, {c.who}: {c.summary}. {c.why}" for c in reversed(logs[0].changes)))
    elif len(rows) - 1 < sum(len(log.versions) for log in logs):
        print_lines("`tunelathe models NAME` lists the older versions too.")
    return None


def _standing(version: dict[str, Any]) -> str:
    """A version's aliases, or what has become of it."""
    aliases = ", ".join(version["aliases"])
    if version["forgotten"]:
        return f"{aliases} (learned forgotten rows)".lstrip()
    if version["removed"]:
        return "(removed)"
    return aliases or ("(rolled back)" if version["rolled_back"] else "")


def promote(
    reference: options.Reference,
    alias: Alias = "production",
    why: options.Why = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Move an alias to what a run built, or to another version, without asking the gate."""
    from tunelathe import api
    from tunelathe.runs.promotion import promote as move

    opened = options.opened(store, site)
    change = move(opened, reference, alias, why or "Promoted by hand.")
    _print_move(api._announce_move(opened, change), opened.url, as_json)


def rollback(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A model, or NAME@ALIAS for another alias than production.")
    ],
    why: options.Why = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Move an alias back to the version that it had before. The gate never promotes the one that is left."""
    from tunelathe import api
    from tunelathe.registry.versions import Move
    from tunelathe.store.registry import existing_log, update

    opened = options.opened(store, site)
    name, _, alias = name.partition("@")
    existing_log(opened, name)
    _, change = update(opened, name, lambda log: log.rollback(alias or "production", why or "Rolled back by hand."))
    assert change is not None
    moved = Move(name=name, version=change.version, alias=change.alias, changed=True, replaced=change.replaced)
    _print_move(api._announce_move(opened, moved), opened.url, as_json)


def import_(
    source: Annotated[str, typer.Argument(metavar="MODEL", help="An export, a Hugging Face model, or a GGUF file.")],
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="The name in the registry, or NAME@ALIAS to move that too.")
    ],
    why: options.Why = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Add a model that was made elsewhere to the registry."""
    from tunelathe.registry.versions import Move

    name, _, alias = name.partition("@")
    change = tunelathe.import_model(source, name, alias=alias or None, why=why, store=store, site=site)
    _print_move(Move(**change), options.opened(store, site).url, as_json)


def _print_move(move: "Move", store: str, as_json: bool) -> None:
    for notice in move.notices:
        print_warning(notice)
    if as_json:
        print_json(move.model_dump())
    else:
        subject = f"{move.name}@{move.alias} is" if move.alias else f"In {move.name}, it is"
        print_lines(f"{subject} {'now' if move.changed else 'already'} version {move.version}.")
        purpose = "A server of this alias follows it. To start one" if move.alias else "Serve it"
        print_hint(purpose, ["serve", f"{move.name}@{move.alias or move.version}"], store)
