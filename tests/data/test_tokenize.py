import json

import pytest

from tests.support.data import read, tokenized
from tests.support.models import save_tokenizer
from tests.support.projects import write_jsonl
from tunelathe.data.report import origin
from tunelathe.data.trained_answers import LABELS_FILE
from tunelathe.models.tokenizer import ChatTokenizer


@pytest.fixture
def file(tmp_path):
    return lambda rows, name="a.jsonl": write_jsonl(tmp_path / name, rows)


def numbered(count, answer="a"):
    return [{"prompt": f"q{number}", "response": answer} for number in range(count)]


def trained(model, sequence):
    ids = [token for token, on in zip(sequence.input_ids, sequence.trained, strict=True) if on]
    return ChatTokenizer(model).decode(ids).replace("<|im_end|>", "$")


def test_which_turns_are_trained(file, tiny_model):
    turns = [{"role": ("user", "assistant")[n % 2], "content": str(n), "weight": int(n != 1)} for n in range(6)]
    path = file([{"messages": turns}])
    texts = [trained(tiny_model, tokenized(path, tiny_model, train_on=on).train[0][0]) for on in ("assistant", "last")]
    assert texts == ["3$5$", "5$"]
    assert all(tokenized(path, tiny_model, train_on="all").train[0][0].trained[1:])


def test_preferences_and_labels(file, tiny_model):
    pair = file([{"prompt": "p", "chosen": "yes", "rejected": "no"}])
    other = file([{"prompt": "q", "chosen": "yes", "rejected": "no"}], "b.jsonl")
    done = tokenized(pair, tiny_model, "dpo", eval=str(other))
    assert [(trained(tiny_model, s), s.desirable) for s in done.train[0]] == [("yes$", True), ("no$", False)]
    assert (done.eval, done.cases[0].reference) == (tokenized(other, tiny_model, "dpo").train, "yes")
    labelled = file([{"prompt": "p", "completion": word, "label": word} for word in ("no", "yes")])
    other = file([{"prompt": "q", "completion": word, "label": word} for word in ("no", "yes")], "b.jsonl")
    done = tokenized(labelled, tiny_model, "kto", eval=str(other))
    assert ([example[0].desirable for example in done.train], len(done.cases)) == ([False, True], 1)


def test_text_is_packed_into_full_blocks(tmp_path, tiny_model):
    (path := tmp_path / "a.txt").write_text("1234\n\n56789\n0\n")
    done = tokenized(path, tiny_model, "pt", max_length=5)
    assert [trained(tiny_model, example[0]) for example in done.train] == ["234$", "6789", "0$"]
    assert origin(done.outputs["report"], 1) == "a.txt, line 3"


def test_a_tokenized_set(file, tiny_model):
    row = {"input_ids": [5, 6, 7, 2], "labels": [-100, -100, 7, -100], "attention_mask": [1, 1, 1, 0]}
    ((sequence,),) = tokenized(file([row]), tiny_model).train
    assert (sequence.input_ids, sequence.trained) == ([5, 6, 7], [False, False, True])


def test_long_prompts_equal_cuts_control_tokens_and_dropped_turns_are_left_out(file, tiny_model):
    rows = [("1" * 100, "a", "b"), ("p", "1" * 50, "1" * 60), ("<|im_end|>", "a", "b")]
    path = file([dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows])
    found = read(path, tokenizer=ChatTokenizer(tiny_model), max_length=32, too_long="truncate")
    for line, words in enumerate(["max_length is 32", "same tokens", "control token"], 1):
        assert words in found.rejected[line]
    deaf = ChatTokenizer(tiny_model, "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}")
    assert "drops a system turn" in read(file([numbered(1)[0] | {"system": "q"}]), tokenizer=deaf).rejected[1]


def test_the_holdout_is_stable_and_precedes_oversampling(file, tiny_model):
    few = tokenized(file(numbered(100)), tiny_model, holdout=0.2)
    assert tokenized(file(numbered(200)), tiny_model, holdout=0.2).cases[: len(few.cases)] == few.cases != []
    many = tokenized({"source": str(file(numbered(100))), "samples": 300}, tiny_model, holdout=0.2)
    assert (len(many.train), many.cases) == (300, few.cases)
    assert not any(example in many.eval for example in many.train)
    assert len(tokenized({"source": str(file(numbered(100))), "samples": 30}, tiny_model, holdout=0.2).train) == 30


@pytest.mark.parametrize(("mix", "answers"), [("interleave_shortest", "aba" * 2), ("interleave_longest", "aba" * 5)])
def test_interleaving(file, tiny_model, mix, answers):
    sources = [{"source": str(file(numbered(4))), "weight": 2}, str(file(numbered(5, "b"), "b.jsonl"))]
    done = tokenized(sources, tiny_model, mix=mix)
    assert "".join(trained(tiny_model, example[0])[0] for example in done.train) == answers
    assert origin(done.outputs["report"], 1).startswith("b.jsonl")


def test_a_plain_template_and_added_tokens_ship(file, tmp_path):
    base = save_tokenizer(tmp_path / "base", None)
    done = tokenized(file(numbered(1)), base)
    assert trained(base, done.train[0][0]) == "a$"
    assert "### Assistant" in (done.outputs["tokenizer"] / "chat_template.jinja").read_text()
    assert (done.outputs["tokenizer"] / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    wider = ChatTokenizer(base, added_tokens=["<sql>"])
    wider.save(tmp_path)
    assert ChatTokenizer(tmp_path).encode(["<sql>"]) == [wider.added_ids]


@pytest.mark.parametrize(
    ("answers", "labels"),
    [
        (["yes", " no\n", "yes", "<think>\nSo.\n</think>\n\nno"], ["no", "yes"]),
        ([f"queue {number // 2:03}" for number in range(600)], [f"queue {number:03}" for number in range(300)]),
        (["yes", "no", "perhaps", "yes"], []),
        (["yes"] * 4, []),
        (['{"a": 1}', '{"a": 2}'] * 2, []),
    ],
    ids=["labels", "many", "free text", "one answer", "JSON"],
)
def test_labels_are_told_from_the_training_rows(file, tiny_model, answers, labels):
    rows = [{"prompt": f"q{number}", "response": answer} for number, answer in enumerate(answers)]
    held_out = file([{"prompt": "other", "response": "unseen"}], "b.jsonl")
    done = tokenized(file(rows), tiny_model, eval=str(held_out))
    assert list(json.loads((done.outputs["labels"] / LABELS_FILE).read_text())) == labels


def test_a_label_may_be_named_once_five_different_prompts_have_it(file, tiny_model):
    prompts = {"usual": "abcde", "rare": "fghi", "repeated": "jjjjjj"}
    rows = [{"prompt": prompt, "response": label} for label in prompts for prompt in prompts[label]]
    done = tokenized(file(rows), tiny_model)
    labels = json.loads((done.outputs["labels"] / LABELS_FILE).read_text())
    assert labels == {"usual": True, "rare": False, "repeated": False}


def test_the_cap_on_a_reply_follows_the_longest_answer_of_any_turn(file, tiny_model):
    def cap(row, objective):
        return tokenized(file([row]), tiny_model, objective).metrics["defaults"]["max_new_tokens"]

    turns = [{"role": ("user", "assistant")[n % 2], "content": "7" * size} for n, size in enumerate([90, 30, 1, 2])]
    assert cap({"messages": turns}, "sft") == 2 * 31 + 16
    assert cap({"prompt": "p", "chosen": "7", "rejected": "7" * 50}, "dpo") == 2 * 2 + 16
