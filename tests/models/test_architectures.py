"""Each of transformers' architectures trains, merges and answers rightly, or `plan` refuses it with the cause.

CI runs the most used. `make test-architectures` runs them all, and prints the counts.
"""

import os
import re
from collections import defaultdict

import pytest
import torch

from tests.support.architectures import ARCHITECTURES, tiny_architecture
from tests.support.models import save_tokenizer
from tests.support.projects import Project
from tests.support.training import examples_for, inputs_for, relative_error, row, tensors_in, train_and_merge
from tunelathe.inference.torch_session import TorchSession
from tunelathe.models.load import load_model
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.planning.plan import make_plan
from tunelathe.recipe.load import load_recipe
from tunelathe.site.model import Site

pytestmark = pytest.mark.slow
MOST_USED = [
    *("llama", "mistral", "mixtral", "mistral3", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen2_5_vl", "qwen3_vl"),
    *("gemma2", "gemma3_text", "gemma3", "gemma4", "phi3", "gpt2", "gpt_oss", "deepseek_v3", "olmo3", "lfm2"),
]
IN_CI = ("mixtral", "qwen3", "qwen3_5", "gemma4", "gpt2", "gpt_oss")
ASKED = os.environ.get("ARCHITECTURES", "")
CHOSEN = ARCHITECTURES if ASKED == "all" else ASKED.split() or MOST_USED
IDS = torch.tensor([examples_for("sft")[3][0].input_ids])


@pytest.fixture(scope="module")
def outcomes():
    found = defaultdict(list)
    yield found
    for outcome, names in sorted(found.items()) if ASKED else ():
        print(f"\n{len(names)} {outcome}: {', '.join(names)}")


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=ids, use_cache=False).logits[0]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.long) for name in CHOSEN]
)
def test_one_lora_step_merges_with_no_tensor_lost(name, outcomes, tmp_path):
    try:
        tiny_architecture(name).save_pretrained(tmp_path / "base")
    except Exception as error:
        assert name not in MOST_USED, error
        outcomes["have no tiny model"].append(name)
        pytest.skip(f"{name} has no tiny model: {error}")
    base = save_tokenizer(tmp_path / "base")
    if problems := make_plan(load_recipe(Project(tmp_path, base).recipe), Site(), None)["problems"]:
        cause = re.search("cannot be fine-tuned on text, because (.*?)[.]", problems[0])
        assert (bool(cause), name in MOST_USED) == (True, False), problems
        outcomes[f"are refused, because {cause[1]}"].append(name)
        return

    inputs = inputs_for(tmp_path, base, examples_for("sft", 2))
    training, merged = train_and_merge(inputs, epochs=1, learning_rate=3e-3)

    shapes = [{name: value.shape for name, value in tensors_in(folder).items()} for folder in (base, merged)]
    assert shapes[0] == shapes[1]
    before, after = logits(load_model(base)), logits(tuned := load_model(merged))
    with torch.no_grad():  # the trainer's own numbers, which for a causal model do not depend on later tokens
        trained = training.passes.scorer([row(IDS[0].tolist(), IDS.shape[1] - 1)])
    assert relative_error(after[:-1].log_softmax(-1).gather(1, IDS[0, 1:, None])[:, 0], trained) < 1e-4
    (adapted := training.passes.scorer.model).set_attn_implementation(tuned.config._attn_implementation)
    assert relative_error(after, logits(adapted)) < 0.02 * relative_error(after, before)
    changed = torch.cat([IDS[:, :8], IDS[:, 8:].flip(1)], 1)
    assert relative_error(logits(tuned, changed)[:8], after[:8]) < 1e-4
    prompts = [IDS[0, :5].tolist(), IDS[0, :16].tolist()]
    for prompt, reply in zip(prompts, TorchSession(merged, ChatTokenizer(merged)).generate(prompts, 3), strict=True):
        for place, token in enumerate(reply.token_ids):
            scores = logits(tuned, torch.tensor([prompt + reply.token_ids[:place]]))[-1]
            assert scores.max() - scores[token] <= 1e-3 * scores.std()
    outcomes["train"].append(name)
