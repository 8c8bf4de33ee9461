import json
import shutil

import pytest
import yaml
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers

from tests.support.models import save_tiny_model
from tests.support.projects import Project, command, document, holds_no_work, rows, steps, write_jsonl
from tests.support.published import MODELS
from tunelathe.files import read_json, write_json

POOL = {"labels": ["gpu", "tensorrt-llm"], "gpu": "H100", "tensorrt_llm": "1.2.1"}
ENGINES = {
    "onnx": {"backend": "onnx"},
    "gguf": {"backend": "gguf", "labels": ["gpu"]},
    "engine": {"backend": "tensorrt-llm", "runtime": "engine"},
    "engine-tp8": {"backend": "tensorrt-llm", "runtime": "engine", "tensor_parallel": 8},
    "pytorch": {"backend": "tensorrt-llm", "runtime": "pytorch"},
}
FITS = {
    "Falcon-7B": {"gguf", "engine"},
    "Falcon-40B": {"gguf", "engine", "engine-tp8"},
    "Falcon-180B": {"gguf", "engine", "engine-tp8"},
    "Llama-2-7B": set(ENGINES),
    "Llama-2-13B": set(ENGINES),
    "Llama-2-70B": set(ENGINES),
    "GPT-J-6B": {"engine", "engine-tp8"},
}


def site(folder, **pool):
    (folder / "site.yaml").write_text(yaml.safe_dump({"pools": {"gpus": POOL | pool}}))
    return "--site", folder / "site.yaml"


def described(folder, name, **settings):
    write_json(folder / "model" / "config.json", MODELS[name][0])
    return Project(folder, folder / "model", **settings).recipe


@pytest.mark.parametrize("name", MODELS)
def test_which_model_fits_which_backend(tmp_path, name):
    recipe = described(tmp_path, name, engines=[engine | {"name": title} for title, engine in ENGINES.items()])

    plan = document("plan", recipe, *site(tmp_path), code=0 if FITS[name] == set(ENGINES) else 2)

    assert plan["model"]["parameters"] == pytest.approx(MODELS[name][1], rel=0.01)
    assert plan["model"]["architecture"] == MODELS[name][0]["architectures"][0]
    assert {problem.partition(":")[0] for problem in plan["problems"]} == set(ENGINES) - FITS[name]
    assert steps(plan)["adapter"]["pool"] == "gpus"
    assert steps(plan)["model"]["artifact_bytes"] == 2 * plan["model"]["parameters"]


def test_training_that_does_not_fit_is_told_what_would(tmp_path):
    recipe = described(tmp_path, "Llama-2-13B", train={"method": "full"}, benchmark={"labels": ["large"]})
    pools = {"gpus": POOL | {"memory_gb": 24}, "large": {"labels": ["large"], "gpus": 1, "memory_gb": 80}}
    (site := tmp_path / "site.yaml").write_text(yaml.safe_dump({"pools": pools}))
    (problem,) = document("plan", recipe, "--site", site, code=2)["problems"]
    assert problem.endswith("What would fit: QLoRA (`method: qlora`); 16 such GPUs, sharded.")
    for remedy in ("train.method=qlora", "train.processes=16"):
        assert document("plan", recipe, "--site", site, "--set", remedy)["ok"]


def test_nodes_add_their_memory_as_far_as_the_pool_runs_them(tmp_path):
    recipe = described(tmp_path, "Llama-2-13B", train={"method": "full"})

    def problems(nodes, *options):
        return " ".join(
            json.loads(command("plan", recipe, f"--set=train.nodes={nodes}", *options, "--json").stdout)["problems"]
        )

    pool = site(tmp_path, memory_gb=40, gpus=2, concurrency=4)
    assert problems(2, *pool).endswith("8 such GPUs, sharded.")
    assert problems(4, *pool) == ""
    assert "the pool gpus runs at most 4 at once" in problems(5, *pool)
    assert "training runs on no pool here" in problems(2)


def test_a_model_that_trains_but_cannot_be_scored_or_merged_is_refused(tmp_path):
    recipe = described(tmp_path, "Llama-2-70B", train={"method": "qlora"})
    (problem,) = document("plan", recipe, *site(tmp_path, memory_gb=80), code=2)["problems"]
    assert problem.startswith("Scoring loads the model in 16 bits, which takes 128.5 GiB, and the pool gpus has 1 x 80")
    assert document("plan", recipe, *site(tmp_path, memory_gb=80, gpus=4))["ok"]

    pools = {"gpus": POOL, "small": {"labels": ["small"], "memory_gb": 2}}
    (tmp_path / "site.yaml").write_text(yaml.safe_dump({"pools": pools}))
    refused = document("plan", recipe, "--site", tmp_path / "site.yaml", "--set", "convert.labels=[small]", code=2)
    assert [problem[:21] for problem in refused["problems"]] == ["Merging needs 3.4 GiB"]


