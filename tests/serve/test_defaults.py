"""How a version is to be asked: found in its rows, applied wherever it is asked, and written into its exports."""

import json
import os
import tarfile
from pathlib import Path

import pytest
from gguf import GGUFReader
from transformers import AutoTokenizer, GenerationConfig

import tunelathe
from tests.support.needs import ROOT
from tests.support.projects import document, write_jsonl
from tests.support.serving import Api, ollama, stored_replies, user
from tests.support.templates import MODEL_TEMPLATES, described_model, template, tool
from tunelathe.backends.gguf.header import template_for_llama_cpp
from tunelathe.backends.server import LOOPBACK, started_server, url_of
from tunelathe.files import read_json, write_json
from tunelathe.models.template import ChatTemplate, TemplateRefusal
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.pipeline.records import find_run, trained_rows
from tunelathe.process import free_port
from tunelathe.registry.defaults import labels_of, write_defaults
from tunelathe.registry.reference import resolve
from tunelathe.store.store import open_store
from tunelathe.store.version import Version
from tunelathe.work.defaults import Defaults
from tunelathe.work.step import TOKENIZE


def chat(system, **more):
    turns = [*user("Hi"), {"role": "assistant", "content": "Hello"}]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns} | more


@pytest.mark.parametrize(
    ("rows", "system", "tools", "several"),
    [
        ([chat("A"), chat("A")], "A", None, []),
        ([chat(None), chat(None)], None, None, []),
        ([chat("A"), chat("B"), chat("A")], None, None, ["system prompts"]),
        ([chat(None), chat("A")], None, None, ["system prompts"]),
        ([chat("A", tools=[tool("clock")])] * 2, "A", [tool("clock")], []),
        ([chat("A", tools=[tool("clock")]), chat("A")], "A", None, ["lists of tools"]),
    ],
)
def test_a_default_is_what_every_training_row_shares(project, tiny_model, rows, system, tools, several):
    write_jsonl(project.folder / "train.jsonl", rows)
    model = described_model(project.folder / "model", tiny_model, template("qwen2_5"))

    shown = document("data", project.recipe, "--set", f"model={model}")

    assert shown["defaults"] == {"system": system, "tools": tools, "chat_template_kwargs": {}, "several": several}
    assert any("must bring its own" in notice for notice in shown["notices"]) == bool(several)


@pytest.mark.parametrize("name", MODEL_TEMPLATES)
def test_an_exported_template_fills_in_the_defaults(name, tmp_path, tiny_model):
    folder = described_model(tmp_path, tiny_model, template(name))
    write_json(folder / "generation_config.json", {"do_sample": True, "temperature": 0.7, "eos_token_id": 2})
    plain, tools, options = ChatTokenizer(folder).template, [tool("clock", zone="string")], {"enable_thinking": False}
    system = [{"role": "system", "content": 'Say "{{ é }}" {% 🙂 \\n\n'}]
    try:
        wanted = plain.render(system + user("Hi"), prompt=True, tools=tools, options=options)
    except TemplateRefusal:
        pytest.skip("it takes no such conversation")

    defaults = Defaults(system=system[0]["content"], tools=tools, chat_template_kwargs=options)
    assert write_defaults(folder, Version(folders={}), defaults)

    exported, own = ChatTokenizer(folder).template, [{"role": "system", "content": "Mine"}, *user("Hi")]
    assert exported.render(user("Hi"), prompt=True) == wanted
    assert exported.render(own, prompt=True) == plain.render(own, prompt=True, tools=tools, options=options)
    assert exported.render([own[0] | {"role": "developer"}, own[1]], prompt=True) == exported.render(own, prompt=True)
    assert read_json(folder / "generation_config.json") == {"do_sample": False, "eos_token_id": 2}


UNTRIMMED = """
  {% for turn in messages %}
    {# a comment #}
<{{ turn.role }}> {
  {%- if turn.content %}

{{ turn.content }}{% raw %}
{{ raw }}
  {% endraw %}
  {% endif %}
}
{% endfor %}
{{ strftime_now("%Y") }}

"""


@pytest.mark.slow
@pytest.mark.parametrize("source", [UNTRIMMED, *map(template, ["llama3_2", "qwen2_5", "phi3"])], ids=range(4))
def test_transformers_and_onnxruntime_render_the_scored_prompt(source, genai_tokenizer, tmp_path, tiny_model):
    folder = described_model(tmp_path, tiny_model, source, bos_token="<|im_start|>", eos_token="<|im_end|>")
    plain, system = ChatTokenizer(folder).template, 'Say "é" \\n\t\x01\n.'
    assert write_defaults(folder, Version(folders={}), Defaults(system=system))

    exported = AutoTokenizer.from_pretrained(folder)
    for given, text in (([], system), ([{"role": "developer", "content": "Mine"}], "Mine")):
        wanted = plain.render([{"role": "system", "content": text}, *user("Hi")], prompt=True)
        messages = [*given, *user("Hi")]
        assert exported.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) == wanted
        assert genai_tokenizer.apply_chat_template(json.dumps(messages), template_str=exported.chat_template) == wanted


@pytest.fixture(scope="module")
def genai_tokenizer(trained):
    import onnxruntime_genai as genai

    return genai.Tokenizer(genai.Model(trained.result["engines"][0]["path"]))


