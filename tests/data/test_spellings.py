"""Turns, masks, tools and tokenizer folders as other tools write them give what their authors meant."""

import json
import re

import pytest
from transformers import AutoTokenizer

from tests.support.data import read
from tests.support.projects import command, write_jsonl
from tests.support.templates import calling, described_model, template, tool
from tunelathe.errors import InputError
from tunelathe.models.tokenizer import ChatTokenizer

ASK = {"role": "user", "content": "When is the ferry?"}
FIND = {"name": "find", "arguments": {"pier": "north"}}
TOOL = tool("find", pier="string")
DECLARED = {key: TOOL["function"][key] for key in ("name", "description")}
SCHEMA = TOOL["function"]["parameters"]


def said(content, **more):
    return {"role": "assistant", "content": content} | more


@pytest.fixture
def rows(tmp_path):
    return lambda *values, **options: read(write_jsonl(tmp_path / "a.jsonl", values), **options)


@pytest.fixture
def shown(rows, tiny_model, tmp_path):
    """A row's text under a template, with what is trained in [[ ]], or else why it is rejected."""

    def show(name, *turns, train_on="assistant", **columns):
        tokenizer = ChatTokenizer(described_model(tmp_path / name, tiny_model, template(name)))
        found = rows({"messages": list(turns)} | columns, tokenizer=tokenizer, train_on=train_on)
        if found.rejected:
            return found.rejected[1]
        sequence = found.rows[0].tokens.sequences[-1]
        runs = [
            (tokenizer.decode(sequence.input_ids[slice(*run.span())]), run[0][0])
            for run in re.finditer(b"\0+|\1+", bytes(sequence.trained))
        ]
        return "".join(f"[[{text}]]" if is_trained else text for text, is_trained in runs)

    return show


@pytest.mark.parametrize(
    "mask",
    [
        {"loss_scale": 0},
        {"loss_scale": 0.0},
        {"trainable": False},
        {"masked": True},
        {"lossMask": "false"},
        {"step_loss_mask": 0},
    ],
)
def test_a_masked_turn_is_not_trained(mask, shown):
    text = shown("smollm2", ASK, said("Two.", **mask), ASK, said("Noon.", masked=False))
    assert re.findall(r"\[\[(.*?)]]", text) == ["Noon.<|im_end|>"]


def detail(*spans):
    return [dict(zip(("begin_offset", "end_offset", "train"), span, strict=True)) for span in spans]


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3"])
@pytest.mark.parametrize(
    "answer",
    [
        said("think, no: pear", train_detail=detail((0, 9, False), (10, 14, True))),
        said("think, no: pear", training_detail=detail((10, 14, True))),
        said([{"type": "text", "text": "think, no:", "train": False}, {"type": "text", "text": " pear"}]),
        said([{"type": "text", "text": "think, no:", "weight": 0}, {"type": "text", "text": " pear", "weight": 1}]),
    ],
)
def test_masked_parts_are_given_and_not_trained(name, answer, shown):
    assert re.search(r"think, no:\[\[ pear<\|\w+\|>]]$", shown(name, ASK, answer))
    assert shown(name, ASK, answer, train_on="all").count("[[") == 1


def test_a_turn_whose_every_part_is_masked_is_not_trained(shown):
    assert shown("smollm2", ASK, said([{"type": "text", "text": "No.", "train": False}])).startswith(
        "no assistant turn"
    )
    assert "must be 0 or 1" in shown("smollm2", ASK, said("No.", loss_scale=2))
    assert "train_detail is not" in shown("smollm2", ASK, said("No.", train_detail=detail((7, 9, True))))


def test_keys_that_have_no_effect_are_named(rows):
    part = {"type": "text", "text": "Noon.", "mood": "sure"}
    call = {"function": FIND, "type": "function", "priority": 1}
    turns = [ASK | {"train": True}, said([part], channel="final", refusal=None), ASK, said("", tool_calls=[call])]
    notices = rows({"messages": [ASK, said("Noon.")]}, {"messages": turns}).notices
    assert re.findall(r"'([^']*)' \(a.jsonl, line 2\)", notices) == [
        "a weight in a user turn",
        "mood",
        "channel",
        "priority",
    ]
    assert "no effect" not in rows({"messages": [ASK, calling(FIND), {"role": "tool", "content": "1"}]}).notices


