"""Options that several commands share."""

from typing import Annotated

import typer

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
RunReference = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, its last part, or `latest`.")]
