"""The shared prefix and the drafts save passes, and change no reply."""

import json
import shutil
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import Workbench, save_merged
from tests.support.families import MODELS, uneven_model
from tunelathe.backends.onnx import BACKEND, caches
from tunelathe.backends.onnx.drafter import Drafter
from tunelathe.backends.onnx.drafts import DRAFTS_FILE, Drafts
from tunelathe.backends.onnx.names import SLOTTED_GRAPH, TRIMMED_GRAPH
from tunelathe.backends.onnx.runtime import Passes
from tunelathe.backends.onnx.session import OnnxSession
from tunelathe.backends.onnx.shortcuts import PREFIX_FILE, shared_prefix
from tunelathe.data.constraint import Constraint, literal
from tunelathe.data.tokens import Sequence, write_sequences
from tunelathe.files import write_json
from tunelathe.inference import torch_session
from tunelathe.inference.grammars import Grammars
from tunelathe.inference.sampling import Sampling
from tunelathe.inference.torch_session import TorchSession
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.engines import Onnx
from tunelathe.work.defaults import Defaults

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
    """A float32 engine whose labels are the model's own replies to TAUGHT, so that its drafts are often right."""
    bench = Workbench(Onnx(quantization="none"), model, model.parent)
    (train := model.with_name("train")).mkdir()
    with write_sequences(train) as writer:
        for prompt in TAUGHT:
            reply = plain_reply(tuned, prompt).token_ids
            for number in range(5):
                writer.add([row([*prompt, 110 + number], reply)])
    bench.inputs["train"] = train
    folder = bench.build()
    write_json(folder / PREFIX_FILE, {"ids": PREFIX})
    return folder


@pytest.fixture(scope="module")
def sessions(built):
    added = shutil.ignore_patterns(DRAFTS_FILE, PREFIX_FILE, TRIMMED_GRAPH, SLOTTED_GRAPH)  # as the oldest engines
    bare = shutil.copytree(built, built.with_name("bare"), ignore=added)
    return OnnxSession(built, 3), OnnxSession(bare)


@seeded
@given(PROMPTS)
def test_float32_replies_are_the_same_with_them_and_without(sessions, tuned, prompts):
    fast, bare = (session.generate(prompts, NEW_TOKENS) for session in sessions)
    assert fast == bare == [plain_reply(tuned, prompt) for prompt in prompts]


def test_they_save_passes_and_tokens(sessions):
    passes = []
    for session in sessions:
        session.generate(TAUGHT[:1], NEW_TOKENS)
        with mock.patch.object(Passes, "run", autospec=True, side_effect=Passes.run) as run:
            session.generate(TAUGHT[1:2], NEW_TOKENS)
        passes.append([call.args[1][0].kept for call in run.call_args_list])
    assert (passes[0][0], passes[1][0]) == (len(PREFIX), 0)
    assert 2 * len(passes[0]) <= len(passes[1])


def test_a_reply_that_outgrows_its_room_or_is_cancelled_harms_none(built, sessions, monkeypatch):
    monkeypatch.setattr(caches, "_LEAST_ROOM", 1)
    cramped = OnnxSession(built, 2)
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


def test_the_prefix_is_the_template_and_the_defaults(model):
    tokenizer = ChatTokenizer(model)
    prefix = tokenizer.decode(shared_prefix(tokenizer, Defaults(system="Sort it.")))
    assert prefix == "<|im_start|>system\nSort it.<|im_end|>\n<|im_start|>user\n"


def learned(model, pairs):
    tokenizer = ChatTokenizer(model)
    return Drafts.learn([row(*tokenizer.encode(list(pair))) for pair in pairs], tokenizer, 0.2)


def held(model, drafts):
    """Every character that the table's tokens spell."""
    tokens = drafts.shared_tokens | {guess for guess, _ in drafts.table.values()}
    return set("".join(ChatTokenizer(model).decode([token]) for token in tokens if token >= 0))


def test_drafts_hold_jsons_keys_and_copy_its_values_from_the_prompt(model):
    pairs = [(f"Z{n}Q owes XK", f'{{"who": "Z{n}Q", "what": ["XK", 77]}}') for n in range(100, 130)]
    drafts = learned(model, [*pairs, *((f"{n}", '{"JJ": 1}') for n in range(4))])
    assert set("whoat") <= held(model, drafts) <= set('{}[]":, whoat')

    tokenizer = ChatTokenizer(model)
    prompt, start = tokenizer.encode(["Z987Q owes XK", '{"who": "Z9'])
    drafter = Drafter(drafts, prompt)
    assert tokenizer.decode(drafter.draft(16)).startswith('{"who":')
    for token in start:
        drafter.add(token)
    assert tokenizer.decode(drafter.draft(2)) == "87"


