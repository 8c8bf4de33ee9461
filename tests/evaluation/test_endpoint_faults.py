"""An endpoint's answer is whole, is asked for again, is the row's fault, or ends the run. Only the first is stored."""

import contextlib
import json
import random
import re
import socket
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import tunelathe
from tests.support.endpoint import completion, is_control, question
from tests.support.projects import KINDS, rows, write_jsonl
from tunelathe.errors import InputError, TransientError, TunelatheError
from tunelathe.inference.chat_model import Question
from tunelathe.inference.endpoint import open_endpoint
from tunelathe.site.endpoint import Endpoint
from tunelathe.work.kinds import Generate

pytestmark = pytest.mark.usefixtures("site")
THOUGHT = "It may be a stone."
TIGER = "42 Is the tiger"


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr("tunelathe.inference.endpoint.connection._FIRST_WAIT_SECONDS", 0)


def kind(body):
    return "{}" if is_control(body) else KINDS[question(body).split()[-1]]


def limit(body):
    return body.get("max_tokens") or body["max_completion_tokens"]


def evaluated(**options):
    return tunelathe.evaluate("endpoint:big", "rows.jsonl", **options)


def score(**options):
    return evaluated(**options)["results"][0]["quality"]["exact_match"]


def ask(served, prompts, answers, max_new_tokens=None, **settings):
    """The chat model by itself, which spares a run's steps."""
    endpoint = Endpoint(url=served.url, model="some-model", **settings)
    work = Generate(engine=None, endpoint=endpoint, max_new_tokens=max_new_tokens)
    conversations = [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in prompts]
    questions = list(map(Question, conversations))
    with open_endpoint(endpoint, work, answers) as chat_model:
        return chat_model.answer(questions, max_new_tokens or 512, lambda _: None)


def texts(answered):
    return [str(each.reply) for each in answered]


def thinking(body, text):
    """A model that needs 3,000 tokens to think, and shows that in one of three ways."""
    cut = [
        completion("", "length", reasoning_content=THOUGHT),
        completion(f"<think>{THOUGHT}", "length"),
        completion(text[:2], "length") | {"usage": {"completion_tokens_details": {"reasoning_tokens": 500}}},
    ]
    return cut[len(question(body)) % 3] if limit(body) < 3000 else completion(text, reasoning=THOUGHT)


def spent(reply, tokens):
    return reply | {"usage": {"completion_tokens": tokens}}


def needing(tokens, cut):
    """A model that gives `cut(limit)` until it has so many tokens."""
    return lambda body, text: cut(limit(body)) if limit(body) < tokens else text


def opened_in_the_prompt(body, text):
    if limit(body) > 3000:
        return f"{THOUGHT}\n</think>\n\n{text}"
    return completion(" ".join(f"Perhaps {number}." for number in range(limit(body))), "length")


def small_context(body, text):
    said = (
        "'max_tokens' or 'max_completion_tokens' is too large: 512. This model's maximum context length is 512 tokens "
        "and your request has 20 input tokens (512 > 512 - 20)."
    )
    return (400, {}, said) if body.keys() & {"max_tokens", "max_completion_tokens"} else text


def newer_api(body, text):
    if "max_tokens" in body:
        return 400, {}, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    return (400, {}, {"message": "Only 1 is supported.", "param": "temperature"}) if "temperature" in body else text


