"""The shared prefix and the drafts save passes, and change no reply."""

import shutil
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import Workbench, save_merged
from tests.support.families import MODELS, uneven_model
from tunelathe.data.tokens import Sequence, write_sequences
from tunelathe.engines import torch_session
from tunelathe.engines.onnx import session as onnx_session
from tunelathe.engines.onnx.drafts import DRAFTS_FILE, Drafter, Drafts
from tunelathe.engines.onnx.labels import LabelGuesser
from tunelathe.engines.onnx.prefix import PREFIX_FILE, shared_prefix
from tunelathe.engines.onnx.session import TRIMMED_GRAPH, OnnxSession
from tunelathe.engines.session import Sampling
from tunelathe.engines.torch_session import TorchSession
from tunelathe.files import read_json
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.engines import Onnx

pytestmark = [pytest.mark.xdist_group("shortcuts"), pytest.mark.usefixtures("builder_in_this_process")]
PREFIX, NEW_TOKENS = list(range(40, 60)), 12
TAUGHT = [[*PREFIX, first, 70] for first in range(100, 104)]
TOKENS = st.lists(st.integers(100, 105), min_size=1, max_size=6)
PROMPTS = st.lists(
    st.one_of(
        st.sampled_from(TAUGHT), st.builds(lambda kept, rest: PREFIX[:kept] + rest, st.sampled_from([0, 9, 20]), TOKENS)
    ),
    min_size=1,
    max_size=4,
)
seeded = settings(max_examples=25, derandomize=True, deadline=None)


def row(prompt, answer):
    return Sequence(prompt + answer, [False] * len(prompt) + [True] * len(answer))


def plain_reply(model, prompt):
    with mock.patch.object(torch_session, "_LEAST_SHARED", 10**6):
        model._prefix = [], None
        return model.generate([prompt], NEW_TOKENS)[0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_merged(tmp_path_factory.mktemp("shortcuts") / "model", model=uneven_model("llama", {}))


@pytest.fixture(scope="module")
def tuned(model):
    return TorchSession(model, ChatTokenizer(model))


@pytest.fixture(scope="module")
def built(model, tuned):
    """A float32 engine whose training answers are the model's own replies, so that its drafts are often right."""
    bench = Workbench(Onnx(quantization="none"), model, model.parent)
    (train := model.with_name("train")).mkdir()
    with write_sequences(train) as writer:
        for prompt in TAUGHT * 5:
            writer.add([row(prompt, plain_reply(tuned, prompt).token_ids)])
    bench.inputs["train"] = train
    return bench.build()


@pytest.fixture(scope="module")
def sessions(built):
    added = shutil.ignore_patterns(DRAFTS_FILE, PREFIX_FILE, TRIMMED_GRAPH)  # release 0.1's engines have none of them
    bare = shutil.copytree(built, built.with_name("bare"), ignore=added)
    return OnnxSession(built), OnnxSession(bare)


@seeded
@given(PROMPTS)
def test_float32_replies_are_the_same_with_them_and_without(sessions, tuned, prompts):
    fast, bare = (session.generate(prompts, NEW_TOKENS) for session in sessions)
    assert fast == bare == [plain_reply(tuned, prompt) for prompt in prompts]


def test_they_save_passes_and_tokens(built, sessions):
    assert read_json(built / PREFIX_FILE)["ids"] == PREFIX
    passes = []
    for session in sessions:
        session.generate(TAUGHT[:1], NEW_TOKENS)
        cache = onnx_session._Cache
        with mock.patch.object(cache, "logits", autospec=True, side_effect=cache.logits) as logits:
            session.generate(TAUGHT[1:2], NEW_TOKENS)
        passes.append([call.args[1] for call in logits.call_args_list])
    assert (passes[0][0], passes[1][0]) == (len(PREFIX), 0)
    assert 2 * len(passes[0]) <= len(passes[1])


def test_a_reply_that_outgrows_its_room_or_is_cancelled_harms_none(built, sessions, monkeypatch):
    monkeypatch.setattr(onnx_session, "_SPARE_ROOM", 1)
    cramped = OnnxSession(built)
    with pytest.raises(KeyboardInterrupt):
        cramped.stream(TAUGHT[0], 60, mock.Mock(side_effect=KeyboardInterrupt))
    assert cramped.generate(TAUGHT, 60) == sessions[1].generate(TAUGHT, 60)


def test_sampling_follows_its_seed_and_its_limits(sessions):
    def text(**options):
        pieces = []
        sessions[0].stream(TAUGHT[0], NEW_TOKENS, lambda piece, _: pieces.append(piece), Sampling(**options))
        return "".join(pieces)

    assert text(temperature=5, seed=1) == text(temperature=5, seed=1) != text(temperature=5, seed=2)
    assert text(temperature=5, top_k=1) == text(temperature=5, top_p=1e-9) == text(temperature=1e-9) == text()


@pytest.fixture(scope="module", params=["llama-3", "gemma-3", "gpt-2"])
def torch_sessions(request, tmp_path_factory):
    folder = save_merged(tmp_path_factory.mktemp("torch") / "model", model=uneven_model(*MODELS[request.param]))
    return [TorchSession(folder, ChatTokenizer(folder)) for _ in range(2)]


@seeded
@given(PROMPTS)
def test_torch_gives_the_same_replies_from_a_shared_prefix(torch_sessions, prompts):
    cached, plain = torch_sessions
    assert cached.generate(prompts, NEW_TOKENS) == [plain_reply(plain, prompt) for prompt in prompts]


def test_torch_computes_a_shared_prefix_once(model):
    session, widths = TorchSession(model, ChatTokenizer(model)), []
    session.generate(TAUGHT[:2], 1)
    embedding = session._model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].shape[1])):
        session.generate(TAUGHT[2:], 1)
        session.generate(TAUGHT[:1], 1)
    assert widths == [2, 2]


