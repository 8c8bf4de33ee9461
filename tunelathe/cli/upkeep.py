"""The commands that look after a store: `verify` and `gc`."""

import dataclasses
from typing import Annotated

import typer

from tunelathe.cli import options
from tunelathe.cli.output import print_json, print_lines, print_table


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
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Go ahead. Without it, nothing is removed.")] = False,
    keep: Annotated[int, typer.Option(min=0, help="How many of each recipe's newest runs to keep.")] = 10,
    days: Annotated[float, typer.Option(min=0, help="Also keep every run that is younger than this.")] = 0,
    cache: Annotated[bool, typer.Option("--cache", help="Empty this machine's cache of what is kept, too.")] = False,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Free what no registry version, deployment, kept run or running step needs. Safe beside running flows."""
    from tunelathe.report.table import size_text
    from tunelathe.upkeep.gc import collect

    garbage = collect(options.opened(store, site), keep, days, whole_cache=cache, remove=yes)
    total = sum(item.bytes for item in garbage)
    if as_json:
        items = [{"kind": item.kind, "name": item.name, "bytes": item.bytes} for item in garbage]
        return print_json({"removed": yes, "bytes": total, "items": items})
    if not garbage:
        return print_lines("There is nothing to remove.")
    sizes = {kind: [item.bytes for item in garbage if item.kind == kind] for kind in {item.kind for item in garbage}}
    rows = [[kind, f"{len(each):,}", size_text(sum(each))] for kind, each in sorted(sizes.items())]
    print_table([["what", "how many", "size"], *rows])
    if yes:
        return print_lines(f"Removed {size_text(total)}.")
    return print_lines(f"This would remove {size_text(total)}. Add --yes to go ahead, or --json to see every name.")
