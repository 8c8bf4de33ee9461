"""The manual's commands, recipes and links, and the examples."""

import importlib.util
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import jsonschema
import pytest
import typer.main
import yaml

from docs.generate import generated, schema_of
from tests.support import needs
from tests.support.endpoint import endpoint
from tests.support.models import random_model, save_tokenizer
from tests.support.needs import ROOT
from tests.support.projects import command, document, rows, steps, write_jsonl
from tests.support.published import MODELS
from tests.support.serving import eventually, serving
from tunelathe.cli.main import app
from tunelathe.files import write_json
from tunelathe.process import output_of
from tunelathe.recipe.load import parse_yaml
from tunelathe.recipe.model import Recipe
from tunelathe.site.model import Site

PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def commands(text):
    return [shlex.split(line, comments=True) for line in re.findall(r"^[# ]*tunelathe (.*)", text, re.MULTILINE)]


def check_settings(text):
    values = parse_yaml(text, "the text")
    model = Site if set(values) <= set(Site.model_fields) else Recipe
    values = values if model is Site else {"model": "owner/name", "data": {"train": "rows.jsonl"}} | values
    model.model_validate(values)
    jsonschema.validate(values, schema_of(model))


def test_the_reference_is_current():
    for name, text in generated().items():
        assert (ROOT / "docs" / name).read_text() == text, "run `python -m docs.generate`"


def test_the_schema_refuses_what_a_run_would():
    for wrong in ({"train": {"epoch": 1}}, {"train": {"epochs": 0}}, {"engines": [{"quantization": "int3"}]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"model": "m", "data": {"train": "t"}} | wrong, schema_of(Recipe))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_commands_and_settings(page):
    for target, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
    for name, *arguments in commands("".join(blocks(page, "sh"))):
        typer.main.get_command(app).commands[name].make_context(name, arguments)
    for text in blocks(page, "yaml"):
        check_settings(text)
    for module in re.findall(r"python -m ([\w.]+)", page.read_text()):
        assert importlib.util.find_spec(module), module


def test_the_examples_fit_the_schema():
    for path in (ROOT / "examples").rglob("*.yaml"):
        check_settings(path.read_text())


def with_model(recipe, model):
    recipe.write_text(yaml.safe_dump(yaml.safe_load(recipe.read_text()) | {"model": str(model)}))


@pytest.fixture
def examples(tmp_path):
    return shutil.copytree(ROOT / "examples", tmp_path / "examples")


@pytest.mark.slow
def test_the_quick_start_as_written(tmp_path, monkeypatch, tiny_model, local_runner):
    page = ROOT / "docs" / "quick-start.md"
    monkeypatch.chdir(tmp_path)
    for arguments in commands("".join(blocks(page, "sh"))):
        done = command(*arguments)
        assert done.returncode == (3 if arguments[0] == "run" else 0), done.stderr
        if arguments[0] == "run":  # the gate rightly refuses a random model
            assert command("promote", "latest").returncode == 0
        if arguments[0] == "init":
            with_model(Path(arguments[1], "recipe.yaml"), tiny_model)
    names = {}
    exec("".join(blocks(page, "python")), names)
    assert names["result"]["status"] == "completed"


@pytest.mark.slow
def test_the_sft_example(examples, tiny_model, local_runner):
    with_model(examples / "sft" / "recipe.yaml", tiny_model)
    assert all(engine["rows"] for engine in document("run", examples / "sft")["engines"])


def test_the_dpo_example_starts_from_the_sft_result(examples, tiny_model, local_runner, monkeypatch):
    monkeypatch.chdir(examples / "sft-then-dpo")
    with_model(Path("sft.yaml"), tiny_model)
    *_, result = (document(*arguments) for arguments in commands(Path("dpo.yaml").read_text()))
    assert steps(result)["adapter"]["metrics"]["losses"][0] == pytest.approx(0.693147, abs=1e-5)
    assert result["tuned"]["quality"]["preference_accuracy"] is not None


def test_the_extraction_example(examples, tiny_model, local_runner):
    result = document("run", examples / "extraction", "--set", f"model={tiny_model}", "--set", "train.epochs=1")
    assert result["defaults"]["system"] == "Write the order as JSON."
    assert list(result["tuned"]["fields"]) == ["drink", "order.count", "order.size", "order.to_go"]


