"""Whatever a real template trains is read back, or `plan` says why not. `pytest -s` prints the counts."""

import copy
import functools
import json
from collections import Counter

import pytest
import yaml

from tests.support.projects import document, write_jsonl
from tests.support.templates import MODEL_TEMPLATES, calling, described_model, template, tool
from tunelathe.data.example import RowError
from tunelathe.data.render import Renderer
from tunelathe.data.replies import ReplyParser, _by_schema
from tunelathe.metrics.built_in import METRICS, answers_of
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.planning import preflight
from tunelathe.planning.plan import make_plan
from tunelathe.planning.preview import take_sample
from tunelathe.recipe.load import load_recipe
from tunelathe.site.model import Site

QUESTION = {"role": "user", "content": "Is the ferry late?"}
TOOLS = [tool("ferry.find", pier="string", code="string", seats="integer"), tool("wait")]
FIND = {"name": "ferry.find", "arguments": {"pier": "north", "seats": 2}}
WAIT = {"name": "wait", "arguments": {}}
AWKWARD = {
    "name": "ferry.find",
    "arguments": {"pier": "a\"b\nc, d='x') \\ \u00e9 {1}", "code": "75001", "none": "", "seats": 2, "fare": -1.5}
    | {"late": True, "via": None, "stops": ["x, y", 1, True], "boat": {"name": "v", "decks": [{"a": None, "b": 2}]}},
}
ANSWERS = {
    "text": {"role": "assistant", "content": "By an hour."},
    "reasoning": {"role": "assistant", "content": "By an hour.", "reasoning": "It left at nine."},
    "think block": {"role": "assistant", "content": "<think>\nIt left at nine.\n</think>\n\nBy an hour."},
    "awkward call": calling(AWKWARD),
    "several calls": calling(WAIT, FIND, WAIT),
    "text and call": calling(FIND, content="By an hour."),
    "reasoning and call": calling(FIND, thinking="It left at nine."),
}


@pytest.fixture
def parts(tiny_model, tmp_path):
    def make(source, **settings):
        tokenizer = ChatTokenizer(described_model(tmp_path / "model", tiny_model, source, **settings))
        return Renderer(tokenizer.template, tokenizer.stops), ReplyParser.of(tokenizer)

    return make


def recipe_for(folder, model, answer, metric, **benchmark):
    row = {"messages": [QUESTION, answer]} | ({"tools": TOOLS} if "tool_calls" in answer else {})
    write_jsonl(folder / "rows.jsonl", [row])
    write_jsonl(folder / "taught.jsonl", [row | {"messages": [QUESTION | {"content": "Is the bus late?"}, answer]}])
    data = {"train": "taught.jsonl", "eval": "rows.jsonl", "max_length": 8000}
    values = {"model": str(model), "data": data, "engines": [], "benchmark": {"metrics": metric} | benchmark}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(values))
    return folder / "recipe.yaml"


def test_every_template_scores_a_perfect_model_1_or_is_refused(tiny_model, tmp_path, monkeypatch):
    samples, counts = [], Counter()
    monkeypatch.setattr(
        "tunelathe.planning.preflight.take_sample", lambda *a: samples.append(take_sample(*a)) or samples[-1]
    )
    monkeypatch.setattr(preflight.Preflight, "check_training", lambda self: None)  # the same for each, and slow
    for name in MODEL_TEMPLATES:
        model = described_model(tmp_path / name, tiny_model, template(name))
        tokenizer = ChatTokenizer(model)
        parser = ReplyParser.of(tokenizer)
        for metric, answer in (("exact_match", ANSWERS["text"]), ("tool_call", calling(FIND))):
            plan = make_plan(load_recipe(recipe_for(tmp_path, model, answer, metric)), Site(), None)
            if plan["problems"]:
                assert "tool_call cannot be scored" in " ".join(plan["problems"]), name
                counts[metric, "refused"] += 1
                continue
            (case,) = samples[-1].held_out.cases
            reply = parser.parse(tokenizer.decode(case.answer_ids[:-1]), case.prompt_text, case.tools)
            assert (reply.content, reply.calls) == (answer["content"], [FIND] * (metric == "tool_call")), name
            counts[metric, METRICS[metric](*answers_of(case, reply, parser))] += 1
    print(dict(counts))
    assert counts == {("exact_match", 1): 108, ("tool_call", 1): 72, ("tool_call", "refused"): 36}


@pytest.mark.parametrize("name", MODEL_TEMPLATES)
def test_what_is_trained_is_read_back(name, parts):
    renderer, parser = parts(template(name))
    read = 0
    for kind, answer in ANSWERS.items():
        tools = TOOLS if "tool_calls" in answer else None
        try:
            turn = renderer.turn([QUESTION, answer], tools)
        except RowError:
            continue
        text = parser.without_stop(turn.answer)
        reply = parser.parse(text, turn.prompt, tools)
        said = ["It left at nine." * ("reasoning" in kind or "think" in kind), "By an hour." * bool(answer["content"])]
        if (name, kind) == ("gptoss", "text and call"):  # it writes such text in its channel for reasoning
            said.reverse()
        assert [reply.reasoning, reply.content] == said, kind
        assert reply.calls == [call["function"] for call in answer.get("tool_calls", [])], kind
        assert (turn.prompt + text).rpartition(QUESTION["content"])[2].count("</think>") <= 1, kind
        if not tools:
            for length in range(len(text) + 1):
                reasoning, shown = parser.so_far(text[:length], turn.prompt)
                assert (reply.reasoning.startswith(reasoning), reply.startswith(shown)) == (True, True), text[:length]
        read += 1
    assert read


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4", "glm4moe", "lfm2_2_5", "olmo3_instruct", "inkling"])
def test_a_call_that_is_wrong_or_cut_short_is_not_the_right_one(name, parts):
    renderer, parser = parts(template(name))
    turn = renderer.turn([QUESTION, calling(FIND)], TOOLS)
    text = parser.without_stop(turn.answer)
    (wrong,) = parser.parse(text.replace("north", "south"), turn.prompt, TOOLS).calls
    assert wrong["arguments"] == {"pier": "south", "seats": 2}
    for length in range(text.rindex("2") + 2):
        assert not parser.parse(text[:length], turn.prompt, TOOLS).calls


