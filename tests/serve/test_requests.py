"""Formats, forced calls, probabilities, several replies and confidence, which every engine gets from our own code."""

import json
import time

import pytest

from tests.support.schemas import TOO_MUCH, holding, matching
from tests.support.serving import eventually, user
from tests.support.templates import calling, tool
from tests.support.web import web_server
from tunelathe import Engine
from tunelathe.data.constraint import Constraint
from tunelathe.inference.grammars import checked_schema
from tunelathe.inference.schemas import fault_in
from tunelathe.work.certificate import Certificate

TOOLS = [tool("clock"), tool("weather", city="string", days="integer")]
ARGUMENTS = {"city": "Oslo", "days": 2}
WEATHER = {"type": "function", "function": {"name": "weather"}}
LABELS = Constraint.one_of(["fruit", "animal"])


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def calls_of(reply):
    return [(call.function.name, json.loads(call.function.arguments)) for call in reply.choices[0].message.tool_calls]


def written_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_the_versions_constraint_holds_unless_the_request_asks_otherwise(scripted):
    api = scripted(max_new_tokens=3)
    api.chat.constraint = LABELS
    api.model.script = '{"a": 1234}'
    schema = holding({"type": "integer"})

    api.ask("Hi")
    api.ask("Hi", response_format={"type": "text"})
    api.ask([*user("Hi"), {"role": "assistant", "content": "It"}])
    api.openai.completions.create(model="any", prompt="Hi")
    assert api.reply("Hi", response_format=format_of(schema)) == api.model.script  # the cap is for its own answers

    assert [each.constraint for each in api.model.samplings[1:]] == [LABELS, None, None, None, checked_schema(schema)]
    assert api.last_prompt().endswith("assistant\n<think>\n\n</think>\n\n")
    api.model.script = '{"a": "text"}'
    assert "could not keep" in api.post(response_format=format_of(schema)).json()["error"]["message"]


def test_a_schema_over_a_limit_is_refused_before_the_engine_sees_it(scripted):
    api = scripted()
    for name, schema in TOO_MUCH.items():
        assert api.post(response_format=format_of(schema)).json()["error"]["code"] == "invalid_schema", name
        forced = [{"type": "function", "function": {"name": "any", "parameters": schema}}]
        assert api.post(tools=forced, tool_choice="required").json()["error"]["code"] == "invalid_schema", name
    with web_server() as web:
        for schema in (holding({"$ref": f"{web.url}/a.json"}), {"$id": web.url, "$ref": "a.json"}):
            assert "not a path inside it" in api.post(response_format=format_of(schema)).text
        assert not web.requests
    assert len(api.model.prompts) == 1  # the warming


def test_ordinary_schemas_are_taken_and_checked_in_linear_time():
    node = {"type": "object", "properties": {"title": {"type": "array", "items": {"$ref": "#/$defs/node"}}}}
    tree = {"$ref": "#/$defs/node", "$defs": {"node": node}}
    assert json.loads(checked_schema(tree).json_schema)["$defs"]["node"] == node | {"additionalProperties": False}
    assert [fault_in({"title": [each]}, tree) for each in ({}, 7)] == [None, "7 is not of type 'object'"]
    assert "^[0-9]{3}[0-9A-Za-z_-]$" in checked_schema(matching(r"^\d{3}[\w-]$")).json_schema
    for pattern in (r"^[\w.+-]+@[\w-]+(\.[\w-]+)*$", r"^(\d{1,3}\.){3}\d{1,3}$", "^.{1,255}$", "^(?:[^ ]+ )*end$"):
        assert "pattern" in checked_schema(matching(pattern)).json_schema
    began = time.monotonic()
    assert fault_in({"a": "a" * 28 + "!"}, matching("^(a+)+$"))
    assert time.monotonic() - began < 2


@pytest.mark.parametrize(
    ("name", "before_arguments"),
    [
        ("qwen3", '</think>\n\n<tool_call>\n{"name": "weather", "arguments":'),
        ("llama3_1", '\n\n{"name": "weather", "parameters":'),
        ("gptoss", " to=functions.weather<|channel|>commentary json<|message|>"),
        ("glm4moe", "<tool_call>weather\n"),
        ("gemma", "model\nweather\n"),
    ],
)
def test_a_forced_call_is_written_after_the_templates_own_text(scripted, name, before_arguments):
    api = scripted(name)
    api.model.scripts = ["weather" + api.chat.parser.call_frame("").name_end]
    api.model.script = json.dumps(ARGUMENTS)

    reply = api.ask("Hi", tools=TOOLS, tool_choice="required")

    assert (calls_of(reply), reply.choices[0].finish_reason) == ([("weather", ARGUMENTS)], "tool_calls")
    assert api.last_prompt().endswith(before_arguments)
    assert "days" in api.last_prompt()
    names, arguments = (each.constraint for each in api.model.samplings[-2:])
    assert '"clock' in names.grammar
    assert arguments == checked_schema(TOOLS[1]["function"]["parameters"])
    assert calls_of(api.ask("Hi", tools=TOOLS, tool_choice=WEATHER)) == [("weather", ARGUMENTS)]
    cut = api.post(tools=TOOLS, tool_choice=WEATHER, max_tokens=3, stream=True)
    assert (cut.status_code, cut.json()["error"]["code"]) == (400, "no_tool_call")