def test_a_saved_skeleton_can_be_planned_but_not_run(project, tiny_model, tmp_path):
    whole = document("inspect", tiny_model, "--save", tmp_path / "tiny.json")
    model = ("--set", f"model={tmp_path / 'tiny.json'}")
    assert document("plan", project.recipe, *model)["model"]["parameters"] == whole["parameters"]
    assert "has no model.safetensors" in document("run", project.recipe, *model, code=2)["error"]


def test_a_plan_writes_nothing_and_foretells_the_run(project, local_runner, home):
    before = document("plan", project.recipe)
    assert not home.exists()
    result = project.run()
    assert list(steps(before)) == list(steps(result))
    assert steps(before)["model"]["artifact_bytes"] == pytest.approx(
        steps(result)["model"]["metrics"]["bytes"], rel=0.1
    )

    after = steps(document("plan", project.recipe, "--set", "train.epochs=2"))

    assert {name: step["why"] for name, step in after.items() if step["status"] == "run"} == {
        "adapter": "train.epochs changed from 8 to 2",
        "model": "follows adapter",
        "tuned:replies": "follows model",
        "tuned:quality": "follows model and tuned:replies",
        "tuned:likelihood": "follows model",
    }


def edit_config(**changes):
    return lambda model: write_json(model / "config.json", read_json(model / "config.json") | changes)


def edit_tokenizer(change):
    def edit(model):
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        change(tokenizer)
        tokenizer.save(str(model / "tokenizer.json"))

    return edit


def split_oddly(tokenizer):
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("q", "isolated"), pre_tokenizers.ByteLevel()]
    )


def truncate(model):
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-9])


