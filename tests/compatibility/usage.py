"""Uses tunelathe as the manual of release 0.1 (commit 286d625) says to, and notes all that a program could rely on.

`release-0.1.json` holds what that release gave, and is never made again. For a later release, run this from its
checkout, with llama.cpp on PATH: python -m tests.compatibility.usage FILE
"""

import inspect
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import typer.main
import yaml

import tunelathe
from docs.generate import schema_of
from tests.support import services
from tests.support.models import save_tiny_model
from tests.support.projects import Project, command
from tunelathe.cli.main import app
from tunelathe.recipe.model import Recipe
from tunelathe.site.model import Site

COMMANDS = """
init my-task
data tickets.csv
data recipe.yaml --tokens
plan recipe.yaml --site site.yaml
inspect base --save smol.json
plan recipe.yaml --set model=smol.json
plan recipe.yaml --set train.epoch=2
run recipe.yaml --until tokenize
run recipe.yaml
runs
show latest
report latest --output report.html
chat latest -p "31 Is the pear"
chat latest/model -p Hello
export latest onnx-int8 engine
export latest gguf-q8_0 out/
export latest model merged
export latest tuned:quality predictions
promote latest/model --why "The first version."
promote latest --alias staging --why Trial
promote router@1
rollback router --why Complaints
import out/model.gguf router@production
models
models router
show router@1
export router@production exported
run recipe.yaml --rerun gate
doctor
doctor --check gguf --recipe ungated/recipe.yaml --store trial
deploy --site site.yaml
trigger nightly --data s3://corp/june/ --set train.epochs=2 --idempotency-key june
verify
verify --repair
gc --keep 3
gc --keep 3 --yes
"""
_DEPLOYMENT = ("name", "entrypoint", "parameters", "parameter_openapi_schema", "enforce_parameter_schema", "tags")


def paths(value, path=""):
    """Every key of a JSON document."""
    if isinstance(value, dict):
        return {f"{path}.{key}" for key in value}.union(*(paths(each, f"{path}.{key}") for key, each in value.items()))
    return set().union(*(paths(each, f"{path}[]") for each in value)) if isinstance(value, list) else set()


def keys_of(schema, node, path=""):
    node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    inner = [*node.get("anyOf", []), *node.get("oneOf", []), node.get("items"), node.get("additionalProperties")]
    found = set().union(*(keys_of(schema, each, path) for each in inner if isinstance(each, dict)))
    for key, each in node.get("properties", {}).items():
        found |= {f"{path}.{key}", *keys_of(schema, each, f"{path}.{key}")}
    return found


def use(model, api_url):
    """Works in the current folder. Returns lists of facts by subject, and the deployment that was made."""
    settings = {"engines": [{"backend": "onnx"}, {"backend": "gguf"}], "gate": {"engine": "onnx-int8", "margin": 0.3}}
    Project(Path(), model, name="router", benchmark={"concurrency": 1}, **settings)
    Project(Path("ungated"), model, benchmark={"concurrency": []})
    Path("base").symlink_to(model)
    Path("tickets.csv").write_text("prompt,response\nHello,greeting\n")
    site = {"pools": {"unattended": {}}, "deployments": {"nightly": "recipe.yaml"}}
    Path("site.yaml").write_text(yaml.safe_dump(site))
    facts = {
        name: keys_of(schema, schema) for name, schema in (("recipe", schema_of(Recipe)), ("site", schema_of(Site)))
    }
    for name, each in typer.main.get_command(app).commands.items():
        arguments = [param.name for param in each.params if not param.opts[0].startswith("-")]
        flags = {flag for param in each.params for flag in param.opts if flag.startswith("-")}
        facts[f"options of {name}"] = {*flags, f"{len(arguments)} arguments"}
    for line in COMMANDS.strip().splitlines():
        done = command(*shlex.split(line), "--json")
        document = json.loads(done.stdout)
        facts[line] = {f"exit code {done.returncode}", *paths(document)}
        if line == "run recipe.yaml":
            made = {f"{s['stage']} {s['name']}": {k: s[k] for k in ("metrics", "outputs")} for s in document["steps"]}
            facts["steps"] = {key for name, parts in made.items() for key in paths(parts, name)}
            facts["serve"] = _served()
    facts["predictions"] = paths(json.loads(Path("predictions", "predictions.jsonl").read_text().splitlines()[0]))
    facts["python"] = _from_python()
    made = httpx.get(f"{api_url}/deployments/name/tunelathe-retrain/nightly").json()
    deployment = {key: made[key] for key in _DEPLOYMENT} | {"variables": made["job_variables"]["env"]}
    deployment["variables"] |= {"TUNELATHE_STORE": "", "TUNELATHE_DEPLOYED": ""}
    facts["deployment"] = {made["entrypoint"], *paths(deployment)}
    return {"facts": {subject: sorted(found) for subject, found in facts.items()}, "deployment": deployment}


def _served():
    line = [sys.executable, "-m", "tunelathe", "serve", "latest/gguf-q8_0", "--port", "0", "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            url = json.loads("".join(iter(server.stdout.readline, "}\n")) + "}")["url"]
            body = {"messages": [{"role": "user", "content": "31 Is the pear"}], "temperature": 0}
            reply = httpx.post(f"{url}/chat/completions", json=body).json()["choices"][0]["message"]["content"]
            return {f"replies {reply}", f"lists {len(httpx.get(f'{url}/models').json()['data'])} model"}
        finally:
            server.terminate()


def _from_python():
    facts = set(tunelathe.__all__)
    for function in filter(inspect.isfunction, [*(getattr(tunelathe, name) for name in facts), tunelathe.Engine.chat]):
        for place, each in enumerate(inspect.signature(function).parameters.values()):
            facts.add(f"{function.__name__}: {each.name} {'by name' if each.kind == each.KEYWORD_ONLY else place}")
    result = tunelathe.run("recipe.yaml", overrides={"train.epochs": 8})
    with tunelathe.load_engine("router@1") as engine:
        facts.add(f"chat gives {engine.chat('31 Is the tiger')}")
    facts.add(f"load_model gives {type(tunelathe.load_model('router@1')[0]).__name__}")
    facts |= {f"export gives {path.name}" for path in tunelathe.export("router@1", "model", "from-python").iterdir()}
    return facts | paths(result["engines"][0]["quality"]) | paths(tunelathe.import_model("base", "base"))


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, services.prefect_server(Path(folder)) as prefect:
        os.environ.update(TUNELATHE_HOME=f"{folder}/home", PREFECT_API_URL=prefect.api_url)
        os.chdir(folder)
        used = use(save_tiny_model(Path(folder, "model")), prefect.api_url)
    with target.open("x") as file:
        json.dump(used, file, indent=0)