def test_the_rewards_example(examples, tiny_model, local_runner):
    """A random model never ends a sentence, so the run stops and says why."""
    small = f"--set=model={tiny_model}", "--set=train.max_new_tokens=2", "--set=train.batch_size=2"
    done = command("run", examples / "rewards", "--site", examples / "rewards" / "site.yaml", *small)
    assert done.returncode == 2
    assert "no prompt's replies differed in reward" in " ".join(done.stderr.split())
    checks = runpy.run_path(str(examples / "rewards" / "checks.py"))
    is_brief, tells = checks["is_brief"], checks["tells_of_its_topic"]
    assert [tells(reply, "", {"topic": "ice"}) for reply in ("Ice is cold.", "What is ice?", "It is.")] == [1, 0, 0]
    assert [is_brief(reply, "", {}) for reply in ("It is ice.", "It is", "very " * 23 + "cold.")] == [1, 0, 0.5]


def test_the_distillation_example(examples, tiny_model, local_runner):
    with endpoint(lambda body: "Billing.") as served:
        (site := examples / "site.yaml").write_text(f"endpoints: {{big: {{url: '{served.url}', model: large}}}}")
        small = (
            f"model={tiny_model}",
            "data.train.teacher={model: null, endpoint: big}",
            "engines=[]",
            "train.learning_rate=1e-2",
        )
        result = document("run", examples / "distillation", "--site", site, *(f"--set={each}" for each in small))
    assert result["model_labelled"] == {"train_rows": 105, "eval_rows": 0}
    assert result["teacher"]["quality"]["exact_match"] == pytest.approx(1 / 3)
    assert result["tuned"]["quality"]["exact_match"] == pytest.approx(1 / 3)


def test_the_tool_calling_example(examples, tmp_path, local_runner):
    templates = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    random_model(max_position_embeddings=2048).save_pretrained(tmp_path / "model")
    save_tokenizer(tmp_path / "model", (templates / "qwen2_5.jinja").read_text())
    settings = [f"model={tmp_path / 'model'}", "data.train.max_samples=2", "data.holdout=0"]
    settings += ["train={method: full, epochs: 120, learning_rate: 5e-3}"]
    result = document("run", examples / "tool-calling", *(f"--set={each}" for each in settings))
    assert steps(result)["tokens"]["metrics"]["rejected_rows"] == 0

    # A random model can only learn calls by heart, so it is asked for its own few rows.
    own_rows = ["--data", examples / "tool-calling" / "calls.jsonl", "--set=data.max_samples=2"]
    scored = document("evaluate", "latest/base", "latest/model", *own_rows, "--set=benchmark.max_new_tokens=128")
    assert [each["quality"]["tool_call"] for each in scored["results"]] == [0, 1]


@pytest.mark.slow
@pytest.mark.long
def test_the_feedback_loop_example_on_its_real_model(examples, local_runner, monkeypatch):
    needs.hub_file("model.safetensors")
    monkeypatch.chdir(examples / "feedback-loop")
    train, serve, retrain = commands(Path("recipe.yaml").read_text())

    def review():
        return output_of([sys.executable, "review.py", api.url], timeout=300)

    first = document(*train)
    with serving(*serve[1:]) as api:
        *corrected, total = review()
        assert len(corrected) >= 10
        assert total.startswith("help-desk@1 ")
        second = document(*retrain)
        eventually(lambda: api.health()["model"] == "help-desk@2")
        assert review() == ["help-desk@2 got 13 of 13 right."]
    assert steps(second)["tokens"]["metrics"]["train_rows"] == steps(first)["tokens"]["metrics"]["train_rows"] + 13


def test_the_nightly_example_plans(examples, tmp_path):
    write_json(tmp_path / "config.json", MODELS["Llama-2-7B"][0])
    data = write_jsonl(tmp_path / "rows.jsonl", rows([1]))
    held_out = write_jsonl(tmp_path / "held-out.jsonl", rows([2]))
    settings = (f"model={tmp_path / 'config.json'}", f"data.train={data}", f"data.eval={held_out}")
    options = ["--site", examples / "nightly-llama" / "site.yaml", "--store", tmp_path / "store"]
    plan = document(
        "plan", examples / "nightly-llama", *options, *(part for each in settings for part in ("--set", each))
    )
    assert {steps(plan)[name]["pool"] for name in ("adapter", "tensorrt-llm-fp8")} == {"h100s"}