def test_the_prefix_is_the_one_that_saves_the_most():
    rows = [row([*PREFIX, 7 if n < 6 else n, n, 70], [1]) for n in range(10)] + [row([9, 9, 9], [1])]
    assert shared_prefix(rows) == PREFIX
    assert shared_prefix(rows[:1] * 5) == shared_prefix([]) == []


def test_drafts_copy_from_the_prompt_and_hold_nothing_that_one_answer_alone_has(model):
    rows = [row([50, n, n + 1, n + 2, 70], [90, n, n + 1, n + 2]) for n in range(100, 200, 5)]
    drafts = Drafts.learn(rows, ChatTokenizer(model), 0.2)
    assert {token for token, _ in drafts.table.values()} == {90}
    drafter = Drafter(drafts, [50, 210, 211, 212, 70])
    assert drafter.draft(5) == [90]
    drafter.add(90)
    drafter.add(210)
    assert drafter.draft(2) == [211, 212]


def test_drafts_stop_where_they_are_wrong(model):
    drafter = Drafter(Drafts.learn([row([50], [90, 91])] * 20, ChatTokenizer(model), 0.2), [50])
    lengths = []
    for token in range(100, 130):
        drafter.add(90)
        lengths.append(len(drafter.draft(1)))
        drafter.add(token)
    assert (lengths[0], lengths[-1]) == (1, 0)


def test_a_label_is_drafted_whole_from_the_prompts_words(model, tmp_path):
    labels = {60: [90, 91], 61: [90, 92], 62: [93]}
    rows = [row([*labels, word, n, 70], label) for word, label in labels.items() for n in range(100, 120)]
    rows += [row([*labels, 60, 130, 70], [90, 91]), row([*labels, 63, 70], [94])] * 3
    Drafts.learn(rows, tokenizer := ChatTokenizer(model), 0.5, len(labels)).save(tmp_path)
    drafts = Drafts.load(tmp_path, tokenizer)

    assert {word: Drafter(drafts, [*labels, 140, word, 70]).draft(2) for word in labels} == labels
    assert drafts.labels.counts.keys() == {drafts.word(token).lower() for token in (*labels, 70)}
    assert sorted(drafts.labels.labels) == sorted(labels.values())
    (mistaken := Drafter(drafts, [*labels, 61, 70])).add(93)
    assert mistaken.draft(2) == []


def test_no_word_of_a_prompt_is_kept_where_answers_do_not_recur(model):
    rows = [row([50, 60 + n % 2, 70], [n, n + 1]) for n in range(100, 160)]
    assert Drafts.learn(rows, ChatTokenizer(model), 0.2).labels == LabelGuesser()
