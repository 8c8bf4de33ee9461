import json
import random

import pytest
import sacrebleu

from tunelathe.data.replies import ReplyParser
from tunelathe.data.tokens import Case
from tunelathe.gate.limits import limits
from tunelathe.inference.torch_session import TorchSession
from tunelathe.intervals import Difference, mean_interval
from tunelathe.metrics.built_in import METRICS, answers_of
from tunelathe.models.template import PLAIN_TEMPLATE, ChatTemplate
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.pipeline.figures import LoadFigures
from tunelathe.recipe.gate import Gate

CALL = {"name": "fly", "arguments": {"to": "Oslo", "height": 30}}


def score(metric, reply, reference="", calls=()):
    parser = ReplyParser(ChatTemplate(PLAIN_TEMPLATE, {"eos_token": "</s>"}), ["</s>"])
    case = Case(0, "", [], [], reference, tool_calls=list(calls))
    return METRICS[metric](*answers_of(case, parser.parse(reply), parser))


@pytest.mark.parametrize(
    ("metric", "reply", "reference", "expected"),
    [
        ("exact_match", " billing\n", "billing", 1),
        ("exact_match", "Billing", "billing", 0),
        ("final_number", "2 and 3 make $1,200.0.", "so #### 1200", 1),
        ("final_number", "#### 7\nThen 8", "7", 1),
        ("final_number", "It is -5", "5", 0),
        ("final_number", "10-5", "5", 1),
        ("final_number", "5", "no number", None),
        ("final_number", "3/2", "1/2", 0),
        ("final_number", "So 1/2.", "0.5", 1),
        ("final_number", "1e5", "100,000", 1),
        ("final_number", "9" * 5000 + " or 1/0", "0", 1),
        ("final_number", r"\boxed{\frac{2}{7}}", r"\boxed{\frac{5}{7}}", 0),
        ("final_number", r"$\dfrac{2}{8}$", r"\boxed{\tfrac14}", 1),
        ("final_number", r"-\frac{1}{2}", r"\frac{-1}{2}", 1),
        ("final_number", r"-\frac{1}{2}", "0.5", 0),
        ("final_number", r"3 - \frac{1}{2} = 2\frac{1}{2}", "2.5", 1),
        ("final_number", r"{3 \over 4}", "3 / 4", 1),
        ("final_number", "1\u00bd", "1.5", 1),
        ("final_number", r"\boxed{12{,}500} in 3 steps", "12500", 1),
        ("final_number", r"\boxed{\frac{\sqrt{2}}{2}}", r"\boxed{\frac{\sqrt{3}}{2}}", 0),
        ("final_number", r"\boxed{\frac{\pi}{4}}", r"\boxed{\frac{\pi}{4}}", 1),
        ("final_number", r"\boxed{3^{2}}", r"\boxed{5^2}", 0),
        ("final_number", r"\boxed{3\sqrt{2}}", "2", 0),
        ("final_number", "It is 5 m^2", "5", 1),
        ("final_number", "<think>Perhaps 7.</think>I cannot say.", "7", 0),
        ("final_number", "#### Step 1: add\nTwo and 3.\n#### Step 2: double\n\\boxed{10}", "#### 10", 1),
        ("final_number", "#### 1. Add\nTwo and 3.\n#### 2) Double\nThat makes 10.", "10", 1),
        ("final_number", "#### 3 crates\nEach has 4.\n\\boxed{12}", "12", 1),
        ("final_number", "##### 3\nThat makes 12.", "12", 1),
        ("final_number", "#### Final answer\nIt is 3 times 4, or 12.", "12", 1),
        ("final_number", "#### **Answer:** $12\nThat took 2 steps.", "12", 1),
        ("final_number", "#### 12 crates\nThat took 2 steps.", "12", 1),
        ("final_number", "####\n-12.5\nThat took 2 steps.", "-12.5", 1),
        ("final_number", "#### 12\nAnd five more?\n#### 17", "12", 1),
        ("final_number", "\\boxed{12}\n\n**Question 2:** And five more?\n\\boxed{17}", "12", 1),
        ("final_number", "It is 12.\nQ: And five more?\nA: 17", "12", 1),
        ("final_number", "Problem: 3 crates of 4.\nIt is 12.", "12", 1),
        ("final_number", "There are 3 crates of 4.\nQuestion: how many?\n#### 12", "12", 1),
        ("final_number", "#### 1.\nQuestion: how many in 3 crates?\nIt is 12.\nQuestion: And 5 more?\n17", "12", 1),
        ("final_number", "Let x = 3.\nProblem: find 4x.\nIt is 12.", "12", 1),
        ("final_number", "12\nQuestion: And five more?\n17", "12", 1),
        ("final_number", "3 * 4 = 12\n\n### Question\nAnd five more?\n\\boxed{17}", "12", 1),
        ("final_number", "The answer is 12. Question: And five more? The answer is 17.", "12", 1),
        ("final_number", "#### 12 Question: And five more? #### 17", "12", 1),
        ("final_number", "So there are 3 crates, and the question: how many? 12", "12", 1),
        ("final_number", "#### 1 - Add\nTwo and 3.\n#### 2 - Double\nThat makes 10.", "10", 1),
        ("final_number", "Take 2.\n#### 2.1 Compute\nThat makes 10.", "10", 1),
        ("final_number", "#### 1.\nTwo and 3.\n#### 2.\nThat makes 10.", "10", 1),
        ("final_number", "Two and 3.\n#### 5.", "5", 1),
        ("final_number", "#### 2.5 hours\nThat took 3 steps.", "2.5", 1),
        ("final_number", "#### 42 apples\n\nAnn has two boxes of 5. How many?\n#### 10", "42", 1),
        ("final_number", "Six boxes of 7.\n#### 42 apples\n\nCount two boxes of 5.\n#### 10", "42", 1),
        ("final_number", "#### 3 crates\nEach has 4.\n#### 12", "12", 1),
        ("final_number", r"12\ 000", "12000", 1),
        ("final_number", "12~000", "12000", 1),
        ("final_number", r"\boxed{12\;000}", "12000", 1),
        ("final_number", "\uff11\uff12\uff0c\uff10\uff10\uff10", "12000", 1),
        ("final_number", "\uff0d\uff11\uff0e\uff15", "-1.5", 1),
        ("final_number", "3\uff0c4", "4", 1),
        ("final_number", "Es kostet 8,50 Euro.", "3,50", 0),
        ("final_number", "Es kostet 8,50 Euro.", "8.5", 1),
        ("final_number", r"\boxed{8{,}5}", "8.5", 1),
        ("final_number", "0,250", "0.25", 1),
        ("final_number", "1234,567", "1234.567", 1),
        ("final_number", "2,250", "2250", 1),
        ("final_number", "2.250", "2.25", 1),
        ("final_number", "5, 6", "6", 1),
        ("final_number", "4,5,6", "6", 1),
        ("final_number", "Il y a 31 000 livres.", "72 000", 0),
        ("final_number", "1\u202f031\u202f000,5", "1031000.5", 1),
        ("final_number", r"31\,000", "31'000", 1),
        ("final_number", "1.031,25", "1,031.25", 1),
        ("final_number", "1.031.000", "10,31,000", 1),
        ("final_number", "In 2019 300 came.", "300", 1),
        ("json_fields", '```json\n{"a": 1}\n```', '{"a": 1}', 1),
        ("json_fields", '{"a": 1}', '~~~\n{"a": 1}\n~~~', 1),
        ("json_fields", 'Here it is:\n```JSON\n{"a": 1}\n```\nAnything else?', '{"a": 1}', 1),
        ("json_fields", '```\n{"a": 1}\n```\nor\n```\n{"a": 2}\n```', '{"a": 1}', 0),
        ("json_fields", '{"a": ["x", 2, true]}', '{"a": [true, "x", 2]}', 1),
        ("json_fields", 'Here you go: ```json {"a": 1} ``` Hope it helps', '{"a": 1}', 1),
        ("json_fields", '{"a": "```json [1] ```"}', '{"a": "```json [1] ```"}', 1),
        ("json_fields", '["x", "x", "y"]', '["y", "x"]', 0.8),
        ("json_fields", '[{"a": 1}, {"a": 2}]', '[{"a": 2}, {"a": 1}]', 0),
        ("exact_match", '["x", "y"]', '["y", "x"]', 0),
        ("exact_match", "<think>\nOne way.\n</think>\n\nyes", "<think>Another.</think> yes", 1),
        ("exact_match", "<think>yes", "yes", 0),
        ("exact_match", "caf\u00e9", "cafe\u0301", 1),
        ("valid_json", '<think></think>{"a": [1]}', "", 1),
        ("valid_json", '{"a": [1]}', "", 1),
        ("valid_json", '{"a": NaN}', "", 0),
        ("valid_json", "```json\n{}\n```", "", 0),
        ("tool_call", "No tool is needed.", "None.", 1),
        ("tool_call", json.dumps(CALL), "None.", 0),
    ],
)
def test_scores(metric, reply, reference, expected):
    assert score(metric, reply, reference) == expected


