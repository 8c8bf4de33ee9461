"""The commands that look after a store: `verify`, `gc` and `remove`."""

import dataclasses
from collections import defaultdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunelathe.cli import options
from tunelathe.cli.output import print_json, print_lines, print_table

if TYPE_CHECKING:
    from tunelathe.upkeep.gc import Collection


def verify(
    repair: Annotated[
        bool, typer.Option("--repair", help="Mend what has a good copy, and set the rest aside to be made again.")
    ] = False,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Check every record and blob of the store, and this machine's cache. Exits with 1 if damage remains."""
    from tunelathe.report.table import size_text
    from tunelathe.upkeep.verify import Verification

    opened = options.opened(store, site)
    found = Verification(opened, repair=repair)
    found.check()
    is_clean = all(damage.repaired for damage in found.damaged)
    if as_json:
        counts = {"records": found.records, "blobs": found.blobs, "bytes": found.bytes}
        print_json({"ok": is_clean, "damaged": [dataclasses.asdict(each) for each in found.damaged]} | counts)
    else:
        print_lines(
            *(f"{damage.name} {damage.fault}. {damage.outcome}" for damage in found.damaged),
            f"Checked {found.records:,} records and {found.blobs:,} blobs ({size_text(found.bytes)}) in {opened.url}: "
            + (f"{len(found.damaged)} damaged." if found.damaged else "all are whole."),
        )
    if not is_clean:
        raise typer.Exit(1)


def gc(
    yes: options.Yes = False,
    keep: Annotated[int, typer.Option(min=0, help="How many of each recipe's newest runs to keep.")] = 10,
    days: Annotated[float, typer.Option(min=0, help="Also keep every run that is younger than this.")] = 0,
    versions: Annotated[
        int | None,
        typer.Option(min=0, help="Keep the files of only each name's last versions, and of those that are in use."),
    ] = None,
    cache: Annotated[bool, typer.Option("--cache", help="Empty this machine's cache of what is kept, too.")] = False,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Show what takes the room, and free what no version, deployment or kept run needs. Safe beside running flows."""
    from tunelathe.report.table import size_text
    from tunelathe.upkeep.gc import collect
    from tunelathe.upkeep.roots import Policy

    found = collect(options.opened(store, site), Policy(keep, days, versions), whole_cache=cache, remove=yes)
    if as_json:
        return print_json(_as_json(found, removed=yes) | {"usage": [each._asdict() for each in found.usage]})
    if found.usage:
        print_table([["kept in", "for", "size"], *([*each[:2], size_text(each.bytes)] for each in found.usage)])
        print_lines("")
    return _print_garbage(found, removed=yes)


def remove(
    version: Annotated[str, typer.Argument(metavar="NAME@NUMBER", help="A version that no alias names.")],
    _yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,  # for those who type it, as after `gc`
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Remove one version's files at once. Its history and its scores stay."""
    from tunelathe.upkeep.gc import remove_version

    found = remove_version(options.opened(store, site), version)
    return print_json(_as_json(found, removed=True)) if as_json else _print_garbage(found, removed=True)


def _as_json(found: "Collection", *, removed: bool) -> dict[str, Any]:
    items = [{"kind": item.kind, "name": item.name, "bytes": item.bytes} for item in found.garbage]
    total = sum(item.bytes for item in found.garbage)
    return {"removed": removed, "bytes": total, "versions": found.versions, "items": items}


def _print_garbage(found: "Collection", *, removed: bool) -> None:
    from tunelathe.report.table import size_text

    if not (found.garbage or found.versions):
        return print_lines("There is nothing to remove.")
    sizes = defaultdict(list)
    for item in found.garbage:
        sizes[item.kind].append(item.bytes)
    rows = [[kind, f"{len(each):,}", size_text(sum(each))] for kind, each in sorted(sizes.items())]
    if rows:
        print_table([["what", "how many", "size"], *rows])
    total = size_text(sum(map(sum, sizes.values())))
    total += f", with the files of {', '.join(found.versions)}" if found.versions else ""
    if removed:
        return print_lines(f"Removed {total}.")
    return print_lines(f"This would remove {total}. Add --yes to go ahead, or --json to see every name.")