def test_entities_are_not_taken_for_parts(rows):
    assert "the key 'label'" in rows({"prompt": "Who?", "response": [{"text": "Ann", "label": "PER"}]}).rejected[1]


def test_tools_go_where_the_template_reads_them(shown):
    listed = '[{"name":"find"}]'
    system = {"role": "system", "content": "Be brief."}
    assert f"Be brief.<|tool|>{listed}<|/tool|>" in shown("phi4_mini", system | {"tools": listed}, ASK, said("Noon."))
    assert f"<|tool|>{json.dumps([TOOL['function']])}<" in shown("phi4_mini", ASK, said("Noon."), tools=[TOOL])
    assert f". <functions>{listed}<" in shown("olmo3_instruct", system | {"functions": listed}, ASK, said("Noon."))
    for turns in ([system | {"tools": listed}, ASK], [ASK | {"functions": [{"name": "find"}]}]):
        assert '<tools>\n{"type": "function", "function": {"name": "find"}}' in shown("qwen3", *turns, said("Noon."))
        assert shown("smollm2", *turns, said("Noon.")) == "the chat template drops the list of tools"


def test_calls_written_as_python_are_trained_under_any_template(shown):
    written = "find(from='north', late=true)\nwait()"
    turns = [ASK, said(None, function_calls=written), {"role": "environment", "content": "12"}, said("Noon.")]
    assert f"[[<function_calls>{written}</function_calls>" in shown("olmo3_instruct", *turns[:2])
    assert "environment\n12<|im_end|>" in shown("olmo3_instruct", *turns)
    assert '"arguments": {"from": "north", "late": true}}' in shown("qwen2_5", *turns)
    assert "drops tool calls" in shown("smollm2", *turns[:2])
    assert "name(key=value)" in shown("olmo3_instruct", ASK, said(None, function_calls="find(north"))


@pytest.mark.parametrize(
    "answer",
    [
        said("<think>\nIt is nine.\n</think>\n\nNoon."),
        *(said("Noon.", **{key: "It is nine."}) for key in ("reasoning_content", "reasoning", "thinking")),
        said([{"type": "thinking", "thinking": "It is nine."}, {"type": "text", "text": "Noon."}]),
    ],
)
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_nothink", "qwen3_8", "deepseek_r1_distill"])
def test_reasoning_is_trained_in_one_think_block(name, answer, shown):
    text = shown(name, ASK, answer).rpartition(ASK["content"])[2]
    assert re.search(r"(\[\[<think>\n|<think>\n\[\[)It is nine.\n</think>\n\nNoon.", text)
    assert text.count("think>") == 2


def test_a_rows_template_arguments_reach_the_template(shown):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert shown("qwen3", ASK, said("Noon."), **off).endswith("<think>\n\n</think>\n\n[[Noon.<|im_end|>]]")
    assert "thinking switched off" in shown("qwen3", ASK, said("Noon.", thinking="Hm."), **off)
    assert "cannot set 'messages'" in shown("qwen3", ASK, said("Noon."), chat_template_kwargs={"messages": []})


