"""What a run was made from: its recipe, the exact files and commit that it read, and the tools that did each step."""

from typing import Any

from tunelathe.pipeline.records import RunRecord
from tunelathe.store.store import Store
from tunelathe.work.step import TOKENIZE


def lineage(store: Store, record: RunRecord) -> dict[str, Any]:
    if record.rejected:
        return {"recipe": record.recipe, "model": {}, "model_files": [], "data_sets": [], "data": [], "tools": {}}
    tools: dict[str, dict[str, None]] = {}
    for step in record.steps:
        manifest = store.manifest(step.key)
        for name, version in manifest.tools.items() if manifest else ():
            tools.setdefault(name, {})[version] = None  # a cached step may come from an older version
    pin = record.pins["model"]
    named = pin.get("adapter") or pin  # what the recipe's `model` names
    hub = named["hub"] or {}
    return {
        "recipe": record.recipe,
        "model": {"source": record.recipe["model"]["source"], "commit": hub.get("commit")}
        | ({"version": registered} if (registered := named.get("registered")) else {}),
        "model_files": list((pin["files"] | named["files"]).values()),
        "data_sets": [
            {"split": place.partition("/")[0], "repository": source["repository"], "commit": source["commit"]}
            for place, source in record.pins["data"]["sources"].items()
            if source["repository"]
        ],
        "data": [{"split": name.partition("/")[0]} | file for name, file in record.pins["data"]["files"].items()],
        "tools": {name: " and ".join(versions) for name, versions in tools.items()},
    } | _teachers(record)


def _teachers(record: RunRecord) -> dict[str, Any]:
    if not (rows := record.metrics(TOKENIZE).get("model_labelled")):
        return {}
    models = [
        (who["endpoint"] or {}).get("model") or who["model"]["registered"] or each["settings"]["model"]
        for each in record.pins["teachers"].values()
        if (who := each["respondent"])
    ]
    return {"model_labelled": rows | {"teachers": list(dict.fromkeys(models))}}


def lineage_facts(origins: dict[str, Any], *, whole_paths: bool = True) -> list[tuple[str, str]]:
    """A lineage as labelled lines. Without `whole_paths` they name only files: a path or an address may be private."""

    def shown(location: str) -> str:
        if whole_paths or not (location.startswith("/") or "://" in location):
            return location
        return location.partition("?")[0].rstrip("/").rpartition("/")[2]

    facts = [("model", " at ".join(shown(part) for part in origins["model"].values() if part))]
    weights = [file for file in origins["model_files"] if file["location"].endswith((".safetensors", ".bin"))]
    facts += [("weights", f"{shown(file['location'])} ({file['version']})") for file in weights]
    facts += [(file["split"], f"{shown(file['location'])} ({file['version']})") for file in origins["data"]]
    facts += [(each["split"], f"{each['repository']} at {each['commit']}") for each in origins["data_sets"]]
    if taught := origins.get("model_labelled"):
        rows = f"{taught['train_rows']:,} training and {taught['eval_rows']:,} held-out rows are model-labelled"
        facts.append(("labels", f"{rows}, by {', '.join(map(shown, taught['teachers']))}"))
    facts.append(("tools", ", ".join(f"{name} {version}" for name, version in origins["tools"].items())))
    return [(label, text) for label, text in facts if text]