def test_a_tool_call_matches_by_name_and_arguments_in_any_order():
    reply = '<tool_call>\n{"arguments": {"height": 30, "to": "Oslo"}, "name": "fly"}\n</tool_call>'
    assert score("tool_call", reply, calls=[CALL]) == 1
    assert score("tool_call", reply.replace("30", "31"), calls=[CALL]) == 0
    assert score("tool_call", reply * 2, calls=[CALL]) == 0


def test_chrf_is_sacrebleus():
    reply, reference = "The cat sat on a mat, naïvely.", "A cat sits on the mat."
    assert 100 * score("chrf", reply, reference) == pytest.approx(sacrebleu.sentence_chrf(reply, [reference]).score)


def test_a_short_and_a_long_prompt_get_the_same_answers_together_as_alone(tiny_model):
    session, prompts = TorchSession(tiny_model, ChatTokenizer(tiny_model)), [list(range(10, 15)), list(range(20, 70))]
    assert session.generate(prompts, 8) == [session.generate([prompt], 8)[0] for prompt in prompts]


def test_a_prompt_that_nearly_fills_the_context_cuts_no_other_reply_short(tiny_model):
    session, short = TorchSession(tiny_model, ChatTokenizer(tiny_model)), list(range(10, 15))
    (alone,) = session.generate([short], 30)
    assert (len(alone.token_ids), session.generate([short, [9] * 505], 30)[0]) == (30, alone)