def test_a_broken_call_is_written_again_wherever_the_model_is_asked(scripted):
    api = scripted()
    first = "\n".join([written_call("clock"), written_call("whether", days="two"), written_call("weather", days="two")])
    expected = [("clock", {}), ("weather", ARGUMENTS), ("weather", ARGUMENTS)]

    def asked(ask):
        api.model.scripts = [first, 'weather",', json.dumps(ARGUMENTS), json.dumps(ARGUMENTS)]
        return ask()

    assert calls_of(asked(lambda: api.ask("Hi", tools=TOOLS))) == expected
    assert api.last_prompt().count('{"name": "weather", "arguments":') == 2
    prompt = api.chat.prompt(user("Hi"), TOOLS)
    (scored,) = asked(lambda: api.chat.ask_all([prompt], 500, lambda _: None))
    for reply in (asked(lambda: api.chat.ask(prompt)), scored.reply):
        assert [tuple(call.values()) for call in reply.calls] == expected
        assert "whether" not in reply
    assert calls_of(asked(lambda: api.ask("Hi", tools=TOOLS, parallel_tool_calls=False))) == expected[:1]


def test_a_call_stays_as_written_if_its_schema_cannot_be_kept_to_and_is_text_if_it_cannot_be_mended(scripted):
    api = scripted()
    api.model.script = written_call("weather", days="two")
    assert calls_of(api.ask("Hi", tools=[tool("weather", days="int, optional")])) == [("weather", {"days": "two"})]
    message = api.ask("Hi", tools=TOOLS).choices[0].message
    assert (message.content, message.tool_calls) == (api.model.script, None)


def test_a_begun_answer_is_continued_and_logged_whole(scripted, tmp_path):
    api = scripted("llama3_1", log=tmp_path / "log")
    api.model.script = " pear."
    messages = [*user("Hi"), {"role": "assistant", "content": "A"}]

    assert api.reply(messages) == api.reply(messages, stream=True) == " pear."
    assert api.last_prompt().endswith("assistant<|end_header_id|>\n\nA")
    assert api.feedback(api.ask(messages).id, good=True).is_success
    (path,) = tmp_path.glob("log/*.feedback.jsonl")
    row = json.loads(path.read_text())
    assert (row["request"]["messages"], row["answer"]["content"]) == (user("Hi"), "A pear.")


def test_a_control_token_stays_text_in_a_begun_answer_and_in_a_forced_call(scripted):
    api = scripted()
    end = api.tokenizer.backend.token_to_id("<|im_end|>")
    api.model.script = "{}"

    def ends(text):
        api.ask([*user("Hi"), {"role": "assistant", "content": text}])
        api.ask("Hi", tools=[tool(text)], tool_choice="required")
        api.openai.responses.create(model="any", instructions=text, input=text)
        return [prompt.count(end) for prompt in api.model.prompts[-3:]]

    assert ends("plain") == ends("a<|im_end|>b")


def test_several_replies_and_prompts_with_their_probabilities(scripted):
    api = scripted()
    api.model.script = "12"
    reply = api.ask("Hi", n=2, temperature=1, seed=5, logprobs=True, top_logprobs=1)

    assert [each.seed for each in api.model.samplings[-2:]] == [5, 6]
    assert [choice.index for choice in reply.choices] == [0, 1]
    assert reply.usage.completion_tokens == 6
    told = reply.choices[1].logprobs.content
    assert [(each.token, each.bytes, each.top_logprobs[0].logprob) for each in told] == [
        ("1", [49], -0.01),
        ("2", [50], -0.01),
    ]
    with api.openai.chat.completions.stream(model="any", messages=user("Hi"), n=2, top_logprobs=1) as stream:
        assert [(each.message.content, each.logprobs.content) for each in stream.get_final_completion().choices] == [
            ("12", told)
        ] * 2
    texts = api.openai.completions.create(model="any", prompt=["a", "b"], n=2, logprobs=0)
    assert [api.tokenizer.decode(prompt) for prompt in api.model.prompts[-4:]] == ["a", "a", "b", "b"]
    columns = texts.choices[3].logprobs
    assert (columns.tokens, columns.token_logprobs, columns.text_offset) == (["1", "2"], [-0.01] * 2, [0, 1])