GEMINI = {
    "system_instruction": {"parts": [{"text": "Be brief."}]},
    "tools": [{"functionDeclarations": [TOOL["function"]]}],
    "contents": [
        {"role": "user", "parts": [{"text": "When is "}, {"text": "the ferry?"}]},
        {"role": "model", "parts": [{"functionCall": {"name": "find", "args": FIND["arguments"]}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "find", "response": {"hour": 12}}}]},
        {"role": "model", "parts": [{"text": "So.", "thought": True}, {"text": "Noon."}]},
    ],
}
BEDROCK = {
    "system": [{"text": "Be brief."}],
    "toolConfig": {"tools": [{"toolSpec": DECLARED | {"inputSchema": {"json": SCHEMA}}}]},
    "messages": [
        {"role": "user", "content": [{"text": ASK["content"]}]},
        said([{"toolUse": {"toolUseId": "1", "name": "find", "input": FIND["arguments"]}}]),
        {"role": "user", "content": [{"toolResult": {"toolUseId": "1", "content": [{"json": {"hour": 12}}]}}]},
        said([{"reasoningContent": {"reasoningText": {"text": "So."}}}, {"text": "Noon."}]),
    ],
}
ANTHROPIC = {
    "system": "Be brief.",
    "tools": [DECLARED | {"input_schema": SCHEMA}],
    "messages": [
        ASK,
        said([{"type": "tool_use", "id": "1", "name": "find", "input": FIND["arguments"]}]),
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": '{"hour": 12}'}]},
        said([{"type": "thinking", "thinking": "So."}, {"type": "text", "text": "Noon."}]),
    ],
}
SWIFT = {
    "tools": json.dumps([TOOL]),
    "messages": [
        {"role": "system", "content": "Be brief."},
        ASK,
        {"role": "tool_call", "content": json.dumps(FIND)},
        {"role": "tool_response", "content": '{"hour": 12}'},
        said("Noon.", reasoning_content="So."),
    ],
}


@pytest.mark.parametrize("row", [GEMINI, BEDROCK, ANTHROPIC, SWIFT])
def test_each_makers_agent_rows_are_one_conversation(row, rows):
    found = rows(row)
    (example,) = found.examples
    assert [turn["role"] for turn in example.messages] == ["system", "user", "assistant", "tool", "assistant"]
    assert found.texts == [["Be brief.", ASK["content"], "", '{"hour": 12}', "Noon."]]
    assert (example.messages[2]["tool_calls"][0]["function"], example.tools) == (FIND, [TOOL])
    assert (example.messages[4]["reasoning_content"], "no effect" in found.notices) == ("So.", False)


@pytest.mark.parametrize("part", [{"inlineData": {"data": "AA"}}, {"fileData": {}}, {"image": {"format": "png"}}])
def test_their_media_are_refused(part, rows):
    assert "only text" in rows({"contents": [{"role": "user", "parts": [part]}, said("Noon.")]}).rejected[1]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, said("Noon.")], "rejected_response": "Never."},
        {"messages": [ASK, said("Noon.")], "rejected_messages": [ASK, said("Never.")]},
        {"query": ASK["content"], "response": "Noon.", "rejected_response": "Never."},
    ],
)
def test_a_rejected_answer_beside_a_rows_own_makes_a_pair(row, rows):
    found = rows(row)
    (pair,) = found.examples
    assert (found.report["objective"], pair.messages) == ("dpo", [ASK])
    assert (pair.chosen, pair.rejected) == ([said("Noon.")], [said("Never.")])
    assert rows(row, objective="sft").texts == [[ASK["content"], "Noon."]]


SPANS = {"text": ["at noon", "noon"], "answer_start": [3, 6]}


@pytest.mark.parametrize("answers", [SPANS, [{"text": "at noon", "answer_start": 3}], json.dumps(SPANS)])
def test_a_spans_text_is_the_answer(answers, rows):
    assert rows({"context": "Go at noon.", "question": "When?", "answers": answers}).texts == [
        ["When?\nGo at noon.", "at noon"]
    ]


@pytest.mark.parametrize("keys", [("version", "data"), ("data", "version"), ("licence", "data")])
@pytest.mark.parametrize("indent", [None, 1])
def test_nested_questions_are_rows(keys, indent, tmp_path):
    questions = [{"question": text, "answers": [{"text": text[::-1], "answer_start": 0}]} for text in ("ab", "cd")]
    articles = [{"title": "Boats", "paragraphs": [{"context": "ba dc", "qas": questions}]}]
    (tmp_path / "a.json").write_text(json.dumps({k: articles if k == "data" else "2" for k in keys}, indent=indent))
    assert read(tmp_path / "a.json").texts == [["ab\nba dc", "ba"], ["cd\nba dc", "dc"]]