@pytest.mark.parametrize("key", ["margin", "at_least", "max_quantization_loss"])
def test_points_are_not_taken_for_a_share(key):
    with pytest.raises(ValueError, match=r"2 points are written 0\.02"):
        Gate(**{key: 2})


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([1.0] * 200 + [0.0] * 200, [0.451, 0.549]),
        ([0.0] * 72, [0, 0.051]),
        ([1.0] + [0.0] * 71, [0.002, 0.075]),
        ([1.0] * 10, [0.722, 1]),
        ([0.5], [0.055, 0.945]),
        ([0.25, 0.75] * 200, [0.4755, 0.5245]),
    ],
)
def test_the_interval_of_a_mean_is_never_certain(scores, expected):
    assert mean_interval(scores) == pytest.approx(expected, abs=0.002)


def test_the_paired_interval_covers_the_truth_about_95_times_in_100():
    generator = random.Random(0)
    samples = (generator.choices([-1, 0, 1], [8, 87, 5], k=140) for _ in range(2000))
    covered = [low <= -0.03 <= high for low, high in (Difference.of(sample).interval() for sample in samples)]
    assert 0.93 < sum(covered) / len(covered) < 0.98


def test_each_limit_holds_fails_and_fails_when_unmeasured():
    gate = Gate(at_least=0.9, max_quantization_loss=0.05, max_latency_ms=100, min_tokens_per_s=50)

    def passed(score, tuned, latency, rate):
        speed = latency and LoadFigures(concurrency=1, latency_ms={"p99": latency}, output_tokens_per_s=rate)
        return [finding.passed for finding in limits(gate, "exact_match", score, tuned, speed)]

    assert passed(0.9, 0.95, 100, 50) == [True] * 4
    assert passed(0.89, 0.95, 101, 49) == passed(None, None, None, None) == [False] * 4
