"""Writes recipe.md, site.md and their JSON Schemas from the models. Run it after changing one.

python -m docs.generate
"""

import ast
import functools
import inspect
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunelathe.recipe.base import Settings
from tunelathe.recipe.model import Recipe
from tunelathe.site.model import Site

_SHORTHANDS = ("Model", "Source", "Deployment", "PythonEnvironment")  # a string stands for their first key
_INTRODUCTIONS = {
    "recipe": """A recipe says what to make, and `tunelathe run recipe.yaml` makes it.

```yaml
name: router
data: {train: tickets.csv}
gate: {}
```

Only `data.train` is required. Unknown keys are errors, and relative paths start at the recipe's folder.
`--set train.epochs=2` overrides any key. Where a list is expected, one item will do, and a string stands for a model's
or a source's `source`.""",
    "site": """The site file belongs to the operator, and says [where things run](service.md).

```yaml
store: s3://corp-ml/tunelathe
deployments:
  nightly: {recipe: recipe.yaml, cron: "0 2 * * *"}
```

Give it with `--site` or `TUNELATHE_SITE`. Without one, everything runs on this machine.""",
}


def _field_docstrings(model: type) -> Iterator[tuple[str, str]]:
    for owner in reversed(model.__mro__[: model.__mro__.index(Settings)]):
        (definition,) = ast.parse(inspect.getsource(owner)).body
        for field, following in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
                yield field.target.id, inspect.cleandoc(following.value.value)


@functools.cache
def _described_schema(model: Any) -> dict[str, Any]:
    """The model's JSON Schema, with the docstring under each field as its description.

    pydantic could read those as each class is made. But that slows every start, and in Python 3.11 it can crash a flow
    run whose other thread is parsing source too.
    """
    schema = model.model_json_schema()
    blocks = {schema["title"]: schema} | schema["$defs"]
    classes = [Settings]
    for each in classes:
        classes += [kind for kind in each.__subclasses__() if kind.__module__.startswith("tunelathe.")]
        for name, text in _field_docstrings(each) if each.__name__ in blocks else ():
            if (field := blocks[each.__name__]["properties"].get(name)) is not None:
                field["description"] = text
                blocks[each.__name__]["properties"][name] = dict(sorted(field.items()))
    return schema


def schema_of(model: Any) -> dict[str, Any]:
    """As people write the file, with its shorthands."""

    def loosened(node: Any) -> Any:
        if isinstance(node, list):
            return [loosened(item) for item in node]
        if not isinstance(node, dict):
            return node
        bounds = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
        node = {
            bounds.get(key, key): loosened(value)
            for key, value in node.items()
            if key not in ("title", "discriminator")
        }
        notes = {key: node[key] for key in ("description", "default") if key in node}
        if "oneOf" in node:
            node["anyOf"] = node.pop("oneOf")
        if str(node.get("$ref")).rpartition("/")[2] in _SHORTHANDS:
            return notes | {"anyOf": [{"$ref": node["$ref"]}, {"type": "string"}]}
        if node.get("type") == "array":
            return notes | {"anyOf": [{key: node[key] for key in node if key not in notes}, node["items"]]}
        if node.get("type") == "number":  # YAML 1.1 reads 2e-4 as text
            return node | {"type": ["number", "string"], "pattern": r"^[0-9.]+[eE][-+]?[0-9]+$"}
        return node

    schema = loosened(_described_schema(model))
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema


def _kind(node: dict[str, Any]) -> str:
    if "$ref" in node:
        name = node["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if choices := node.get("anyOf") or node.get("oneOf"):
        return ", ".join(_kind(choice) for choice in choices if choice.get("type") != "null")
    if values := node.get("enum") or ([node["const"]] if "const" in node else None):
        return ", ".join(f"`{value}`" for value in values)
    if node.get("type") == "array":
        return f"list of {_kind(node['items'])}"
    inner = next(iter(node.get("patternProperties", {}).values()), None)
    return (
        f"mapping of {_kind(inner)}"
        if inner
        else {"string": "text", "object": "mapping"}.get(node["type"], node["type"])
    )


def page_of(name: str, model: Any) -> str:
    schema = _described_schema(model)
    blocks = {schema["title"]: schema} | schema["$defs"]
    lines = [f"# The {name} file", "", "<!-- Written by docs/generate.py. -->", "", _INTRODUCTIONS[name], ""]
    lines += ["For an editor's checks, begin the file with `# yaml-language-server: $schema=PATH`, where PATH leads to"]
    lines += [f"[{name}.schema.json]({name}.schema.json)."]
    order = [schema["title"]]
    for title in order:
        block = blocks[title]
        lines += ["", f"## {title}", "", *([block["description"], ""] if "description" in block else [])]
        lines += ["| key | takes | default | |", "|---|---|---|---|"]
        for key, node in block["properties"].items():
            default = node.get("default")
            shown = "" if default in (None, [], {}) or isinstance(default, dict) else f"`{json.dumps(default)}`"
            shown = "required" if key in block.get("required", []) else shown.replace('"', "")
            lines.append(f"| `{key}` | {_kind(node)} | {shown} | {' '.join(node.get('description', '').split())} |")
        named = [part.partition('"')[0] for part in json.dumps(block["properties"]).split("#/$defs/")[1:]]
        place = order.index(title) + 1
        order[place:place] = [each for each in dict.fromkeys(named) if each not in order]
    return "\n".join(lines) + "\n"


def generated() -> dict[str, str]:
    files = {}
    for name, model in (("recipe", Recipe), ("site", Site)):
        files |= {
            f"{name}.md": page_of(name, model),
            f"{name}.schema.json": json.dumps(schema_of(model), indent=1) + "\n",
        }
    return files


if __name__ == "__main__":
    for name, text in generated().items():
        Path(__file__).with_name(name).write_text(text)