def test_messages_of_a_tree_are_not_pre_training_texts(rows):
    tree = [
        {"parent_id": None, "role": "prompter", "text": "Hi."},
        {"parent_id": "a", "role": "assistant", "text": "Yes?"},
    ]
    for objective in (None, "sft", "pt"):
        with pytest.raises(InputError, match="single messages of a tree"):
            rows(*tree, objective=objective)
    assert rows({"role": "engineer", "text": "Builds boats."}).report["objective"] == "pt"


def test_a_text_beside_its_class_is_offered_as_prompt_and_response(rows):
    values = [{"id": n, "lang": "en", "text": f"Ticket {n}", "queue": ("billing", "other")[n % 2]} for n in range(6)]
    found = rows(*values)
    assert (found.report["objective"], found.texts[1]) == ("sft", ["Ticket 1", "other"])
    assert "columns: {prompt: text, response: queue}" in found.notices
    with pytest.raises(InputError, match=r"columns: \{prompt: text, response: queue\}.*objective: pt"):
        rows(*values, objective="sft")
    assert rows(*values, objective="pt").examples[0].text == "Ticket 0"
    assert rows(*({"id": n, "lang": "en", "text": "A page."} for n in range(6))).report["objective"] == "pt"


def test_held_out_rows_take_the_shared_system_prompt_and_those_under_another_are_named(tmp_path):
    train = write_jsonl(
        tmp_path / "train.jsonl", [{"prompt": str(n), "response": "a", "system": "Sort."} for n in range(4)]
    )
    held_out = [{"prompt": "x", "response": "a", "system": system} for system in ("Sort.", "", "Rank.")]
    found = read(train, eval=str(write_jsonl(tmp_path / "eval.jsonl", held_out)))
    assert [texts[0] for texts in found.texts[:3]] == ["Sort.", "Sort.", "Rank."]
    assert re.search("1 held-out rows differ .* system prompt.* eval.jsonl, line 3", found.notices)
    assert "system prompt" not in read(train, eval=str(train)).notices


@pytest.mark.parametrize("place", ["added_tokens_decoder", "added_tokens.json", "additional_special_tokens"])
def test_tokens_beside_tokenizer_json_are_those_of_transformers(place, tiny_model, tmp_path):
    settings = {
        "added_tokens_decoder": {"316": {"content": "<deck>"}, "315": {"content": "<pier>"}},
        "additional_special_tokens": ["<pier>", "<deck>"],
    }
    folder = described_model(tmp_path / "model", tiny_model, None, **{k: v for k, v in settings.items() if k == place})
    if place.endswith(".json"):
        (folder / place).write_text(json.dumps({"<deck>": 316, "<pier>": 315}))
    tokenizer = ChatTokenizer(folder)
    tokenizer.save(saved := tmp_path)
    ids = [AutoTokenizer.from_pretrained(each).encode("<pier><deck>") for each in (folder, saved)]
    assert [*ids, *tokenizer.encode(["<pier><deck>"])] == [[315, 316]] * 3


@pytest.mark.parametrize("place", ["list", "folder", "chat_template.json", "processor_config.json"])
def test_templates_are_found_wherever_transformers_keeps_them(place, tiny_model, tmp_path):
    named = {"default": template("smollm2"), "tool_use": template("qwen2_5")}
    listed = [{"name": name, "template": source} for name, source in named.items()]
    folder = described_model(tmp_path / "model", tiny_model, None, chat_template=listed if place == "list" else None)
    if place == "folder":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(named["tool_use"])
        (folder / "chat_template.jinja").write_text(named["default"])
    elif place != "list":
        (folder / place).write_text(json.dumps({"chat_template": named["tool_use"]}))
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [ASK, calling(FIND)], "tools": [TOOL]}])
    assert "[[<tool_call>" in command("data", path, "--model", folder).stdout
    ChatTokenizer(folder).save(tmp_path)
    theirs, ours = AutoTokenizer.from_pretrained(folder), ChatTokenizer(tmp_path).template
    for tools in (None, [TOOL]) if place in ("list", "folder") else ():
        turns = [ASK, said("Noon.")]
        assert ours.render(turns, prompt=False, tools=tools) == theirs.apply_chat_template(turns, tools, tokenize=False)
