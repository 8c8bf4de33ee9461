"""What every backend must do. TensorRT-LLM takes part through stand-ins; the others really run."""

from dataclasses import replace

import pytest

from tests.support import needs
from tests.support.engines import Workbench, cases_for, save_merged
from tests.support.models import random_model, save_tokenizer
from tests.support.stages import run_stage
from tests.support.tensorrt import StandIn
from tests.support.training import inputs_for, row, train_and_merge
from tunelathe.backends.protocol import tokenizer_folder
from tunelathe.data.answer_shape import ConstraintFinder
from tunelathe.data.predictions import PREDICTIONS, parse_rows
from tunelathe.data.tokens import write_cases
from tunelathe.evaluation.speed import queued, speed_figures
from tunelathe.files import file_sha256, write_json
from tunelathe.inference.session import Capacity, Timing
from tunelathe.inference.torch_session import TorchSession, torch_next_tokens
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.engines import ENGINE_TYPES, Gguf, Onnx, TensorRtLlm
from tunelathe.work.kinds import Fidelity, Generate, Load, Quality, Speed

pytestmark = pytest.mark.usefixtures("builder_in_this_process")

ENGINES = {
    "onnx": (Onnx(quantization="none"), None),
    "onnx-w8a8": (Onnx(quantization="w8a8"), None),
    "gguf": (Gguf(quantization="f16"), None),
    "tensorrt-engine": (
        TensorRtLlm(runtime="engine", quantization="fp8", kv_cache="float8", tensor_parallel=2),
        "1.2.1",
    ),
    "tensorrt-pytorch": (TensorRtLlm(scheduling="static"), "1.3.0"),
}
NEW_TOKENS = 6
CONSTRAINED = {
    "labels": ['say "hi"', "a\\b", "größe", "x ::= y # z"],
    "JSON": ['{"a": "x", "b": null}', '{"a": "y", "b": null}', '{"a": "x"}', '{"a": "y"}'],
}
ANSWERS = ["fruit", "7 animals", "the horse is an animal", "pear é"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its second stop token is one that it writes a few tokens into its first reply. Its RoPE base is no default."""
    folder = tmp_path_factory.mktemp("conformance")
    weights = random_model(rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    ids = cases_for(save_tokenizer(folder / "plain"))[0].prompt_ids
    for _ in range(3):
        ids = ids + torch_next_tokens(weights, ids, [0]).best

    def with_stop(target):
        write_json(save_tokenizer(target) / "generation_config.json", {"eos_token_id": ids[-1]})
        return target

    return save_merged(folder / "model", model=weights, tokenizer=with_stop)


@pytest.fixture(scope="module")
def tuned(model):
    return TorchSession(model, ChatTokenizer(model))


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    base = save_merged(folder / "base")
    rows = [[row(case.prompt_ids + case.answer_ids, len(case.answer_ids))] for case in cases_for(base, ANSWERS)]
    return train_and_merge(inputs_for(folder, base, rows), method="full", epochs=80, learning_rate=3e-3)[1]


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ENGINES])
def kind(request):
    return ENGINES[request.param]


def workbench(kind, model, folder, patch):
    engine, version = kind
    if engine.backend == "gguf":
        needs.program("llama-server")
    bench = Workbench(engine, model, folder, version and StandIn(folder / "tools", patch, version).machine)
    bench.build()
    return bench


@pytest.fixture(scope="module")
def bench(kind, model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield workbench(kind, model, tmp_path_factory.mktemp("bench"), patch)


@pytest.fixture(scope="module")
def session(bench):
    with bench.session(Capacity(4, 128)) as session:
        yield session


@pytest.fixture(scope="module")
def prompts(model):
    return [case.prompt_ids for case in cases_for(model)]


def test_every_backend_takes_part():
    assert {engine.backend for engine, _ in ENGINES.values()} == set(ENGINE_TYPES)


def test_it_carries_the_tokenizer_that_training_used(bench, model):
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert file_sha256(tokenizer_folder(bench.inputs["engine"]) / name) == file_sha256(model / name)


def test_prompts_of_different_lengths_get_the_tuned_models_replies(session, tuned, prompts):
    replies = session.generate(prompts, NEW_TOKENS)

    assert replies == [tuned.generate([prompt], NEW_TOKENS)[0] for prompt in prompts]
    assert {reply.stopped for reply in replies} == {True, False}


@pytest.mark.parametrize("answers", CONSTRAINED.values(), ids=CONSTRAINED)
def test_a_random_model_keeps_to_a_versions_constraint(kind, session, model, prompts, answers):
    if kind[1]:
        pytest.skip("TensorRT-LLM's stand-in has no grammars")
    finder = ConstraintFinder()
    for answer in answers * 20:
        finder.add(answer, "")

    replies = session.generate(prompts, 100, finder.constraint)

    for reply in replies:
        text = "".join(ChatTokenizer(model).decode(reply.token_ids).split())
        assert any(each.startswith(text) for each in ("".join(answer.split()) for answer in answers)), text
        assert text and reply.evidence[0] < 0


def test_timing_runs_on_past_a_stop_token(session, prompts):
    for timing in session.timed(prompts[:2], NEW_TOKENS):
        assert timing.output_tokens == NEW_TOKENS
        assert timing.sent < timing.first_token <= timing.last_token


def test_streaming_gives_the_reply_as_text(session, model, prompts):
    """A random model writes broken characters. Runtimes show those differently, and may hold back a broken end."""

    for prompt in prompts:
        pieces = []
        session.stream(prompt, NEW_TOKENS, lambda text, _, pieces=pieces: pieces.append(text))
        reply = ChatTokenizer(model).decode(session.generate([prompt], NEW_TOKENS)[0].token_ids)
        whole, streamed = (text.encode("ascii", "ignore") for text in (reply, "".join(pieces)))
        assert whole.startswith(streamed)
        assert len(whole) - len(streamed) <= (2 if "\ufffd" in reply[-3:] else 0)


def test_a_model_that_has_learned_its_rows_gets_them_right_as_an_engine(kind, learned, tmp_path, monkeypatch):
    bench = workbench(kind, learned, tmp_path, monkeypatch)
    *cases, last = cases_for(learned, ANSWERS)
    write_cases(bench.inputs["eval"], [*cases, replace(last, reference="another answer")])

    bench.run(Generate)
    scored, _ = run_stage(Quality(metrics=["exact_match"]), bench.inputs, tmp_path)

    assert [row["reply"] for row in parse_rows((scored.outputs["predictions"] / PREDICTIONS).read_bytes())] == ANSWERS
    assert (scored.metrics["quality"], scored.metrics["stopped"]) == ({"exact_match": 0.75}, 1)


def test_fidelity(bench):
    fidelity = bench.run(Fidelity)["fidelity"]
    # A random model's likeliest tokens nearly tie, so rounding to 8 bits reorders a few.
    top1, kl = (0.8, 1e-3) if bench.engine.quantization == "w8a8" else (1, 1e-4)
    assert fidelity["top1"] >= top1
    assert fidelity["token_ids_match"]
    assert fidelity["kl"] is None if bench.engine.backend == "tensorrt-llm" else fidelity["kl"] < kl


def test_speed(bench):
    speed = bench.run(Speed, benchmark=Load(concurrency=[1, 3]), hardware="any")["speed"]
    assert [figures["concurrency"] for figures in speed] == [1, 3]
    for figures in speed:
        assert figures["output_tokens_per_s"] > 0
        assert all(0 < figures[name]["p50"] <= figures[name]["p99"] for name in ("ttft_ms", "tpot_ms"))


def test_clients_of_an_engine_that_writes_one_reply_at_a_time_wait_their_turn():
    written = [Timing(0, second + 0.5, second + 1, 10) for second in range(16)]
    alone, together = (speed_figures(queued(written, clients)) for clients in (1, 4))

    assert alone["output_tokens_per_s"] == together["output_tokens_per_s"] == 10
    assert (alone["latency_ms"]["p50"], together["latency_ms"]["p50"]) == (1000, 4000)
    assert (alone["ttft_ms"]["p50"], together["ttft_ms"]["p50"]) == (500, 3500)