def test_the_key_after_a_value_is_drafted_from_the_key_before_it(model):
    keys = [("a", "x"), ("b", "y")]
    drafts = learned(model, [(f"{n}", json.dumps({one: f"Q{n}", two: n})) for n in range(20) for one, two in keys])
    tokenizer = ChatTokenizer(model)
    for one, two in keys:
        drafter = Drafter(drafts, [40])
        for token in tokenizer.encode([f'{{"{one}": "ZZZZZZZZZZZZ",'])[0]:
            drafter.add(token)
        drafter._kept = drafter._expected  # a value that no row has lowers its trust
        assert tokenizer.decode(drafter.draft(16)).startswith(f' "{two}":')


def test_what_a_constraint_forces_is_drafted_and_what_it_forbids_is_not(model):
    tokenizer = ChatTokenizer(model)
    drafts = learned(model, [(f"Ticket {n}", "billing") for n in range(40)])

    def drafted(*labels):
        constraint = Constraint(grammar=f"root ::= {' | '.join(map(literal, labels))}\n")
        matcher = Grammars(tokenizer).matcher(constraint, tokenizer.backend.get_vocab_size())
        return tokenizer.decode(Drafter(drafts, [40], matcher).draft(16))

    assert drafted("XKZQ1", "XKZQ2") == "XKZQ"
    assert drafted("billed", "billow", "X") == "bill"


def test_a_whole_label_is_drafted_from_its_prompts_words(model, tmp_path):
    pairs = [(f"{word} {n}", label) for n in range(10) for word, label in (("XK", "billing"), ("ZQ", "bugs"))]
    learned(model, [(prompt, f"{label}<|im_end|>") for prompt, label in [*pairs, ("W XK", "billing")]]).save(tmp_path)
    tokenizer = ChatTokenizer(model)
    drafts = Drafts.load(tmp_path, tokenizer)
    drafted = [tokenizer.decode(Drafter(drafts, prompt).draft(16)) for prompt in tokenizer.encode(["XK 77", "ZQ 77"])]
    assert drafted == ["billing", "bugs"]
    (rare,) = tokenizer.encode(["W"])[0]
    assert not any(rare in counts for counts in drafts.labels.to_json()["counts"])


LABELLED = [(f"Ticket {n}", "billing") for n in range(40)]


@pytest.mark.parametrize(
    ("pairs", "characters"),
    [
        (LABELLED, "billing"),
        ([*LABELLED, ("Code?", "It is QX. Again: QX. QX. QX. QX. QX.")], "billing"),
        ([*LABELLED, *[("Code?", "QX")] * 9], "billing"),
        ([*LABELLED, *((f"Code {n}?", "QX") for n in range(4))], "billing"),
        ([*LABELLED, *((f"Is qx number {n}?", "QX") for n in range(9))], "billing"),
        ([(f"Letter {n}", f"Dear QX, it is {n}") for n in range(40)], ", "),
        ([(f"Letter {n}", "QX" if n < 9 else f"{n}") for n in range(40)], ""),
    ],
    ids=["labels", "one row", "one row repeated", "four rows", "copied", "free text", "among other answers"],
)
def test_drafts_hold_labels_and_no_rows_own_text(model, pairs, characters):
    assert held(model, learned(model, pairs)) <= set(characters + ", :")
    assert set(characters) - set(", ") <= held(model, learned(model, pairs))


def test_the_drafts_of_release_0_1_load(model, tmp_path):
    labels = {"labels": [], "rows": [], "counts": {}, "chance": 0.0}
    stored = {"least_chance": 0.2, "copying": [0.1, 0.2, 0.3], "table": [[[-1], 90, 0.9]], "labels": labels}
    write_json(tmp_path / DRAFTS_FILE, stored)
    assert Drafter(Drafts.load(tmp_path, ChatTokenizer(model)), [50]).draft(4) == [90]


def test_an_export_leaves_out_shortcuts_that_were_built_from_rows(built, tmp_path):
    shutil.copy(built / DRAFTS_FILE, tmp_path)
    write_json(tmp_path / PREFIX_FILE, {"ids": PREFIX})
    BACKEND.write_defaults(tmp_path, Defaults())
    assert [path.name for path in tmp_path.glob("*.json")] == [DRAFTS_FILE]


def test_drafts_stop_where_they_are_wrong(model):
    drafter = Drafter(Drafts.learn([row([50, n], [90, 91]) for n in range(100, 120)], ChatTokenizer(model), 0.2), [50])
    lengths = []
    for token in range(100, 130):
        drafter.add(90)
        lengths.append(len(drafter.draft(1)))
        drafter.add(token)
    assert (lengths[0], lengths[-1]) == (1, 0)
