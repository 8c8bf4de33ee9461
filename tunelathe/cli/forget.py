"""The command that erases rows: `forget`."""

from collections import defaultdict
from typing import TYPE_CHECKING, Annotated

import typer

from tunelathe.cli import options
from tunelathe.cli.output import print_json, print_lines, print_notices, print_table

if TYPE_CHECKING:
    from tunelathe.upkeep.forget.receipt import Receipt


def forget(
    texts: Annotated[
        list[str], typer.Argument(metavar="TEXT...", help="A name, an address or an id that only those rows hold.")
    ],
    log: Annotated[
        list[str] | None, typer.Option(metavar="FOLDER|S3", help="A request log to erase from too. Give it for each.")
    ] = None,
    yes: options.Yes = False,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """List all that holds any of the texts or came from rows that do, and the versions that learned them."""
    from tunelathe.upkeep.forget import erasure

    receipt = erasure.forget(options.opened(store, site), texts, log or [], remove=yes)
    return print_json(receipt.model_dump()) if as_json else _print_receipt(receipt)


def _print_receipt(receipt: "Receipt") -> None:
    from tunelathe.report.table import size_text

    by_kind = defaultdict(list)
    for place in receipt.places:
        by_kind[place.kind].append(place)
    rows = [["removed" if receipt.removed else "to remove", "files", "amount"]]
    for kind, places in sorted(by_kind.items()):
        entries = sum(place.entries or 0 for place in places)
        size = sum(place.bytes or 0 for place in places)
        rows.append([kind, f"{len(places):,}", f"entries: {entries:,}" if entries else size_text(size or None)])
    if by_kind:
        print_table(rows)
    else:
        print_lines(f"Nothing in {receipt.store} holds {'that text' if receipt.texts == 1 else 'those texts'}.")
    if gone := [version.version for version in receipt.versions if version.files == "removed"]:
        outcome = "were removed" if receipt.removed else "would be removed"
        print_lines("", f"These versions learned those rows, and {outcome} for good: {', '.join(gone)}.")
    print_notices(receipt.notices)
    print_lines("", "Out of reach:", *(f"- {text}" for text in receipt.out_of_reach), "")
    if receipt.removed:
        print_lines(f"Done in {receipt.store} at {receipt.when}. Later runs leave out the rows that hold a text.")
    else:
        print_lines("Nothing was removed. Add --yes to go ahead, or --json to see every name.")