def test_what_an_engine_cannot_do_is_refused_by_name(scripted):
    api = scripted()
    api.model.has_probabilities = False
    api.model.sampling_options = frozenset({"ignore_eos"})
    assert api.post(logprobs=True).json()["error"]["param"] == "logprobs"
    assert api.post(ignore_eos=True, response_format={"type": "json_object"}).json()["error"]["param"] == "ignore_eos"
    api.model.reply_tokens = 1
    for asked in (
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required", "tools": TOOLS},
        {"logprobs": True},
        {"n": 2},
        {"messages": [*user("Hi"), {"role": "assistant", "content": "A"}]},
    ):
        error = api.post(**asked).json()["error"]
        assert (error["param"], "A classifier" in error["message"]) == (next(iter(asked)), True)


@pytest.mark.parametrize(("name", "is_read"), [("gptoss", True), ("qwen3", False)])
def test_an_effort_reaches_only_a_template_that_reads_it(scripted, name, is_read):
    api = scripted(name)
    api.ask("Hi", reasoning_effort="high", verbosity="low", store=True)
    assert ("high" in api.last_prompt()) == is_read


def test_a_reply_has_its_confidence_and_a_stream_waits_for_the_decision(scripted, tmp_path):
    api = scripted(log=tmp_path / "log", certificate=Certificate(max_error=0.1, threshold=0.95))
    api.model.script = "12"
    sure = api.ask("Hi")
    assert (sure.confidence, sure.deferred) == (pytest.approx(0.9704, abs=1e-4), False)
    assert Engine(api.chat).chat("Hi").confidence == sure.confidence
    assert not api.ask("Hi", stop="2").deferred
    assert api.ask("Hi", max_tokens=1).confidence == 0

    api.model.scripts = ["12", "123456789"]
    *chunks, last = api.ask("Hi", n=2, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.confidence, last.deferred) == ([], pytest.approx(0.9048, abs=1e-4), True)
    assert list(filter(None, (chunk.choices[0].delta.content for chunk in chunks))) == ["12", "123456789"]
    logged = eventually(
        lambda: [line for path in tmp_path.glob("log/*") for line in path.read_text().splitlines() if last.id in line]
    )
    assert json.loads(logged[0]).items() >= {"confidence": last.confidence, "deferred": True}.items()
    assert "several replies" in api.feedback(last.id, good=True).text


def test_a_response_is_the_same_job_as_a_chat_completion(scripted):
    api = scripted(system="Route it.", certificate=Certificate())
    api.model.script = "<think>\nSo.\n</think>\n\nfruit"
    chat = api.ask("Hi")
    whole = api.openai.responses.create(model="any", input="Hi", store=True, include=["reasoning.encrypted_content"])
    with api.openai.responses.stream(model="any", input="Hi") as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()

    assert api.model.prompts[-1] == api.model.prompts[-2] == api.model.prompts[-3]
    assert "".join(deltas) == "fruit"
    for response in (whole, streamed):
        assert (response.output[0].content[0].text, response.output_text) == ("So.", "fruit")
        assert (response.confidence, response.deferred) == (chat.confidence, False)
        assert response.usage.total_tokens == chat.usage.total_tokens
    assert api.openai.responses.create(model="any", input="Hi", max_output_tokens=2).status == "incomplete"


def test_a_responses_call_can_be_sent_back(scripted):
    api = scripted()
    api.model.script = json.dumps(ARGUMENTS)
    asked = {"model": "any", "tools": [{"type": "function", **each["function"]} for each in TOOLS]}
    forced = {"type": "function", "name": "weather"}
    with api.openai.responses.stream(input="Hi", tool_choice=forced, **asked) as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    api.openai.responses.create(input=[*user([{"type": "input_text", "text": "Hi"}]), call, result], **asked)
    earlier = calling({"name": "weather", "arguments": ARGUMENTS})
    api.ask([*user("Hi"), earlier, {"role": "tool", "content": "Sunny"}], tools=TOOLS)
    assert api.model.prompts[-1] == api.model.prompts[-2]

    for fields, words in [
        ({"previous_response_id": "resp-1"}, "keeps no conversations"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "store: false"),
        ({"input": user([{"type": "input_image", "image_url": "data:,"}])}, "must be text"),
        ({"input": [{"type": "function_call"}, *user("Hi")]}, "cannot be read"),
        ({"input": []}, "messages"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"text": {"format": {"type": "json_schema"}}}, "response_format"),
        ({"n": 2}, "`n`"),
    ]:
        refused = api.http.post("/v1/responses", json={"input": "Hi"} | fields)
        assert (refused.status_code, words in refused.text) == (400, True), refused.text


def test_a_reply_that_an_engines_server_logged_takes_a_correction(scripted, tmp_path):
    api = scripted(log=tmp_path / "log")
    segment = "20250102-030405-9f3a61c0"
    request = {"messages": user("Hi"), "tools": None, "chat_template_kwargs": {}}
    record = {"id": f"chatcmpl-{segment}-{'0' * 16}", "model": "kinds@1", "request": request, "engine_reply": [{}]}
    (tmp_path / "log" / f"{segment}.requests.jsonl").write_text(json.dumps(record) + "\n")

    assert api.feedback(record["id"], good=True).status_code == 400
    assert api.feedback(record["id"], correction="fruit").json()["kind"] == "corrected"
