"""Samples and rewards the groups of a step, shared among the processes, and says what came of them."""

import math
import statistics
from typing import Any

import numpy as np

from tunelathe.data.report import origin
from tunelathe.errors import InputError
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.train.batching import in_batches
from tunelathe.train.grpo.groups import Group, Prompt, Prompts, Rewarder, SampledReply
from tunelathe.train.grpo.sampling import Sampler
from tunelathe.train.job import Job
from tunelathe.train.passes import Passes

_CACHED_TOKENS_PER_TRAINED = 32
"""A token's keys and values take about this much less memory than what training keeps of it."""
_PATIENCE = 5
"""How many steps may pass before any reward differs."""
_SHOWN_CHARACTERS = 600


class Rollouts:
    def __init__(self, job: Job, passes: Passes, tokenizer: ChatTokenizer, rewarder: Rewarder) -> None:
        self._settings = job.settings
        self._passes = passes
        self._tokenizer = tokenizer
        self._rewarder = rewarder
        self._sampler = Sampler(passes.scorer, passes.world, tokenizer.stop_ids, job.settings.max_new_tokens)
        inputs = job.inputs
        self._training = Prompts(inputs["train"], inputs["train"], lambda number: _place(job, number))
        self._held_out = None
        if "eval" in inputs:
            self._held_out = Prompts(inputs["eval"], inputs["eval_columns"], lambda n: f"validation row {n + 1}")

    def groups(self, numbers: list[int], step: int) -> list[Group]:
        """They follow from the weights, the seed and the step, so a resumed run repeats an unbroken one."""
        settings = self._settings
        shape = len(numbers), settings.group_size, settings.max_new_tokens
        draws = np.random.default_rng([settings.seed, step]).random(shape)
        return self._rewarded([self._training[number] for number in numbers], draws)

    def evaluate(self) -> dict[str, float]:
        """As a loss: how far the greedy replies' mean reward is from 1."""
        assert self._held_out
        groups = self._rewarded([self._held_out[number] for number in range(len(self._held_out))], None)
        return {"loss": 1 - (_mean_reward(groups) or 0)}

    def figures(self, groups: list[Group]) -> dict[str, Any]:
        replies = [reply for group in groups for reply in group.replies]
        return {
            "reward": _mean_reward(groups),
            "length": statistics.fmean(map(len, replies)),
            "cut_off": statistics.fmean(map(self._is_cut_off, replies)),
            "unscored": statistics.fmean(reward is None for group in groups for reward in group.rewards),
            "groups": len(groups),
            "skipped": sum(not group.differs for group in groups),
        }

    def sample(self, number: int, group: Group) -> dict[str, Any]:
        """A group's best and worst reply, for the report."""
        ranked = sorted(zip(group.rewards, group.replies, strict=True), key=lambda pair: pair[0] or 0)
        shown: dict[str, Any] = {"question": self._training[number].case.question[:_SHOWN_CHARACTERS]}
        for name, (reward, reply) in (("worst", ranked[0]), ("best", ranked[-1])):
            text = self._tokenizer.decode(reply if self._is_cut_off(reply) else reply[:-1])
            shown[name] = {"reply": text[:_SHOWN_CHARACTERS], "reward": reward}
        return shown

    def _rewarded(self, prompts: list[Prompt], draws: np.ndarray | None) -> list[Group]:
        world = self._passes.world
        share = math.ceil(len(prompts) / world.size)
        # Every process samples as often, so one that runs out repeats the last prompt.
        own = [min(world.rank * share + place, len(prompts) - 1) for place in range(share)]
        sampled: list[list[list[int]]] = []
        for batch in in_batches(share, self._at_once(prompts, 1 if draws is None else draws.shape[1])):
            places = [own[place] for place in batch]
            asked = [prompts[place].case.prompt_ids for place in places]
            sampled += self._sampler.sample(asked, None if draws is None else draws[places])
        mine = list(zip(prompts[world.rank * share :], sampled, strict=False))
        whole = [SampledReply(prompt, ids[:-1]) for prompt, group in mine for ids in group if not self._is_cut_off(ids)]
        scores = iter(self._rewarder(whole))
        groups = [
            Group(prompt.case.prompt_ids, group, [0.0 if self._is_cut_off(ids) else next(scores) for ids in group])
            for prompt, group in mine
        ]
        return [group for part in world.gathered(groups) for group in part]

    def _at_once(self, prompts: list[Prompt], group_size: int) -> int:
        """How many prompts' caches fit where a micro-batch does."""
        each = max(len(prompt.case.prompt_ids) for prompt in prompts) + group_size * self._settings.max_new_tokens
        return max(1, self._passes.budget * _CACHED_TOKENS_PER_TRAINED // each)

    def _is_cut_off(self, reply: list[int]) -> bool:
        return reply[-1] not in self._tokenizer.stop_ids


def require_signal(figures: list[dict[str, Any]], steps: int) -> None:
    """Stop a training in which no group's rewards have differed yet. `figures` has those of each step so far."""
    if len(figures) < min(_PATIENCE, steps) or any(each["skipped"] < each["groups"] for each in figures):
        return
    rewards = [each["reward"] for each in figures if each["reward"] is not None]
    if statistics.fmean(each["cut_off"] for each in figures) > 0.5:
        cause = "Most replies were cut off, and those get 0. Raise train.max_new_tokens, or ask for shorter ones."
    elif all(math.isclose(each["unscored"] + each["cut_off"], 1) for each in figures):
        cause = (
            "No metric of train.rewards applied to any. Built-in ones but valid_json need the rows' answers, "
            "and a judge must be strong enough to give verdicts that can be read."
        )
    elif min(rewards) == 1:
        cause = "Every reply got full marks, so the model does this already. Give harder rows, or a stricter reward."
    else:
        cause = (
            f"The mean reward is {statistics.fmean(rewards):.2f}. Give credit for a reply that is partly right, "
            "or teach the form with sft first."
        )
    raise InputError(f"In {len(figures)} steps, no prompt's replies differed in reward, so nothing is learned. {cause}")


def _mean_reward(groups: list[Group]) -> float | None:
    rewards = [reward for group in groups for reward in group.counted]
    return statistics.fmean(rewards) if rewards else None


def _place(job: Job, number: int) -> str:
    return origin(job.inputs["report"], number) if "report" in job.inputs else f"example {number}"
