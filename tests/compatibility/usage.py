"""Uses tunelathe as the released manual says to, and notes all that a program could rely on.

`released.json` and `released-store.tar.xz` are what 0.1.0 (commit 1ccd1e4) gave and wrote. After a release, remove
both, and run this in a checkout of it, with llama.cpp on PATH: python -m tests.compatibility.usage
"""

import getpass
import inspect
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import httpx
import typer.main
import yaml

import tunelathe
from docs.generate import schema_of
from tests.support import services
from tests.support.endpoint import endpoint, question
from tests.support.models import save_tiny_model
from tests.support.projects import KINDS, Project, command, rows, write_jsonl
from tunelathe.cli.main import app
from tunelathe.recipe.model import Recipe
from tunelathe.site.model import Site

RECORDING = Path(__file__).with_name("released.json")
STORE = Path(__file__).with_name("released-store.tar.xz")
RECORDED_IN = Path("/tmp/router")  # it ends up in the store's records
COMMANDS = """
init my-task
data tickets.csv
data recipe.yaml --tokens
plan recipe.yaml --site service.yaml
inspect base --save smol.json
plan recipe.yaml --set model=smol.json
plan recipe.yaml --set train.epoch=2
run student --site site.yaml
promote latest
export student@production train-1:labels labels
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
inspect out/model.gguf
models
models router
show router@1
export router@production exported
export router@1 adapter adapter
evaluate router@1 latest/base endpoint:big --data eval.jsonl --metric exact_match --metric chrf --site site.yaml
evaluate router@1 --metric checks.py:is_short --metric judge --set benchmark.judge.endpoint=judge --site site.yaml
compare router@1 latest
predict router@1 tickets.csv --output routed.jsonl
show latest --log onnx-int8
run recipe.yaml --rerun gate
doctor
doctor --check gguf --recipe ungated/recipe.yaml --store trial
deploy --site service.yaml
trigger nightly --data s3://corp/june/ --set train.epochs=2 --idempotency-key june
verify
verify --repair
gc --keep 3
gc --keep 3 --yes
"""
_DEPLOYMENT = ("name", "entrypoint", "parameters", "parameter_openapi_schema", "enforce_parameter_schema", "tags")
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
_CHAT = {"model": "router", "messages": [{"role": "user", "content": "31 Is the pear"}]}


def paths(value, path=""):
    """Every key of a JSON document, and the type of each that is not null."""
    found = {path} if value is None else {path, f"{path}: {_TYPES[type(value)]}"}
    if isinstance(value, dict):
        return found.union(*(paths(each, f"{path}.{key}") for key, each in value.items()))
    return found.union(*(paths(each, f"{path}[]") for each in value)) if isinstance(value, list) else found


def keys_of(schema, node, path=""):
    node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    inner = [*node.get("anyOf", []), *node.get("oneOf", []), node.get("items"), node.get("additionalProperties")]
    found = set().union(*(keys_of(schema, each, path) for each in inner if isinstance(each, dict)))
    for key, each in node.get("properties", {}).items():
        found |= {f"{path}.{key}", *keys_of(schema, each, f"{path}.{key}")}
    return found


def use(model, api_url):
    """Works in the current folder. Returns lists of facts by subject, and the deployment that was made."""
    with endpoint(_teach) as teacher, endpoint(lambda _: '{"score": 7}') as judge:
        _write_files(model, {"big": teacher, "judge": judge})
        facts = _settings_and_options() | _commands()
    for name in ("predictions/predictions.jsonl", "routed.jsonl"):
        facts[name] = paths(json.loads(Path(name).read_text().splitlines()[0]))
    facts["python"] = _from_python()
    made = httpx.get(f"{api_url}/deployments/name/tunelathe-retrain/nightly").json()
    deployment = {key: made[key] for key in _DEPLOYMENT} | {"variables": made["job_variables"]["env"]}
    deployment["variables"] |= {"TUNELATHE_STORE": "", "TUNELATHE_DEPLOYED": ""}
    facts["deployment"] = {made["entrypoint"], *paths(deployment)}
    return {"facts": {subject: sorted(found) for subject, found in facts.items()}, "deployment": deployment}


def _teach(body):
    return KINDS[question(body).split()[-1]]


def _write_files(model, endpoints):
    settings = {"engines": [{"backend": "onnx"}, {"backend": "gguf"}], "gate": {"engine": "onnx-int8", "margin": 0.3}}
    Project(Path(), model, name="router", benchmark={"concurrency": 1}, **settings)
    Project(Path("ungated"), model, benchmark={"concurrency": []})
    Project(
        Path("student"),
        model,
        name="student",
        data={"train": {"source": "prompts.jsonl", "teacher": {"endpoint": "big"}}, "eval": "eval.jsonl"},
        search={"train.lora.rank": [4, 8]},
        train={"max_steps": 4},
        engines=[{"backend": "gguf"}, {"backend": "gguf", "quantization": "f16"}],
        benchmark={"concurrency": 1, "max_new_tokens": 4, "score_base": False},
        gate={"engine": "fastest", "max_quantization_loss": 1},
    )
    write_jsonl(Path("student/prompts.jsonl"), [{"prompt": row["prompt"]} for row in rows(range(10, 26))])
    Path("base").symlink_to(model)
    Path("tickets.csv").write_text("prompt,response\nHello,greeting\n")
    Path("checks.py").write_text("def is_short(reply, answer, row):\n    return float(len(reply) < 9)\n")
    service = {"pools": {"unattended": {}}, "deployments": {"nightly": "recipe.yaml"}}
    Path("service.yaml").write_text(yaml.safe_dump(service))
    asked = {name: {"url": each.url, "model": name} for name, each in endpoints.items()}
    Path("site.yaml").write_text(yaml.safe_dump({"endpoints": asked, "allow": {"code": True}}))


