"""The model card that travels with an export, made from the run's lineage."""

import json

from tunelathe.pipeline.lineage import lineage, lineage_facts
from tunelathe.pipeline.markdown import escape, table
from tunelathe.pipeline.records import RunRecord
from tunelathe.pipeline.summary import summarize
from tunelathe.pipeline.table import result_rows
from tunelathe.recipe.train import Train
from tunelathe.store.registry import Version
from tunelathe.store.store import Store

CARD = "README.md"


def model_card(store: Store, reference: str, version: Version, record: RunRecord | None) -> str:
    header: dict[str, object] = {"tags": ["tunelathe"]}
    parts = [f"# {escape(reference)}", f"The digest of these files in their store is `{version.digest}`."]
    if record is None:
        parts.append("They were imported, so their training is not recorded.")
    else:
        origins, train = lineage(store, record), Train.model_validate(record.recipe["train"]).resolved().model_dump()
        if origins["model"]["commit"]:
            header["base_model"] = origins["model"]["source"]
        facts = [("recipe", record.name), ("run", f"{record.run}, started {record.started}")]
        facts += lineage_facts(origins, whole_paths=False)
        parts += ["## Made from", table([["what", "which"], *map(list, facts)])]
        parts += ["The base model's licence and those of the data apply to these weights."]
        if rows := result_rows(summarize(record, "")):
            parts += ["## Measured on held-out rows", table(rows)]
        # Indented JSON cannot close the fence: each of its lines begins with a brace, a quote or a value.
        settings = json.dumps({"train": train, "engine": version.engine}, indent=2)
        parts += ["## Settings", f"```json\n{settings}\n```"]
    front = "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items())
    return f"---\n{front}---\n\n" + "\n\n".join(parts) + "\n"
