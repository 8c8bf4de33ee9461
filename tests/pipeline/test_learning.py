"""The default learning rate, and the notices on a training's losses."""

import random

import pytest

from tunelathe.model_kinds import kind_of
from tunelathe.pipeline.figures import Training
from tunelathe.pipeline.learning import learning_notices
from tunelathe.recipe.train import Train

TRAIN = {"learning_rate": 2e-4, "max_steps": None}


@pytest.mark.parametrize(
    ("settings", "width", "rate"),
    [
        ({}, 576, 3.7e-3),
        ({}, 64, 3.7e-3),
        ({}, 960, 2.5e-3),
        ({}, 1536, 1.1e-3),
        ({}, 4096, 4e-4),
        ({"lora": {"alpha": 32}}, 2000, 5e-4),
        ({"learning_rate": 2e-4}, 576, 2e-4),
        ({"method": "full"}, 576, 1e-5),
        ({"objective": "dpo"}, 576, 2e-5),
        ({}, None, 2e-4),
    ],
)
def test_the_default_rate(settings, width, rate):
    assert Train(**settings).resolved(width).learning_rate == rate


def noisy(curve, noise, seed=0):
    draw = random.Random(seed)
    return Training(losses=[curve(step / 60) * draw.lognormvariate(0, noise) for step in range(60)])


@pytest.mark.parametrize(
    ("curve", "said"),
    [
        (lambda t: 3 - 2.5 * t, "still learning fast"),
        (lambda t: 3 if t < 0.05 else 9, "diverged"),
        (lambda t: 20 if 0.02 < t < 0.3 else 3 - 2 * t, "diverged"),
        (lambda t: 0.3 if 0.1 < t < 0.7 else 4, "diverged"),
    ],
)
def test_a_notice_names_the_setting(curve, said):
    (notice,) = learning_notices(noisy(curve, 0.1), TRAIN, kind_of("sft"))
    assert said in notice and "train.learning_rate from 0.0002" in notice


@pytest.mark.parametrize("curve", [lambda t: 1.5, lambda t: 3 * 0.001**t, lambda t: 2 - 0.2 * t])
def test_a_settled_or_noisy_loss_gets_none(curve):
    assert not any(learning_notices(noisy(curve, 0.2, seed), TRAIN, kind_of("sft")) for seed in range(20))
