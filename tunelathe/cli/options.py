"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from tunelathe.store.store import Store as OpenStore

Store = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="FOLDER|S3",
        help="Where results are kept. Default: TUNELATHE_STORE, or one under TUNELATHE_HOME.",
    ),
]
Site = Annotated[
    str | None, typer.Option("--site", metavar="FILE", help="The operator's site file. Default: TUNELATHE_SITE.")
]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key, as in train.epochs=2.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
RunReference = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help="A run's id or its last part, its name or id in Prefect, `latest`, or NAME@ALIAS."
    ),
]
Reference = Annotated[
    str,
    typer.Argument(metavar="REF", help="A run, `latest` or NAME@ALIAS. Add /ENGINE or /model to choose a part of it."),
]
ReferenceOrExport = Annotated[
    str,
    typer.Argument(
        metavar="REF", help="An export, a run, `latest` or NAME@ALIAS. Add /ENGINE or /model to choose a run's part."
    ),
]
Recipe = Annotated[Path, typer.Argument(metavar="RECIPE_OR_FILE", help="A recipe, or a data file.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Go ahead. Without it, nothing is removed.")]
Why = Annotated[str | None, typer.Option(help="The reason, which the registry keeps.")]


def opened(store: str | None, site: str | None) -> "OpenStore":
    from tunelathe.site.model import load_site
    from tunelathe.store.store import open_store

    return open_store(store, load_site(site))
