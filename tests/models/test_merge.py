"""The merged folder, loaded afresh by transformers, computes what the trained model did."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.support.models import random_model, save_tiny_model, save_tokenizer
from tests.support.training import examples_for, inputs_for, relative_error, row, train_and_merge

IDS = torch.tensor([examples_for("sft")[3][0].input_ids])


def assert_same_scores(training, merged, ids=IDS):
    model = AutoModelForCausalLM.from_pretrained(merged)
    with torch.no_grad():
        expected = training.passes.scorer([row(ids[0].tolist(), ids.shape[1] - 1)])
        actual = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    assert relative_error(actual, expected) < 1e-5
    return model


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_sharded_bf16_checkpoint(method, tied, tmp_path):
    random_model(tie_word_embeddings=tied).bfloat16().save_pretrained(tmp_path / "base", max_shard_size="60KB")
    base = save_tokenizer(tmp_path / "base")

    training, merged = train_and_merge(inputs_for(tmp_path, base, examples_for("sft")), method=method)

    model = assert_same_scores(training, merged)
    assert relative_error(model(IDS).logits, AutoModelForCausalLM.from_pretrained(base)(IDS).logits.float()) > 0.1


def test_gpt2s_transposed_weights_under_their_old_names(tmp_path):
    base = save_tiny_model(tmp_path / "base", "gpt2")
    tensors = {
        name.removeprefix("transformer."): t.clone() for name, t in load_file(base / "model.safetensors").items()
    }
    save_file(tensors, base / "model.safetensors")
    assert_same_scores(*train_and_merge(inputs_for(tmp_path, base, examples_for("sft"))))


def test_a_mixture_of_experts_with_the_default_targets(tmp_path):
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    base = save_tiny_model(tmp_path / "base", "qwen2_moe", num_experts=4, num_experts_per_tok=2, **sizes)
    assert_same_scores(*train_and_merge(inputs_for(tmp_path, base, examples_for("sft"))))


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_the_adapter_loads_in_peft_and_qlora_merges_into_the_float_weights(model_type, tmp_path):
    tiny_model = save_tiny_model(tmp_path / "base", model_type)
    training, merged = train_and_merge(inputs_for(tmp_path, tiny_model, examples_for("sft")), method="qlora")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), training._job.output)
    assert relative_error(AutoModelForCausalLM.from_pretrained(merged)(IDS).logits, adapted(IDS).logits) < 1e-5


@pytest.mark.parametrize(
    ("model_type", "tied"), [("llama", True), ("llama", False), ("phi", False), ("gpt_neox", False)]
)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_added_tokens_and_an_unlearned_stop_token_are_trained(model_type, tied, method, tmp_path):
    size = Tokenizer.from_file(str(save_tokenizer(tmp_path / "base") / "tokenizer.json")).get_vocab_size()
    base = save_tiny_model(tmp_path / "base", model_type, tie_word_embeddings=tied, eos_token_id=0, vocab_size=size)
    tokenizer = Tokenizer.from_file(str(shutil.copytree(base, tmp_path / "grown") / "tokenizer.json"))
    tokenizer.add_tokens(["<route>"])
    tokenizer.save(str(tmp_path / "grown" / "tokenizer.json"))
    ids = torch.tensor([[1, 30, 31, size, 40, 2]])
    inputs = inputs_for(tmp_path, base, [[row(ids[0].tolist(), 3)]]) | {"tokenizer": tmp_path / "grown"}

    training, merged = train_and_merge(inputs, method=method, added_tokens=["<route>"], epochs=40)

    model = assert_same_scores(training, merged, ids)
    assert model(ids).logits[0, 2:5].softmax(-1).gather(1, ids[0, 3:, None])[[0, 2]].min() > 0.9
    if method == "lora":
        before, after = (
            m.get_output_embeddings().weight[:size] for m in (AutoModelForCausalLM.from_pretrained(base), model)
        )
        assert (before != after).any(1).nonzero()[:, 0].tolist() == [1, 2]
        assert "<|im_end|> are trained too" in training.notices[0]


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_reward_model_keeps_its_head_and_scores_padded_batches_alike(method, tiny_model, tmp_path):
    inputs = inputs_for(tmp_path, tiny_model, examples_for("rm"))
    training, merged = train_and_merge(inputs, objective="rm", method=method, learning_rate=1e-3)
    examples = training.splits["train"].examples([0, 4])
    tokenizer = AutoTokenizer.from_pretrained(merged)
    batch = tokenizer.pad({"input_ids": [s.input_ids[:-1] for pair in examples for s in pair]}, return_tensors="pt")

    first, second = (AutoModelForSequenceClassification.from_pretrained(merged)(**batch).logits for _ in range(2))

    assert torch.equal(first, second)
    assert relative_error(first.view(2, 2), training.passes.sides(examples)) < 1e-4
    assert tokenizer.decode(examples[0][0].input_ids[-3:-1]) == "<|im_end|>\n"
    assert json.loads((merged / "config.json").read_text())["architectures"] == ["LlamaForSequenceClassification"]
