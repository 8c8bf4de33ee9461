"""Each objective against TRL's trainer for it, on one identical batch with identical weights."""

import math

import datasets
import pytest
import torch
import trl
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.support.training import disturb, examples_for, inputs_for, relative_error, train, training_for
from tests.support.trl_rows import split, trl_rows


def trl_trainer(objective, model, folder):
    kind = {"pt": "SFT", "sft": "SFT", "rm": "Reward", "dpo": "DPO", "kto": "KTO"}[objective]
    texts = {"SFT": {"text": "a"}, "KTO": {"prompt": "a", "completion": "b", "label": True}}
    tokenizer = AutoTokenizer.from_pretrained(model, pad_token="<|endoftext|>")
    extra = {"dpo": {"beta": 0.3}, "kto": {"beta": 0.3, "undesirable_weight": 1.5}}.get(objective, {})
    load = AutoModelForSequenceClassification if objective == "rm" else AutoModelForCausalLM
    return getattr(trl, f"{kind}Trainer")(
        model=load.from_pretrained(model, num_labels=1, pad_token_id=0),
        args=getattr(trl, f"{kind}Config")(
            folder, use_cpu=True, bf16=False, activation_checkpointing=False, report_to=[], **extra
        ),
        train_dataset=datasets.Dataset.from_list(
            [texts.get(kind, {"prompt": "a", "chosen": "b", "rejected": "c"})] * 8
        ),
        processing_class=tokenizer,
        peft_config=LoraConfig(
            r=8, lora_alpha=16, target_modules="all-linear", task_type="SEQ_CLS" if objective == "rm" else "CAUSAL_LM"
        ),
    )


@pytest.mark.parametrize("objective", ["pt", "sft", "rm", "dpo", "kto"])
def test_loss_and_gradient_match_trl(objective, tiny_model, tmp_path):
    inputs, numbers = inputs_for(tmp_path, tiny_model, examples_for(objective)), list(range(7))
    ours = training_for(inputs, objective=objective, beta=0.3, undesirable_weight=1.5)
    rows = ours.splits["train"]
    ours.passes.budget = 60  # several micro-batches
    if objective in ("dpo", "kto"):
        ours.passes.note_reference(rows, numbers)
    disturb(ours.passes.scorer)
    if objective == "kto":  # or the KL term, which is cut off at zero, would go untested
        assert ours.passes._kl(rows, numbers) > 0.01
    trainer = trl_trainer(objective, tiny_model, tmp_path / "trl")
    theirs = {
        name.removeprefix("base_model.").replace("model.score.modules_to_save.default", "score"): parameter
        for name, parameter in trainer.model.named_parameters()
        if parameter.requires_grad
    }
    assert theirs.keys() == ours.state.parameters.keys()
    for name, parameter in theirs.items():
        parameter.data.copy_(ours.state.parameters[name])

    batch = trl_rows(objective, rows.examples(numbers), rows.mismatched(numbers, 512) if objective == "kto" else ())

    loss = ours.passes.gradient(rows, numbers).item()
    expected = trainer.compute_loss(trainer.model.train(), trainer.data_collator(batch))
    expected.backward()

    assert loss == pytest.approx(expected.item(), rel=1e-5)
    actual, wanted = (
        torch.cat([each[name].grad.flatten() for name in theirs]) for each in (ours.state.parameters, theirs)
    )
    assert relative_error(actual, wanted) < 1e-4


@pytest.mark.parametrize("method", ["lora", "full"])
def test_dpo_begins_at_ln_2_and_scores_the_reference_once(method, tiny_model, tmp_path, monkeypatch):
    from tunelathe.train.passes import Passes

    noted, note = [], Passes.note_reference
    monkeypatch.setattr(Passes, "note_reference", lambda *call: (noted.extend(call[2]), note(*call)))
    inputs = inputs_for(tmp_path, tiny_model, examples_for("dpo"))

    metrics, _ = train(inputs, objective="dpo", method=method, epochs=5, batch_size=4, learning_rate=1e-3)

    assert metrics["losses"][0] == pytest.approx(math.log(2), abs=1e-6)
    assert metrics["losses"][-1] < 0.6
    assert sorted(noted) == list(range(7))


def test_kto_pairs_every_prompt_with_another_rows_answer(tiny_model, tmp_path):
    examples = examples_for("kto")
    rows = training_for(inputs_for(tmp_path, tiny_model, examples), objective="kto").splits["train"]
    pairs, own = ([split(sequence) for (sequence,) in each] for each in (rows.mismatched(range(7), 512), examples))

    assert [prompt for prompt, _ in pairs] == [prompt for prompt, _ in own]
    assert sorted(answer for _, answer in pairs) == sorted(answer for _, answer in own)
    assert not any(pair in own for pair in pairs)
