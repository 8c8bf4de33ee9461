"""Real chat templates, from TRL's package, against transformers' own rendering of the serving prompt."""

import datetime
import json
import random
import re
import shutil
from types import SimpleNamespace

import pytest
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support import needs
from tests.support.data import read
from tests.support.projects import write_jsonl
from tests.support.templates import template
from tunelathe.models.tokenizer import ChatTokenizer

STOPS = {
    **dict.fromkeys(["smollm2", "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "lfm2"], "<|im_end|>"),
    **dict.fromkeys(["llama3", "llama3_1", "llama3_2"], "<|eot_id|>"),
    **dict.fromkeys(["gemma", "gemma3"], "<end_of_turn>"),
    **dict.fromkeys(["phi3", "phi3_5"], "<|end|>"),
    **dict.fromkeys(["deepseek_r1_distill", "deepseekv3"], "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    "gptoss": "<|return|>",
    "glm4moe": "<|user|>",
    "mistral": "</s>",
    "cohere": "<|END_OF_TURN_TOKEN|>",
}
PIECES = [
    "apple",
    " ",
    "  ",
    "\n",
    "\n\n",
    "20",
    "'s",
    "猫",
    "e\u0301",
    "?!",
    "\t",
    "\xa0",
    "{{ x }}",
    '"',
    "\x1c",
    "🙂",
]


def text(generator, pieces=PIECES):
    return "".join(generator.choices(pieces, k=generator.randint(0, 12)))


def with_template(name, tiny_model, folder):
    source = template(name)
    backend = tokenizers.Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    backend.add_special_tokens(["<s>", "</s>", STOPS[name], *re.findall(r"<\|\w+\|>|<\w+_of_turn>", source)])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return ChatTokenizer(folder, source)


@pytest.mark.parametrize("name", STOPS)
def test_each_trained_turn_follows_the_serving_prompt_and_is_the_reply(name, tiny_model, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=lambda: datetime.datetime(2024, 7, 26))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    tokenizer, generator = with_template(name, tiny_model, tmp_path), random.Random(0)
    roles = [["system"] * (n % 2 and name != "gemma") + ["user", "assistant"] * (1 + n % 3) for n in range(30)]
    chats = [[{"role": role, "content": f"x{text(generator)}."} for role in row] for row in roles]
    found = read(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats]), tokenizer=tokenizer)
    assert not found.rejected
    for chat, row in zip(chats, found.rows, strict=True):
        spans = [(s.input_ids, *span) for s in row.tokens.sequences for span in s.trained_spans]
        replies = [index for index, turn in enumerate(chat) if turn["role"] == "assistant"]
        for index, (ids, start, end) in zip(replies, spans, strict=True):
            served, _ = render_jinja_template(
                [chat[:index]],
                chat_template=tokenizer.template.source,
                add_generation_prompt=True,
                **tokenizer.named_tokens,
            )
            assert ids[:start] == tokenizer.encode(served)[0]
            opening = r"\s*(<think>)?\s*(</think>)?\s*|<\|channel\|>final<\|message\|>"
            reply = re.escape(chat[index]["content"] + STOPS[name])
            assert re.fullmatch(f"(?:{opening}){reply}", tokenizer.decode(ids[start:end]))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "smollm2"])
def test_tool_calls_survive_or_are_refused(name, tiny_model, tmp_path):
    tokenizer = with_template(name, tiny_model, tmp_path)
    found = read(needs.shared_data("openai-cookbook/drone_training.jsonl"), tokenizer=tokenizer, max_length=20_000)
    if name == "smollm2":
        assert ["drops tool calls" in reason for reason in found.rejected.values()] == [True] * 103
    else:
        assert len(found.rows) == 103
        assert '{"altitude": 100}' in tokenizer.decode(found.rows[0].tokens.answer)


def calling(*cities, **more):
    calls = [{"function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    return {"role": "assistant", "content": "", "tool_calls": calls} | more


def trained_texts(name, messages, tiny_model, folder, stop):
    tokenizer = with_template(name, tiny_model, folder)
    tokenizer.backend.add_special_tokens([stop])
    tokenizer.stop_ids.append(tokenizer.backend.token_to_id(stop))
    chat = [{"role": "user", "content": "Well?"}, *messages]
    found = read(write_jsonl(folder / "a.jsonl", [{"messages": chat}]), tokenizer=tokenizer, max_length=5000)
    sequences = [sequence for row in found.rows for sequence in row.tokens.sequences]
    spans = [s.input_ids[start:end] for s in sequences for start, end in s.trained_spans]
    return found.rejected.get(1) or list(map(tokenizer.decode, spans))


def test_a_second_call_is_trained_or_refused(tiny_model, tmp_path):
    messages = [calling("Paris", "Rome")]
    assert "Rome" in trained_texts("qwen3", messages, tiny_model, tmp_path, "</s>")[0]
    assert "only some of a turn's tool calls" in trained_texts("gptoss", messages, tiny_model, tmp_path, "<|call|>")


def test_an_answer_after_a_call_names_its_channel(tiny_model, tmp_path):
    messages = [
        calling("Paris", content="Hm."),
        {"role": "tool", "content": "20"},
        {"role": "assistant", "content": "Warm."},
    ]
    texts = trained_texts("gptoss", messages, tiny_model, tmp_path, "<|call|>")
    assert texts[1] == "<|channel|>final<|message|>Warm.<|return|>"


def test_a_call_ends_as_the_template_would_go_on(tiny_model, tmp_path):
    (text,) = trained_texts("glm4moe", [calling("Paris")], tiny_model, tmp_path, "<|observation|>")
    assert text.endswith("</tool_call><|observation|>")


def test_stored_rows_get_the_ids_that_the_tokenizer_gives_their_text(tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(needs.hub_file(name), tmp_path / name)
    tokenizer = ChatTokenizer(tmp_path)
    assert tokenizer.encode(["Steps:\n\n1. Mix  20 eggs"]) == [[21831, 42, 1116, 33, 30, 18212, 256, 34, 32, 5246]]
    generator = random.Random(0)
    texts = needs.shared_data("tokenizer-texts/texts.inp").read_text().split("__ggml_vocab_test__")
    texts += [text(generator, [*PIECES, " ", "\u0301", "<|im_start|>"]) for _ in range(5000)]
    texts = [each for each in texts if each.strip()]
    found = read(write_jsonl(tmp_path / "a.jsonl", [{"text": each} for each in texts]), "pt", tokenizer)
    end = tokenizer.backend.token_to_id("<|im_end|>")
    assert [row.tokens.sequences[0].input_ids for row in found.rows] == [[*ids, end] for ids in tokenizer.encode(texts)]