DROPS_QUESTIONS = "{% for m in messages if m.role != 'user' %}{{ m.content }}<|im_end|>{% endfor %}"
TENSORRT = "engines=[{backend: tensorrt-llm, %s}]"
FAULTS = {
    "LoRA targets": ("train.lora.targets=[q_prj]", None, "Did you mean 'q_proj'?"),
    "rows too long for the model": (None, edit_config(max_position_embeddings=8), "too long for the model"),
    "rows too long for the engine": (TENSORRT % "max_seq_len: 8", None, "or raise its max_seq_len"),
    "ids past the embedding": (
        None,
        edit_tokenizer(lambda t: t.add_tokens([f"w{n}" for n in range(99)])),
        "past the model's 320",
    ),
    "a template that drops content": (f'model.chat_template="{DROPS_QUESTIONS}"', None, "template"),
    "an architecture": (
        "engines=[{backend: onnx}]",
        edit_config(architectures=["OlmoForCausalLM"]),
        "cannot build Olmo",
    ),
    "a pre-tokenizer": ("engines=[{backend: gguf, labels: [gpu]}]", edit_tokenizer(split_oddly), "gguf-q8_0: "),
    "heads": (TENSORRT % "tensor_parallel: 3", None, "cannot split 4 attention heads"),
    "a quantization": (TENSORRT % "quantization: nvfp4", None, "needs compute capability 10.0"),
    "a missing tool": ("engines=[{backend: gguf, quantization: q4_k_m}]", None, "need llama-quantize"),
    "a load": ("benchmark.concurrency=[1,5000]", None, "at most 4,096 requests at once"),
    "a load on GGUF": (
        ("engines=[{backend: gguf, labels: [gpu]}]", "benchmark.concurrency=[257]"),
        None,
        "gguf-q8_0 takes at most 256 requests at once",
    ),
    "a timed prompt": ("benchmark.prompt_tokens=510", None, "has a context of 512"),
    "a timed reply": ("benchmark.output_tokens=600", None, "has a context of 512"),
    "a cache": (
        "benchmark={concurrency: 32, prompt_tokens: 10000000000}",
        edit_config(max_position_embeddings=10**11),
        "GiB of cache",
    ),
    "a metric": ("benchmark.metrics=valid_json", None, "would not give full marks"),
    "an encoder-decoder": (None, edit_config(is_encoder_decoder=True), "it is an encoder-decoder model"),
    "an encoder": (None, edit_config(model_type="bert"), "attend to those after them"),
    "labels": ("train.labels=[tpu]", None, "Its pools are: gpus"),
    "a truncated file": (None, truncate, "not a whole safetensors file"),
    "another config": (None, edit_config(intermediate_size=96), "Use the config that was saved with them"),
    "missing weights": (None, edit_config(num_hidden_layers=3), "lack 9 of its weights"),
    "quantized weights": (None, edit_config(quantization_config={"quant_method": "awq"}), "already quantized"),
    "an unknown type": (None, edit_config(model_type="homemade"), "own code is never run"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_run_refuses_before_any_weights_are_fetched(tmp_path, tiny_model, home, monkeypatch, fault):
    setting, spoil, message = FAULTS[fault]
    model = shutil.copytree(tiny_model, tmp_path / "model")
    if spoil:
        spoil(model)
    monkeypatch.setenv("PATH", str(tmp_path))
    settings = [setting] if isinstance(setting, str) else setting or []
    engines = [{"backend": "onnx"}] if any("benchmark" in each for each in settings) else []
    arguments = (
        Project(tmp_path, model, engines=engines).recipe,
        *site(tmp_path),
        *(part for each in settings for part in ("--set", each)),
    )

    refused = command("run", *arguments)

    assert (refused.returncode, message in refused.stderr) == (2, True), refused.stderr
    assert holds_no_work(home)
    assert any(message in problem for problem in document("plan", *arguments, code=2)["problems"])


def test_an_unwritable_store_is_refused(project, home):
    for name in ("plan", "run"):
        refused = command(name, project.recipe, "--store", "/proc/store")  # not even root can write there
        assert (refused.returncode, "cannot be written to" in refused.stderr) == (2, True)
    assert not home.exists()


def test_every_problem_is_reported_at_once(project, tmp_path):
    write_jsonl(project.folder / "train.jsonl", [*rows([1]), {"prompt": "pear " * 600, "response": "fruit"}])
    settings = ["train.lora.targets=[nothing]", "convert.labels=[tpu]", TENSORRT % "tensor_parallel: 3"]
    arguments = (project.recipe, *site(tmp_path), *(part for each in settings for part in ("--set", each)))
    problems = document("plan", *arguments, code=2)["problems"]
    assert len(problems) == 4
    assert document("run", *arguments, code=2)["error"].splitlines() == problems


def test_what_could_be_trained_but_not_merged_is_refused(tmp_path):
    granite = Project(tmp_path / "rm", save_tiny_model(tmp_path / "granite", "granite"), train={"objective": "rm"})
    assert "no reward model of the type granite" in str(document("plan", granite.recipe, code=2)["problems"])
    weights = save_tiny_model(tmp_path / "renamed") / "model.safetensors"
    save_file({name.replace("q_proj", "query"): t.clone() for name, t in load_file(weights).items()}, weights)
    problems = document("plan", Project(tmp_path / "sft", weights.parent).recipe, code=2)["problems"]
    assert "lack 2 of its weights, such as model.layers.0.self_attn.q_proj.weight" in problems[0]


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"learning_rate": 2}, "may diverge"),
        ({"learning_rate": 2e-9}, "may learn next to nothing"),
        ({"epochs": 100_000}, "1,000,000 steps, which is 100,000 passes"),
        ({"batch_size": 4096, "epochs": 1}, "ends at step 1, too soon"),
        ({"max_steps": 5000}, "train.epochs ends training at step 10"),
        ({"learning_rate": 2e-3, "epochs": 3}, None),
    ],
)
def test_settings_far_outside_reason_get_a_warning(settings, warning, tmp_path, tiny_model):
    notices = document("plan", Project(tmp_path, tiny_model, train=settings).recipe)["notices"]
    assert [warning in notice for notice in notices] == [True] * bool(warning)


def test_every_held_out_row_is_checked_before_training_and_when_the_metrics_change(project, local_runner):
    answers = [{"prompt": str(number), "response": "1"} for number in range(2000)]
    write_jsonl(project.folder / "eval.jsonl", [*answers, {"prompt": "The last", "response": "one"}])
    arguments = (project.recipe, "--set", "benchmark.metrics=valid_json")
    failed = document("run", *arguments, code=2)
    assert ("eval.jsonl, line 2001" in failed["error"], "adapter" in steps(failed)) == (True, False)
    project.run(until="tokenize")
    assert "eval.jsonl, line 2001" in document("plan", *arguments, code=2)["problems"][0]
