"""What a run was made from: its recipe, the exact files and commit that it read, and the tools that did each step."""

from typing import Any

from tunelathe.pipeline.records import RunRecord
from tunelathe.store.store import Store


def lineage(store: Store, record: RunRecord) -> dict[str, Any]:
    tools: dict[str, dict[str, None]] = {}
    for step in record.steps:
        manifest = store.manifest(step.key)
        for name, version in manifest.tools.items() if manifest else ():
            tools.setdefault(name, {})[version] = None  # a cached step may come from an older version
    hub = record.pins["model"]["hub"] or {}
    return {
        "recipe": record.recipe,
        "model": {"source": record.recipe["model"]["source"], "commit": hub.get("commit")},
        "data": [{"split": name.partition("/")[0]} | file for name, file in record.pins["data"]["files"].items()],
        "tools": {name: " and ".join(versions) for name, versions in tools.items()},
    }
