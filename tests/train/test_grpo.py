"""Learning from rewards: sampling from the model that is trained, the loss against TRL's, and whole runs."""

import json
import statistics
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
import trl
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunelathe
from tests.support.endpoint import endpoint
from tests.support.families import MODELS, uneven_model
from tests.support.models import random_model, save_tokenizer
from tests.support.projects import Project, command, document, steps, write_jsonl
from tests.support.training import CPU, disturb, examples_for, inputs_for, noise, relative_error, row, training_for
from tunelathe.errors import InputError
from tunelathe.recipe.train import Lora
from tunelathe.store.store import open_store
from tunelathe.train.adapter import add_adapter
from tunelathe.train.grpo.decoding import decoder_for
from tunelathe.train.grpo.groups import Group
from tunelathe.train.grpo.learner import RewardLearner
from tunelathe.train.grpo.loss import Loss
from tunelathe.train.grpo.sampling import Sampler
from tunelathe.train.scorer import Scorer

pytestmark = pytest.mark.xdist_group("grpo")
PROMPTS = [[*range(10, 30), 40, 41], [*range(10, 30), 50], [7, 8, 9], [7, 8, 9]]
CHECKS = """
def is_short(reply, answer, row):
    return 1 / (1 + len(reply))

def fails(reply, answer, row):
    return 1 / (row["number"] - 3) and 0.5

def is_never_met(reply, answer, row):
    return 0

def never_applies(reply, answer, row):
    return None
"""


def scorer_of(name, *, takes_tree=True):
    model = uneven_model(*MODELS[name])
    add_adapter(model, Lora())
    scorer = Scorer(model, torch.device("cpu"))
    disturb(scorer)
    if takes_tree:
        scorer.choose_layout(row(noise(0, 60)), [])
        assert scorer.layout
    return scorer