def test_llama_servers_own_template_arguments_change_no_prompt():
    source = "{{ date_string | default('then') }} {{ 'think' if enable_thinking else 'answer' }}"
    embedded = ChatTemplate(template_for_llama_cpp(ChatTemplate(source, {})), {})
    assert embedded.render([], prompt=True, options={"enable_thinking": True, "date_string": "now"}) == "then answer"


@pytest.mark.slow
def test_the_gguf_file_alone_gives_the_gates_replies(trained, store, tmp_path):
    scored = stored_replies(trained.id, "gguf-f16", tmp_path)
    alone = tunelathe.export(trained.id, "gguf-f16", tmp_path / "out") / "model.gguf"
    port = free_port()
    command = ["llama-server", "--model", alone, "--offline", "--host", LOOPBACK, "--port", str(port)]
    with started_server(command, url_of(LOOPBACK, port), os.environ, lambda _: None):
        api = Api(f"http://{LOOPBACK}:{port}/v1")
        assert {question: api.reply(question) for question in scored} == scored
        assert api.http.get("/props").json()["default_generation_settings"]["params"]["temperature"] == 0
        assert trained.system in api.http.post("/apply-template", json={"messages": user("Hi")}).json()["prompt"]

    opened = open_store()
    measured = opened.blobs.get_folder(resolve(opened, f"{trained.id}/gguf-f16").version.digest, tmp_path / "measured")
    for ours, theirs in zip(GGUFReader(alone).tensors, GGUFReader(measured / "model.gguf").tensors, strict=True):
        assert ours.data.tobytes() == theirs.data.tobytes()


@pytest.mark.slow
def test_python_chat_and_every_export_have_them(trained, store, tmp_path):
    with tunelathe.load_engine("kinds@production") as engine:
        assert trained.system in engine._chat.prompt(user("Hi")).text
    exports = {name: tunelathe.export(trained.id, name, tmp_path / name) for name in ("model", "onnx-none", "gguf-f16")}
    for tokenizer in (*map(AutoTokenizer.from_pretrained, exports.values()), tunelathe.load_model(trained.id)[1]):
        assert trained.system in tokenizer.apply_chat_template(user("Hi"), tokenize=False)
    assert not GenerationConfig.from_pretrained(exports["model"]).do_sample
    assert not read_json(exports["onnx-none"] / "genai_config.json")["search"]["do_sample"]
    assert all("Say é." in (folder / "README.md").read_text() for folder in exports.values())
    assert "Say é." in Path(document("report", trained.id, "-o", tmp_path)["path"]).read_text()
    assert document("verify")["damaged"] == []


@pytest.mark.slow
def test_ollama_gives_the_gates_replies(trained, store, tmp_path):
    scored = stored_replies(trained.id, "gguf-f16", tmp_path)
    with ollama(tunelathe.export(trained.id, "gguf-f16", tmp_path / "out"), tmp_path) as api:
        assert {question: api.reply(question) for question in scored} == scored
        developer = [{"role": "developer", "content": "Mine"}, *user("Hi")]
        counted = [api.ask(each, max_tokens=1).usage.prompt_tokens for each in (user("Hi"), developer)]
    with tunelathe.load_engine(f"{trained.id}/onnx-none") as engine:
        system = [{"role": "system", "content": "Mine"}, *user("Hi")]
        assert counted == [len(engine._chat.prompt(each).ids) for each in (user("Hi"), system)]


@pytest.mark.slow
def test_a_run_that_kept_no_defaults_gets_them_from_its_rows(trained, store):
    record = find_run(open_store(), trained.id)
    kept = record.done[TOKENIZE].metrics.pop("defaults")
    assert trained_rows(open_store(), record).defaults() == Defaults(**kept | {"certificate": None})
    assert kept["system"] == trained.system


@pytest.mark.slow
def test_a_run_that_kept_no_cap_and_no_labels_gets_them_from_its_tokens(trained, store):
    opened = open_store()
    version = resolve(opened, "kinds@1").version
    assert labels_of(opened, version) == {"animal": True, "fruit": True}

    record = find_run(opened, trained.id)
    del record.done[TOKENIZE].outputs["labels"]
    assert trained_rows(opened, record).labels() == {"animal": True, "fruit": True}
    cap = record.done[TOKENIZE].metrics["defaults"].pop("max_new_tokens")
    assert trained_rows(opened, record).defaults().max_new_tokens == cap


@pytest.mark.slow
def test_an_imported_gguf_file_has_a_cap_and_keeps_every_control_token_as_text(trained, store, tmp_path):
    tunelathe.import_model(tunelathe.export(trained.id, "gguf-f16", tmp_path / "out") / "model.gguf", "imported")
    with tunelathe.load_engine("imported@1") as engine:
        assert engine.chat("31 Is the pear") == "fruit"
        assert engine._chat.limit_for(0, None) == 512
        plain, spelt = (engine._chat.prompt(user(text)).ids for text in ("a", "<|im_start|>"))
    assert spelt.count(plain[0]) == plain.count(plain[0]) == 3


def test_a_version_of_the_first_release_exports_with_its_defaults(tmp_path):
    with tarfile.open(ROOT / "tests" / "store" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    exported = tunelathe.export("kinds@production", "engine", tmp_path / "out", store=tmp_path / "store")
    assert "PARAMETER temperature 0" in (exported / "Modelfile").read_text()
    assert "PARAMETER num_predict" in (exported / "Modelfile").read_text()
    opened = open_store(tmp_path / "store")
    assert labels_of(opened, resolve(opened, "kinds@production").version) == {"animal": True, "fruit": True}
    assert "How to ask it" in (exported / "README.md").read_text()