def _settings_and_options():
    schemas = {"recipe": schema_of(Recipe), "site": schema_of(Site)}
    facts = {name: keys_of(schema, schema) for name, schema in schemas.items()}
    for name, each in typer.main.get_command(app).commands.items():
        arguments = [param.name for param in each.params if not param.opts[0].startswith("-")]
        flags = {flag for param in each.params for flag in param.opts if flag.startswith("-")}
        facts[f"options of {name}"] = {*flags, f"{len(arguments)} arguments"}
    return facts


def _commands():
    facts = {}
    for line in COMMANDS.strip().splitlines():
        done = command(*shlex.split(line), "--json")
        document = json.loads(done.stdout)
        facts[line] = {f"exit code {done.returncode}", *paths(document)}
        if line == "run recipe.yaml":
            made = {f"{s['stage']} {s['name']}": {k: s[k] for k in ("metrics", "outputs")} for s in document["steps"]}
            facts["steps"] = {key for name, parts in made.items() for key in paths(parts, name)}
            facts |= _served()
    return facts


def _served():
    line = [sys.executable, "-m", "tunelathe", "serve", "latest/gguf-q8_0", "--port", "0", "--log", "log", "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            url = json.loads("".join(iter(server.stdout.readline, "}\n")) + "}")["url"]
            with services.client(url.removesuffix("/v1")) as client:
                return _requests(client)
        finally:
            server.terminate()


def _requests(client):
    chat = client.post("/v1/chat/completions", json=_CHAT)
    replies = {
        "chat": chat,
        "chat with n": client.post("/v1/chat/completions", json=_CHAT | {"n": 2}),
        "completions": client.post("/v1/completions", json={"prompt": "31 Is", "max_tokens": 2}),
        "feedback": client.post("/v1/feedback", json={"id": chat.json()["id"], "correction": "animal"}),
        "models": client.get("/v1/models"),
        "health": client.get("/health"),
        "the engine's tokenize": client.post("/tokenize", json={"content": "pear"}),
        "the engine's slots": client.get("/slots"),
    }
    facts = {f"serve: {name}": {f"status {each.status_code}"} for name, each in replies.items()}
    for name in ("chat", "completions", "feedback", "models", "health"):
        facts[f"serve: {name}"] |= paths(replies[name].json())
    facts["serve: chat"] |= {chat.json()["choices"][0]["message"]["content"], *chat.headers}
    metrics = client.get("/metrics").text.splitlines()
    return facts | {"serve: metrics": {line for line in metrics if line.startswith("# TYPE tunelathe")}}


def _from_python():
    facts = set(tunelathe.__all__)
    for function in filter(inspect.isfunction, [*(getattr(tunelathe, name) for name in facts), tunelathe.Engine.chat]):
        for place, each in enumerate(inspect.signature(function).parameters.values()):
            facts.add(f"{function.__name__}: {each.name} {'by name' if each.kind == each.KEYWORD_ONLY else place}")
    with tunelathe.load_engine("router@1") as engine:
        reply = engine.chat("31 Is the tiger")
    facts |= {f"chat's {name} is {getattr(reply, name)!r}" for name in ("reasoning", "content", "tool_calls", "raw")}
    facts.add(f"load_model gives {type(tunelathe.load_model('router@1')[0]).__name__}")
    facts |= {f"export gives {path.name}" for path in tunelathe.export("router@1", "model", "from-python").iterdir()}
    returned = {
        "run": tunelathe.run("recipe.yaml", overrides={"train.epochs": 8})["engines"][0]["quality"],
        "import_model": tunelathe.import_model("base", "base"),
        "evaluate": tunelathe.evaluate(["router@1", "latest/base"], "eval.jsonl", metrics=["exact_match"]),
        "compare": tunelathe.compare("router@1", "latest"),
        "predict": tunelathe.predict("router@1", "tickets.csv", "r.xlsx", overrides={"data.columns.prompt": "prompt"}),
    }
    return facts | paths(returned)


def record():
    RECORDED_IN.mkdir()
    os.chdir(RECORDED_IN)
    getpass.getuser, platform.node = lambda: "operator", lambda: "example"
    with services.prefect_server(RECORDED_IN / "prefect") as prefect:
        os.environ.update(TUNELATHE_HOME=str(RECORDED_IN), PREFECT_API_URL=prefect.api_url)
        used = use(save_tiny_model(RECORDED_IN / "model"), prefect.api_url)
    with RECORDING.open("x") as file:
        json.dump(used, file, indent=0)
    with tarfile.open(STORE, "x:xz") as archive:
        archive.add("store", filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False))
    shutil.rmtree(RECORDED_IN)


if __name__ == "__main__":
    record()