@pytest.mark.parametrize(
    ("name", "takes_tree"), [("llama-3", True), ("gemma-2", True), ("qwen3", True), ("gpt-2", True), ("llama-3", False)]
)
@torch.no_grad()
def test_each_tokens_logits_are_those_that_training_scores_it_by(name, takes_tree):
    scorer = scorer_of(name, takes_tree=takes_tree)
    replies = [noise(number, 20 if number % 3 else 4) for number in range(2 * len(PROMPTS))]
    decoder = decoder_for(scorer, PROMPTS, 2, 20)
    found = [[] for _ in replies]
    active = list(range(len(replies)))
    logits = decoder.first()
    for place in range(20):
        for number, own in zip(active, logits.log_softmax(-1), strict=True):
            found[number].append(own[replies[number][place]])
        active = [number for number in active if len(replies[number]) > place + 1]
        if active:
            logits = decoder.following(torch.tensor(active), torch.tensor([replies[n][place] for n in active]))
    expected = scorer([row(PROMPTS[number // 2] + reply, len(reply)) for number, reply in enumerate(replies)])
    torch.testing.assert_close(torch.stack([value for own in found for value in own]), expected, atol=2e-4, rtol=0)


def test_replies_are_drawn_by_the_models_probabilities_and_whatever_is_beside_them():
    scorer = scorer_of("llama-3")
    draws = np.random.default_rng(0).random((len(PROMPTS), 2000, 2))
    sampler = Sampler(scorer, CPU, [], 2)
    groups = sampler.sample(PROMPTS, draws)
    assert sampler.sample(PROMPTS[1:2], draws[1:2, :50]) == [groups[1][:50]]
    with torch.no_grad():
        chances = decoder_for(scorer, PROMPTS[:1], 1, 1).first()[0].softmax(-1)
    shares = torch.bincount(torch.tensor([reply[0] for reply in groups[0]]), minlength=len(chances)) / 2000
    assert (shares - chances).abs().max() < 0.01 < chances.max() / 2


@pytest.mark.parametrize("beta", [0, 0.3])
def test_loss_and_gradient_match_trl(beta, tiny_model, tmp_path, monkeypatch):
    rewards = [[0.0, 1.0, 0.25], [0.5, 0.5, 0.5], [1.0, None, 0.0]]
    groups = [
        Group(noise(number, 5 + number), [[*noise(10 * number + n, 2 + 3 * n), 2] for n in range(3)], own)
        for number, own in enumerate(rewards)
    ]
    ours = training_for(inputs_for(tmp_path, tiny_model, examples_for("sft")))
    ours.passes.budget = 20  # several micro-batches
    loss = Loss(ours.passes, ours.state.parameters, beta)
    disturb(ours.passes.scorer)

    def rollouts(*_):
        replies = [reply for group in groups for reply in group.replies]
        prompts = [group.prompt_ids for group in groups for _ in group.replies]
        return {"prompt_ids": prompts, "completion_ids": replies, "logprobs": None}

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    fixed = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": []}
    trainer = trl.GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(tiny_model),
        reward_funcs=lambda **_: [reward for own in rewards for reward in own],
        args=trl.GRPOConfig(tmp_path / "trl", per_device_train_batch_size=9, num_generations=3, beta=beta, **fixed),
        train_dataset=datasets.Dataset.from_list([{"prompt": "a"}] * 9),
        processing_class=AutoTokenizer.from_pretrained(tiny_model, pad_token="<|endoftext|>"),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        rollout_func=rollouts,
    )
    theirs = {name.removeprefix("base_model."): p for name, p in trainer.model.named_parameters() if p.requires_grad}
    for name, parameter in theirs.items():
        parameter.data.copy_(ours.state.parameters[name])
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    expected = trainer.compute_loss(trainer.model, trainer._generate_and_score_completions([{"prompt": "a"}] * 9))
    expected.backward()

    assert loss.gradient(groups).item() == pytest.approx(expected.item(), rel=1e-4)
    gradients = [torch.cat([side[name].grad.flatten() for name in theirs]) for side in (ours.state.parameters, theirs)]
    assert relative_error(*gradients) < 1e-4


@pytest.fixture(scope="module")
def terse_model(tmp_path_factory):
    """A random model that soon stops."""
    folder = tmp_path_factory.mktemp("terse")
    model = random_model("llama", tie_word_embeddings=False)
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 10
        model.get_output_embeddings().weight[2, 0] = 0.65
    model.save_pretrained(folder)
    return save_tokenizer(folder)


@pytest.fixture
def project(tmp_path, terse_model, local_runner, monkeypatch):
    (tmp_path / "site.yaml").write_text("allow: {code: true}")
    monkeypatch.setenv("TUNELATHE_SITE", str(tmp_path / "site.yaml"))
    train = {"objective": "grpo", "rewards": ["checks.py:is_short"], "max_new_tokens": 12, "batch_size": 4}
    project = Project(tmp_path / "project", terse_model, train=train | {"max_steps": 6, "learning_rate": 1e-2})
    for name, numbers in (("train", range(10)), ("eval", range(20, 24))):
        write_jsonl(project.folder / f"{name}.jsonl", [{"prompt": f"Is {n} a fruit?", "number": n} for n in numbers])
    (project.folder / "checks.py").write_text(CHECKS)
    return project


def trained(project, settings=None, **options):
    return steps(project.run(settings, until="finetune", **options))["adapter"]


def test_prompts_alone_raise_the_reward_and_the_report_shows_it(project):
    result = project.run({"train.max_steps": 12, "engines": [{}], "benchmark.concurrency": [], "gate": {}})
    figures = steps(result)["adapter"]["metrics"]
    rewards = [step["reward"] for step in figures["rewards"]]
    assert statistics.fmean(rewards[-3:]) > statistics.fmean(rewards[:3]) + 0.2
    assert result["gate"]["metric"] == "checks.py:is_short"
    assert list(result["engines"][0]["quality"]) == ["checks.py:is_short"]
    assert result["defaults"]["max_new_tokens"] == 12
    assert "a fruit?" not in json.dumps(figures)
    page = open_store().storage.read(f"reports/{result['run']}.html").decode()
    assert all(f'id="{name}"' in page for name in ("reward", "length", "samples"))
    assert "a fruit?" in page.partition('id="samples"')[2]


@pytest.mark.parametrize("settings", [{}, {"train.method": "full", "train.beta": 0.1, "train.keep_best": True}])
def test_a_killed_run_ends_with_the_unbroken_runs_weights(settings, project, tmp_path):
    settings = settings | {"train.checkpoint_steps": 2}
    whole = trained(project, settings, store=tmp_path / "whole")
    gradient = RewardLearner.gradient

    def dying(learner, *arguments):
        if learner._state.history.step == 5:
            raise KeyboardInterrupt
        return gradient(learner, *arguments)

    with mock.patch.object(RewardLearner, "gradient", dying), pytest.raises(KeyboardInterrupt):
        trained(project, settings)
    resumed = trained(project, settings)
    assert resumed["metrics"]["resumed_from_step"] == 4
    assert resumed["outputs"] == whole["outputs"]
    assert resumed["metrics"]["rewards"] == whole["metrics"]["rewards"]


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_two_processes_sample_and_learn_as_one_does(sharding, project, tmp_path):
    settings = {"train.batch_size": 3, "train.max_steps": 4, "train.beta": 0.1, "train.learning_rate": 1e-3}
    one = trained(project, settings, store=tmp_path / "one")["metrics"]
    two = trained(project, settings | {"train.processes": 2, "train.sharding": sharding})["metrics"]
    assert two["rewards"] == one["rewards"]
    assert two["losses"] == pytest.approx(one["losses"], abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (
            {"train.rewards": "checks.py:fails"},
            r"train.jsonl, line 4, the metric checks.py:fails raised ZeroDiv.*number",
        ),
        ({"train.rewards": "checks.py:is_never_met"}, "In 5 steps.*partly right"),
        (
            {"train.rewards": "checks.py:never_applies"},
            "No metric of train.rewards applied",
        ),
        ({"train.rewards": "checks.py:is_never_met", "train.max_new_tokens": 1}, "Raise train.max_new_tokens"),
        ({"train.rewards": "exact_match"}, "need the rows' answers"),
        ({"train.rewards": []}, "grpo learns from `rewards`"),
    ],
)
def test_a_reward_that_cannot_teach_stops_the_run_and_says_why(settings, said, project):
    with pytest.raises(InputError, match=f"(?s){said}"):
        trained(project, settings)


def test_a_changed_reward_trains_again_and_a_moved_one_does_not(project, tmp_path):
    def key(**settings):
        return trained(project, {"train.max_steps": 1} | settings)["key"]

    first = key()
    (tmp_path / "checks.py").write_text(CHECKS)
    assert key(**{"train.rewards": f"{tmp_path}/checks.py:is_short"}) == first
    (project.folder / "checks.py").write_text(CHECKS.replace("1 + len", "2 + len"))
    assert key() != first


def test_the_commands_take_such_a_run_and_its_rows(project, tmp_path):
    result = project.run({"train.max_steps": 2})
    own = result["tuned"]["quality"]
    assert tunelathe.evaluate(result["run"])["results"][0]["quality"] == own
    (scored,) = document("evaluate", result["run"], "--data", project.folder / "eval.jsonl")["results"]
    assert scored["quality"] == pytest.approx(own)
    shown = command("data", project.recipe).stdout
    assert "is sampled" in shown
    assert "[[" not in shown
    exported = tunelathe.export(result["run"], "adapter", tmp_path / "adapter")
    assert (exported / "adapter_config.json").exists()
    assert not any(b"a fruit?" in path.read_bytes() for path in exported.rglob("*") if path.is_file())


def test_the_gate_goes_by_the_reward_though_the_answers_are_labels(project):
    for name, numbers in (("train", range(30)), ("eval", range(40, 52))):
        rows = [{"prompt": f"Is {n} even?", "response": "no" if n % 2 else "yes"} for n in numbers]
        write_jsonl(project.folder / f"{name}.jsonl", rows)
    rules = project.run({"train.max_steps": 2, "gate": {}})["gate"]["rules"]
    assert "base" in {rule["rule"] for rule in rules}
    assert not any("exact_match" in rule["text"] for rule in rules)


def test_a_judge_gives_rewards(project):
    def verdict(body):
        return json.dumps({"score": max(0, 10 - len(json.loads(body["messages"][-1]["content"])["reply"]))})

    with endpoint(verdict) as served:
        (site := project.folder / "site.yaml").write_text(f"endpoints: {{big: {{url: '{served.url}', model: large}}}}")
        settings = {"train.rewards": "judge", "benchmark.judge.endpoint": "big", "train.max_steps": 1}
        (figures,) = trained(project, settings, site=site)["metrics"]["rewards"]
    assert 0 < figures["reward"] < 1
    assert figures["skipped"] < figures["groups"]


def test_a_search_chooses_by_the_reward(project):
    result = project.run({"search": {"train.learning_rate": [1e-6, 1e-2]}, "train.max_steps": 3}, until="finetune")
    assert result["search"]["metric"] == "checks.py:is_short"
    scores = steps(result)["search:choice"]["metrics"]["scores"]
    assert len(scores) == 2
    assert None not in scores.values()