SPELLINGS = {
    "plain": lambda body, text: text,
    "closing tag": lambda body, text: f"{THOUGHT}\n</think>\n\n{text}",
    "both tags": lambda body, text: f"<think>{THOUGHT}</think>{text}",
    "parts": lambda body, text: completion(
        [
            {"type": "thinking", "thinking": [{"type": "text", "text": THOUGHT}]},
            {"type": "text", "text": text[:2]},
            {"type": "output_text", "text": text[2:]},
        ]
    ),
    "no finish_reason": lambda body, text: completion(text, None),
    "infinite logprobs": lambda body, text: completion(text) | {"logprobs": [float("-inf")]},
    "long thought": thinking,
    "newer API": newer_api,
    "thought": lambda body, text: f"<thought>{THOUGHT}</thought>{text}",
    "thinking": lambda body, text: f"\n<thinking>\n{THOUGHT}\n</thinking>\n{text}",
    "reasoning": lambda body, text: f"<reasoning>{THOUGHT} </reasoning>{text}",
    "brackets": lambda body, text: f"[THINK]{THOUGHT}[/THINK]{text}",
    "two blocks": lambda body, text: f"<think></think><reasoning>{THOUGHT}</reasoning>{text}",
    "closing tag in the line": lambda body, text: f"{THOUGHT}</think>{text}",
    "channels": lambda body, text: (
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>{text}<|return|>"
    ),
    "only the final channel": lambda body, text: f"<|channel|>final<|message|>{text}",
    "COMPLETE": lambda body, text: completion(text, "COMPLETE"),
    "opened in the prompt": opened_in_the_prompt,
    "small context": small_context,
    "stop at the limit": needing(3000, lambda most: spent(completion("an"), most)),
    "no finish_reason at the limit": needing(
        3000, lambda most: spent({"choices": [{"message": {"content": "an"}}]}, most)
    ),
    "stop inside the reasoning": needing(3000, lambda most: f"<think>{THOUGHT}"),
    "length with no message": needing(3000, lambda most: {"choices": [{"finish_reason": "length", "index": 0}]}),
    "out of room in a 400": needing(
        3000,
        lambda most: (400, {}, "Could not finish the message because max_tokens or model output limit was reached."),
    ),
    "under the thinking budget": needing(
        10_000, lambda most: (400, {}, "`max_tokens` must be greater than `thinking.budget_tokens`.")
    ),
}
PASSING = {
    "broken off": lambda text: completion(text[:2], "error"),
    "aborted": lambda text: completion(text[:2], "abort"),
    "unfinished": lambda text: completion(f"{text[:2]}{random.random()}", None),
    "error in the choice": lambda text: {"choices": [completion(text[:2])["choices"][0] | {"error": {"code": 502}}]},
    "half a body": lambda text: json.dumps(completion(text)).encode()[:60],
    "no body": lambda text: b"",
    "no choices": lambda text: {"choices": []},
    "throttled in a 200": lambda text: (200, {}, {"message": "Slow down.", "code": 429}),
    "timed out in a 200": lambda text: {"error": "The request took too long."},
    "throttled": lambda text: (429, {"Retry-After-Ms": "1"}, "Slow down."),
    "throttled, with an offer": lambda text: (429, {}, "Rate limit reached. Upgrade in your billing settings."),
    "no key for the ending": lambda text: {"choices": [{"message": {"content": f"{text[:2]}{random.random()}"}}]},
    "long queue": lambda text: (400, {}, "The queue is too long."),
    "busy": lambda text: (400, {}, "All context window slots are busy."),
    "exhausted": lambda text: (200, {}, "The context size pool is exhausted, try later."),
    "down": lambda text: (503, {}, "Down."),
}
LASTING = {
    "no credit": (400, {}, "Your balance has run out."),
    "no credit for a long prompt": (400, {}, "This prompt is too long for the credit that is left."),
    "no credit in a 200": (200, {}, {"message": "Pay first.", "code": 402}),
    "flagged account": (400, {}, "Your account has been flagged for violating our content policy."),
    "limit out of range": (400, {}, "Invalid max_tokens value: it is too long for the context length."),
    "denied": (403, {}, "Not in this country."),
    "retired": (404, {}, "That model is retired."),
}
REJECTED = {
    "too long": (400, {}, {"message": "Shorten it.", "code": "context_length_exceeded"}),
    "too long in a 200": (200, {}, "The prompt is too long."),
    "too large": (413, {}, "No."),
    "Groq's length": (400, {}, "Please reduce the length of the messages or completion."),
    "Groq's size": (
        413,
        {},
        {
            "message": "Request too large for model `m` on tokens per minute (TPM): Limit 6000, Requested 14368. "
            "Upgrade to Dev Tier today at https://console.groq.com/settings/billing",
            "code": "rate_limit_exceeded",
        },
    ),
    "OpenAI's size": (429, {}, "Request too large for m on tokens per min (TPM): Limit 30000, Requested 342389."),
    "DashScope": (400, {}, "Range of input length should be [1, 30720]"),
    "DeepSeek": (400, {}, "Content Exists Risk"),
    "OpenRouter": (403, {}, 'm requires moderation on OpenAI. Your input was flagged for "harassment".'),
    "unheard of": (422, {}, "Nein."),
}
EMPTY = {"null": spent(completion(None), 0), "no text": spent(completion(""), 0), "no usage": completion(None)}
UNUSABLE = {
    "prohibited": {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]},
    "unsafe": completion(None, "SAFETY"),
    "malformed call": completion(None, "MALFORMED_FUNCTION_CALL"),
    "filtered": completion("an", "content_filter"),
    "refused": completion(None, refusal="I will not."),
    "half an emoji": completion("animal \ud83d"),
    "half its bytes": json.dumps(completion("animal X")).encode().replace(b"X", b"\xf0\x9f"),
    "deep": b'{"choices": [{"message": {"content": "animal", "x": %s}}]}' % (b"[" * 200 + b"]" * 200),
    "deeper": b"[" * 100_000,
    "deep arguments": completion(None, tool_calls=[{"function": {"name": "f", "arguments": '{"a":' * 5000}}]),
    "NaN in arguments": completion(None, tool_calls=[{"function": {"name": "f", "arguments": '{"a": NaN}'}}]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_of_a_reply_gives_its_text_and_is_paid_for_once(big, spelling):
    big.reply = lambda body: SPELLINGS[spelling](body, kind(body))
    stored, prompts = {}, ["Is the pear", "Is the tiger", "Is the   plum"]

    answered = ask(big, prompts, stored)

    assert [(each.reply, each.stopped) for each in answered] == [("fruit", True), ("animal", True), ("fruit", True)]
    assert {each.reply.reasoning for each in answered} <= {"", THOUGHT}
    big.bodies = []
    assert (texts(ask(big, prompts, stored)), big.bodies) == (texts(answered), [])


@pytest.mark.parametrize("fault", PASSING)
def test_a_passing_fault_is_asked_again_and_one_that_lasts_stores_nothing(big, fault):
    stored = {}
    big.reply = lambda body: PASSING[fault]("animal")
    with pytest.raises(TransientError):
        ask(big, [TIGER], stored, retries=1)
    assert (len(big.bodies), stored) == (2, {})

    big.reply = lambda body: PASSING[fault]("animal") if len(big.bodies) == 3 else "animal"
    assert texts(ask(big, [TIGER], stored)) == ["animal"]


@pytest.mark.parametrize("fault", UNUSABLE)
def test_an_unusable_reply_costs_only_its_own_row(big, fault):
    stored = {}
    big.reply = lambda body: UNUSABLE[fault] if question(body) == TIGER else kind(body)

    lost, kept = ask(big, [TIGER, "Is the pear"], stored)

    assert (lost.reply, bool(lost.refusal), kept.reply) == ("", True, "fruit")
    assert (len(stored), len(big.bodies)) == (1, 2)


@pytest.mark.parametrize("fault", REJECTED)
def test_a_rejection_is_the_rows_if_it_comes_again_after_a_control_was_answered(big, fault):
    stored = {}
    big.reply = lambda body: REJECTED[fault] if question(body) == TIGER else kind(body)

    lost, kept = ask(big, [TIGER, "Is the pear"], stored, concurrency=1)

    assert (lost.reply, bool(lost.refusal), kept.reply, len(stored)) == ("", True, "fruit", 1)
    assert list(map(is_control, big.bodies)) == [False, True, False, False]


@pytest.mark.parametrize("fault", [*REJECTED.values(), *EMPTY.values()], ids=[*REJECTED, *EMPTY])
def test_a_rejection_that_passes_costs_no_row(big, fault):
    big.reply = lambda body: fault if len(big.bodies) == 1 else kind(body)
    assert texts(ask(big, [TIGER], {})) == ["animal"]


@pytest.mark.parametrize("fault", LASTING | REJECTED | EMPTY)
@pytest.mark.parametrize("first", ["animal", completion("an", "length")], ids=["next row", "more room"])
def test_whatever_its_words_a_fault_that_every_request_meets_ends_the_run(big, fault, first):
    stored = {}
    big.reply = lambda body: first if len(big.bodies) == 1 else (LASTING | REJECTED | EMPTY)[fault]
    with pytest.raises(InputError, match="Its answers so far are stored"):
        ask(big, [TIGER, "Is the pear"], stored, concurrency=1)
    assert len(stored) == (first == "animal")


@pytest.mark.parametrize("reply", [*EMPTY.values(), "<think>", f"<think>{THOUGHT}", spent(completion("[THINK]So"), 9)])
def test_a_row_that_never_gets_an_answer_is_lost_and_not_stored(big, reply):
    stored = {}
    big.reply = lambda body: reply if question(body) == TIGER else kind(body)
    lost, kept = ask(big, [TIGER, "Is the pear"], stored, retries=0)
    assert (bool(lost.refusal), kept.reply, len(stored)) == (True, "fruit", 1)


def test_a_limit_of_the_users_is_lowered_to_what_the_model_has_and_counts_when_reached(big):
    big.reply = lambda body: small_context(body, "animal")
    assert texts(ask(big, [TIGER], {}, 512)) == ["animal"]

    big.reply = lambda body: spent(completion("an"), 7)
    assert [each.stopped for own in (7, 8) for each in ask(big, [TIGER], {}, own)] == [False, True]


@pytest.mark.parametrize(
    "answer",
    [
        "Some models end their reasoning with </think> and then answer.",
        "The closing tag is </think>",
        "Split at `</think>` first.",
        "Split at the tag (</think>) first.",
        'Call text.split("</think>")\nand take the last.',
        "It goes between <think> and\n</think>\nin the reply.",
        "It ends so:\n```\n</think>\n```",
        "<verdict>\n<reasoning>It is red.</reasoning>\n</verdict>",
    ],
)
@pytest.mark.parametrize("before", ["", f"<think>{THOUGHT}</think>", f"{THOUGHT}\n</think>\n"])
def test_an_answer_that_speaks_of_a_tag_stays_whole(big, before, answer):
    stored = {}
    big.reply = lambda body: before + answer
    assert texts(ask(big, [TIGER], stored)) == texts(ask(big, [TIGER], stored)) == [answer]


def test_a_reply_that_repeats_itself_gets_more_room_once(big):
    big.reply = lambda body: completion("and so on " * limit(body), "length")
    (answered,) = ask(big, [TIGER], {})
    assert (answered.stopped, list(map(limit, big.bodies))) == (False, [512, 2048])


def test_stored_answers_with_no_models_name_are_not_mixed_with_a_named_models(big):
    stored = {}
    ask(big, [TIGER, "Is the horse"], stored)
    stored = dict.fromkeys(stored, completion("stone")["choices"][0])  # as 0.1.0 stored them

    assert texts(ask(big, [TIGER, "Is the horse"], stored)) == ["stone", "stone"]
    assert texts(ask(big, [TIGER, "Is the horse", "Is the pear"], stored)) == ["animal", "animal", "fruit"]


def test_a_400_that_is_not_about_the_row_ends_the_run_and_only_the_rest_is_asked_next_time(big, site):
    site(concurrency=1)
    big.reply = lambda body: kind(body) if len(big.bodies) <= 6 else LASTING["no credit"]
    with pytest.raises(InputError, match="answered 400: Your balance has run out"):
        score()

    big.reply, big.bodies = kind, []
    assert (score(), len(big.bodies)) == (1, 4)


def test_a_reply_is_refused_at_its_size(big):
    big.reply = lambda body: b" " * (9 * 2**20)
    with pytest.raises(InputError, match="over the limit of 8 MiB"):
        ask(big, [TIGER], {})


def test_only_a_401_blames_the_key(big):
    big.reply = lambda body: LASTING["denied"]
    with pytest.raises(InputError, match=r"Not in this country\. Access was denied") as raised:
        ask(big, [TIGER], {})
    assert "key" not in str(raised.value)


@pytest.mark.parametrize(("own", "limits"), [(100, [100]), (None, [512, 2048, 8192, 32768])])
def test_reasoning_that_fills_every_limit_is_named_and_not_stored(big, own, limits):
    stored = {}
    big.reply = lambda body: completion("", "length", reasoning_content=THOUGHT)
    with pytest.raises(InputError, match="whole limit on reasoning"):
        ask(big, [TIGER], stored, own)
    assert (list(map(limit, big.bodies)), stored) == (limits, {})


def test_a_reply_that_runs_on_is_cut_off_where_the_model_has_no_more_room(big):
    too_much = 400, {}, "max_tokens is too large: this model supports at most 1024 completion tokens."
    big.reply = lambda body: completion("and so on", "length") if limit(body) <= 1024 else too_much
    (answered,) = ask(big, [TIGER], {})
    assert (answered.reply, answered.stopped, len(big.bodies)) == ("and so on", False, 2)


def test_a_judge_that_reasons_gets_room_for_its_verdict(big):
    big.reply = lambda body: thinking(body, '{"score": 10}') if "reference" in question(body) else kind(body)
    result = evaluated(metrics=["judge"], overrides={"benchmark.judge.endpoint": "big"})
    assert result["results"][0]["quality"] == {"judge": 1}


@pytest.mark.parametrize("fragment", [completion("an", "error"), completion("", "length")])
def test_a_fragment_that_was_stored_is_asked_again(big, fragment):
    stored = {}
    big.reply = kind
    ask(big, [TIGER], stored)
    assert texts(ask(big, [TIGER], dict.fromkeys(stored, fragment["choices"][0]))) == ["animal"]


def test_the_time_limit_is_for_the_whole_request(big):
    ended = threading.Event()

    def trickle(request):
        request.send_response(200)
        request.end_headers()
        with contextlib.suppress(OSError):
            while not ended.is_set():
                request.wfile.write(b" ")
                time.sleep(0.02)
        request.reply = lambda *_: None
        return 200, {}, b""

    big.web.route = trickle
    try:
        with pytest.raises(TransientError, match=r"no whole reply within the 0\.2 s"):
            ask(big, [TIGER], {}, timeout_seconds=0.2, retries=0)
    finally:
        ended.set()


def test_a_score_is_that_of_todays_model_alone(big):
    big.reply = lambda body: completion("stone", model="old")
    assert score() == 0

    big.reply, big.bodies = lambda body: completion(kind(body), model="new"), []
    write_jsonl(Path("rows.jsonl"), rows([7, 31, 42]))
    assert (score(), len(big.bodies)) == (1, 15)

    big.reply = lambda body: completion(kind(body), model=kind(body))
    write_jsonl(Path("rows.jsonl"), rows([8]))
    with pytest.raises(InputError, match=r"several models \(animal, fruit\)"):
        score()


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_faults_ends_with_the_clean_results_or_the_servers_own_message(big, seed):
    chance = random.Random(seed)
    prompts = [row["prompt"] for row in rows(range(4))]
    spellings = {prompt: chance.choice(list(SPELLINGS.values())) for prompt in prompts}
    # Each prompt has its own stream of chances, so that the threads' order changes nothing.
    chances = {prompt: random.Random(chance.random()) for prompt in prompts}
    lasting = []
    lasting_share, said, stored = chance.choice([0, 0.03]), [], {}

    def reply(body):
        if lasting:
            return lasting[0]
        own = chances[question(body)]
        if own.random() < lasting_share:
            fault = own.choice(list(LASTING.values()))
            said.append(fault[2] if isinstance(fault[2], str) else fault[2]["message"])
            lasting.append(fault)
            return fault
        if own.random() < 0.3:
            return own.choice(list(PASSING.values()))(kind(body))
        return spellings[question(body)](body, kind(body))

    big.reply, clean = reply, [KINDS[prompt.split()[-1]] for prompt in prompts]
    try:
        assert texts(ask(big, prompts, stored, retries=30)) == clean
        assert not said
    except TunelatheError as error:
        assert any(message in str(error) for message in said)

    big.reply, big.bodies, paid = kind, [], len(stored)
    assert (texts(ask(big, prompts, stored)), len(big.bodies)) == (clean, len(prompts) - paid)


def test_headers_that_are_meant_for_openais_client_go_nowhere(big, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: the-gateways\nAuthorization: Bearer the-gateways")
    monkeypatch.setenv("BIG_KEY", "its-own")

    ask(big, [TIGER], {}, key_env="BIG_KEY")

    (headers,) = big.headers
    assert headers["Authorization"] == "Bearer its-own"
    assert "gateway" not in str(headers).lower()


def test_a_429_for_spent_credit_is_not_tried_again_and_names_billing(big):
    big.reply = lambda body: (429, {}, {"message": "You exceeded your current quota.", "type": "insufficient_quota"})

    with pytest.raises(InputError, match=r"current quota\. Check the account's billing") as caught:
        ask(big, [TIGER], {})

    assert len(big.bodies) == 1
    assert not isinstance(caught.value, TransientError)


def test_connecting_has_a_shorter_limit_than_a_reply(monkeypatch):
    monkeypatch.setattr("tunelathe.inference.endpoint.connection._CONNECT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:  # it never takes part in the handshake
        served = SimpleNamespace(url=f"https://127.0.0.1:{silent.getsockname()[1]}/v1")
        with pytest.raises(TransientError, match=r"does not answer \(ConnectTimeout\)"):
            ask(served, [TIGER], {}, timeout_seconds=20, retries=0)


@pytest.mark.parametrize(
    ("calls", "results", "order"),
    [
        ([None, None], [None, None], [0, 1]),
        (["call_a", "call_b"], ["call_b", "call_a"], [1, 0]),
        (["call_a", "call_b"], ["call_a", None], [0, 1]),
        (["call_a", "call_b"], ["call_b", "call_b"], [1, 1]),
        (["same", "same"], ["same", "same"], [0, 1]),
        ([None, None], ["x", "y"], [0, 1]),
    ],
)
def test_calls_and_their_results_are_tied_by_ids_that_mistral_takes(big, calls, results, order):
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    turn = [
        {"role": "user", "content": "Look twice."},
        {"role": "assistant", "content": "", "tool_calls": [call | {"id": own} if own else call for own in calls]},
        *({"role": "tool", "content": "Seen."} | ({"tool_call_id": own} if own else {}) for own in results),
    ]
    big.reply = lambda body: "animal"

    ask(big, [turn * 2], {})

    sent = big.bodies[0]["messages"]
    ids = [each["id"] for message in sent for each in message.get("tool_calls", ())]
    answered = [message["tool_call_id"] for message in sent if message["role"] == "tool"]
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", each) for each in ids)
    assert len(set(ids)) == 4
    assert answered == [ids[first + place] for first in (0, 2) for place in order]