def chatml(calls):
    return (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


EACH = "{% for c in m.tool_calls %}{% set f = c.function %}"
UNSEEN = {
    "a list with ids": "[CALLS] [" + EACH + '{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}'
    "{{ ', ' if not loop.last }}{% endfor %}]",
    "numbered": EACH
    + "<call>functions.{{ f.name }}:{{ loop.index0 }}<args>{{ f.arguments | tojson }}</call>{% endfor %}",
    "named by key": "<calls>[" + EACH + '{"{{ f.name }}": {{ f.arguments | tojson }}}{{ "," if not loop.last }}'
    "{% endfor %}]</calls>",
    "arguments as text": EACH
    + "<call>{{ {'tool': f.name, 'with': f.arguments | tojson} | tojson }}</call>{% endfor %}",
    "attributes": EACH + '<use tool="{{ f.name }}">{% for k, v in f.arguments.items() %}<arg name="{{ k }}">'
    "{{ v if v is string else v | tojson }}</arg>{% endfor %}</use>{% endfor %}",
}
UNREADABLE = chatml(
    EACH + "<{{ f.name }}>{% for k in f.arguments %}{{ k }};{% endfor %}{% for v in f.arguments.values() %}{{ v }};"
    "{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize("syntax", UNSEEN)
def test_a_syntax_that_no_known_template_has_is_learned(syntax, parts):
    renderer, parser = parts(chatml(UNSEEN[syntax]))
    turn = renderer.turn([QUESTION, calling(WAIT, AWKWARD, FIND, content="Looking.")], TOOLS)
    reply = parser.parse(parser.without_stop(turn.answer), turn.prompt, TOOLS)
    assert (reply.content, reply.calls) == ("Looking.", [WAIT, AWKWARD, FIND])


def test_the_models_own_schema_is_used_where_it_fits(parts):
    arguments = {"tag_pattern": r"(?P<key>\w+);(?P<value>\w+);"}
    calls = {"open_pattern": r"<(?P<name>[\w.]+)>", "repeats": True, "content": "xml-inline", "content_args": arguments}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    schema = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {"tool_calls": calls, "content": {"content": "text"}},
    }
    assert not parts(UNREADABLE)[1].reads_calls
    reply = parts(UNREADABLE, response_template=schema)[1].parse("<ferry.find>seats;2;", "", TOOLS)
    assert reply.calls == [{"name": "ferry.find", "arguments": {"seats": 2}}]
    stale = parts(template("qwen2_5"), response_template=schema)[1]
    assert stale.parse(f"<tool_call>{json.dumps(FIND)}</tool_call>").calls == [FIND]


def test_a_parsed_reply_is_a_string_that_can_be_copied(parts):
    reply = copy.deepcopy(parts(template("qwen3"))[1].parse("<think>\nSo.\n</think>\n\n  Late."))
    assert (json.dumps(reply), reply.reasoning) == ('"  Late."', "So.")


@pytest.mark.parametrize(
    ("source", "answer", "metric", "shown"),
    [
        (UNREADABLE, calling(FIND), "tool_call", ["tool_call cannot be scored", "pier;seats;north;2;"]),
        (chatml(""), ANSWERS["text"], "valid_json", ["valid_json would not", "not strict JSON", "By an hour."]),
        (
            chatml("").replace("{{ m.content }}", "{{ m.content }}{{ m.content | length if m.role == 'assistant' }}"),
            ANSWERS["text"],
            "exact_match",
            ["exact_match would not give full marks", "rows.jsonl, line 1", "Is the ferry late?", "By an hour.11"],
        ),
    ],
)
def test_a_metric_that_would_fail_a_perfect_model_stops_the_plan(source, answer, metric, shown, tiny_model, tmp_path):
    model = described_model(tmp_path / "model", tiny_model, source)
    (problem,) = document("plan", recipe_for(tmp_path, model, answer, metric), code=2)["problems"]
    assert [text for text in shown if text not in problem] == []


def test_a_limit_that_cuts_right_replies_off_is_named(tiny_model, tmp_path):
    recipe = recipe_for(tmp_path, tiny_model, ANSWERS["text"], "exact_match", max_new_tokens=2)
    assert "1 of 1 held-out answers take more than the 2 tokens" in " ".join(document("plan", recipe)["notices"])


def test_a_schema_needs_transformers_only_where_the_template_is_not_read_without_it(parts):
    calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": calls, "content": {"content": "text"}}
    schema = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    parser = parts(template("qwen2_5"), response_template=schema)[1]

    assert parser._is_read_by(functools.partial(_by_schema, schema))
    assert not parser.needs_transformers
