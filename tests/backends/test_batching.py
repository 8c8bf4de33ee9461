"""An ONNX engine writes several replies in one pass, and none of them changes another."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from tests.support.engines import Workbench, save_merged
from tests.support.families import MODELS, uneven_model
from tunelathe.backends.onnx import caches, runtime
from tunelathe.backends.onnx.batcher import Batcher
from tunelathe.backends.onnx.binding import Feed
from tunelathe.backends.onnx.messages import Request
from tunelathe.backends.onnx.runtime import Passes
from tunelathe.backends.onnx.session import OnnxSession
from tunelathe.backends.onnx.shortcuts import PREFIX_FILE
from tunelathe.data.constraint import Constraint
from tunelathe.errors import InputError
from tunelathe.files import write_json
from tunelathe.inference.sampling import Sampling
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.engines import Onnx

pytestmark = [pytest.mark.xdist_group("batching"), pytest.mark.usefixtures("builder_in_this_process")]
PREFIX = list(range(40, 50))
LONGEST = 16384


def build(folder, quantization):
    family, options = MODELS["smollm"]
    model = save_merged(folder / "model", model=uneven_model(family, options | {"max_position_embeddings": LONGEST}))
    engine = Workbench(Onnx(quantization=quantization), model, folder).build()
    write_json(engine / PREFIX_FILE, {"ids": PREFIX})
    return engine


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return build(tmp_path_factory.mktemp("batching"), "w8a8")


def prompts(count):
    draw = random.Random(0)
    return [
        PREFIX[: draw.choice([0, 10, 10])] + draw.choices(range(100, 200), k=draw.randint(1, 30)) for _ in range(count)
    ]


def tokens_of(session, prompt, steps=12, **options):
    """Each token with its exact probability."""
    tokens = []
    session.stream(prompt, steps, lambda *_: None, Sampling(**options), tokens.append)
    return tokens


def watched():
    return mock.patch.object(Passes, "run", autospec=True, side_effect=Passes.run)


@pytest.mark.parametrize("quantization", ["w8a8", "int8", "int4", "none"])
def test_a_reply_is_the_same_to_the_last_bit_whatever_is_beside_it(quantization, tmp_path, monkeypatch):
    monkeypatch.setattr(caches, "_LEAST_ROOM", 16)  # so that caches grow, shrink and are taken over
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    engine = build(tmp_path, quantization)
    asked = [(prompt, 1 + number % 25) for number, prompt in enumerate(prompts(60))]
    alone = OnnxSession(engine)
    expected = [tokens_of(alone, *each) for each in asked]
    shared = OnnxSession(engine, 11)
    with ThreadPoolExecutor(14) as pool:
        assert list(pool.map(lambda each: tokens_of(shared, *each), asked)) == expected


def test_a_large_engine_is_loaded_once_and_replies_alike(engine, monkeypatch):
    assert runtime.Runtime(engine, shares=True).lone_graph
    monkeypatch.setattr(runtime, "_MOST_BYTES_LOADED_TWICE", 0)
    assert not runtime.Runtime(engine, shares=True).lone_graph
    alone, shared = OnnxSession(engine), OnnxSession(engine, 3)
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda prompt: tokens_of(shared, prompt), prompts(8)))
    assert replies == [tokens_of(alone, prompt) for prompt in prompts(8)]


def test_requests_share_passes(engine):
    session = OnnxSession(engine, 8)
    session.timed(prompts(8), 1)
    with watched() as run:
        session.timed(prompts(8), 10)
    assert [len(call.args[1]) for call in run.call_args_list] == [4] * 20


def test_two_passes_run_side_by_side(engine, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    session = OnnxSession(engine, 8)
    expected = session.generate(prompts(6), 1)
    both, run = threading.Barrier(2, timeout=60), Passes.run

    def meeting(passes, feeds, **options):
        assert len(feeds) == 3
        both.wait()
        return run(passes, feeds, **options)

    with mock.patch.object(Passes, "run", meeting):
        assert session.generate(prompts(6), 1) == expected


@pytest.mark.parametrize("threads", [2, 4, 5])
def test_a_long_cache_gives_the_same_bits_in_both_graphs(engine, threads, monkeypatch):
    """The model has four heads, and the runtime splits so long a cache among any threads beyond those."""
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    passes = Passes(runtime.Runtime(engine, shares=True))
    passes.resize(0, LONGEST)
    passes.caches[0][...] = np.random.default_rng(0).normal(size=passes.caches[0].shape)
    alone, shared = (passes.run({0: Feed(LONGEST - 1, [7])}, is_alone=is_alone)[0] for is_alone in (True, False))
    assert np.array_equal(alone, shared)


def test_a_slot_is_kept_until_its_cancelled_requests_pass_has_ended(engine, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    batcher = Batcher(engine, ChatTokenizer(engine), 2)
    held, other, late = ([100 + key] * 3 for key in range(3))
    may_end, run = threading.Event(), Passes.run
    groups = {}

    def holding(passes, feeds, **options):
        groups[feeds[0].tokens[0]] = passes
        assert feeds[0].tokens != held or may_end.wait(60)
        return run(passes, feeds, **options)

    with mock.patch.object(Passes, "run", holding):
        batcher.send(0, Request(held, 1))
        batcher.send(1, Request(other, 1))
        assert list(batcher.step()) == [1]
        batcher.send(0, None)
        batcher.send(2, Request(late, 1))
        assert list(batcher.step()) == [2]
        may_end.set()
        batcher.send(3, Request(other, 1))
        assert list(batcher.step()) == [3]
    assert groups[late[0]] is not groups[held[0]]


def test_they_share_none_where_that_would_change_a_logit(engine):
    run = Passes.run

    def uneven(passes, feeds, **options):
        return {slot: rows + np.float32(1e-3) * len(feeds) for slot, rows in run(passes, feeds, **options).items()}

    with mock.patch.object(Passes, "run", uneven):
        session = OnnxSession(engine, 8)
    with watched() as counted:
        assert session.generate(prompts(8), 4) == OnnxSession(engine).generate(prompts(8), 4)
    assert {len(call.args[1]) for call in counted.call_args_list} == {1}


def test_a_request_joins_one_that_is_under_way(engine):
    session = OnnxSession(engine, 2)
    first, second = prompts(2)
    joined = []

    def ask_meanwhile(token):
        if not joined:
            joined.append(tokens_of(session, second, 3, ignores_stop=True))

    with watched() as run:
        session.stream(first, 10, lambda *_: None, Sampling(ignores_stop=True), ask_meanwhile)
    assert len(joined[0]) == 3
    assert [len(call.args[1]) for call in run.call_args_list][-10:] == [1, 2, 2, 2, 1, 1, 1, 1, 1, 1]


def test_one_that_fails_or_is_cancelled_frees_its_slot_and_harms_none(engine):
    session = OnnxSession(engine, 2)
    (prompt,) = prompts(1)
    expected = tokens_of(session, prompt, 40, ignores_stop=True)
    together = threading.Barrier(4)

    def ask(kind):
        together.wait()
        if kind == "whole":
            return tokens_of(session, prompt, 40, ignores_stop=True)
        with pytest.raises(InputError):
            if kind == "broken":
                tokens_of(session, prompt, constraint=Constraint(grammar='root ::= "a" root2\nroot2 ::= root2 "b"\n'))
            elif kind == "beyond the vocabulary":
                tokens_of(session, [5, 10**6])
            else:
                session.stream(prompt, 40, mock.Mock(side_effect=InputError("gone")), Sampling(ignores_stop=True))
        return None

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, ["broken", "beyond the vocabulary", "cancelled", "whole"]))[-1] == expected
    with watched() as run:
        session.timed([prompt], 2)
    assert [list(call.args[1]) for call in run.call_args_list] == [[0], [0]]
