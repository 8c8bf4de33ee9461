"""Makes a base model ready to train by one method, and saves what it has become."""

import itertools
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunelathe.data.tokens import Sequence
from tunelathe.files import read_json, write_json
from tunelathe.models.architecture import other_towers
from tunelathe.models.folder import CONFIG, FACTS, REWARD_HEAD, WEIGHT_INDEX, WEIGHTS, TunedFacts, shards_in
from tunelathe.models.load import best_dtype, load_model
from tunelathe.models.portable import text_config
from tunelathe.models.skeleton.meta import meta_model
from tunelathe.models.tensor_files import read_slots
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.train.adapter import add_adapter, can_train_tokens, save_adapter
from tunelathe.train.distributed.loading import Unread, load_unread
from tunelathe.train.distributed.parallel import World, whole
from tunelathe.train.job import Job
from tunelathe.train.objectives import RULES
from tunelathe.train.precision import dtype_name, training_dtype
from tunelathe.train.scorer import Scorer
from tunelathe.train.state import State

_PIECE_ELEMENTS = 2**25

Weights = dict[str, Any]


@dataclass(frozen=True)
class TrainableModel:
    scorer: Scorer
    adapter_config: dict[str, Any] | None
    """None when every weight is trained."""
    facts: TunedFacts
    unread: Unread

    def save(self, state: State, world: World, folder: Path) -> None:
        """Write the trained weights, on the first process. Every process must call it, to give its shards."""
        weights = {name.removeprefix("model."): p for name, p in state.parameters.items() if name.startswith("model.")}
        head = _gathered({name: p for name, p in state.parameters.items() if name == "score.weight"}, world)
        if self.adapter_config is None:
            self._save_whole(_in_pieces(weights) if state.is_sharded else [weights], world, folder)
        elif adapter := _gathered(weights, world):
            save_adapter(adapter, self.adapter_config, folder)
        if head:
            save_file(head, folder / REWARD_HEAD)
        if world.rank == 0:
            write_json(folder / FACTS, self.facts.model_dump())

    def _save_whole(self, pieces: list[Weights], world: World, folder: Path) -> None:
        places: dict[str, str] = {}
        for number, piece in enumerate(pieces, 1):
            if gathered := _gathered(piece, world):
                with tempfile.TemporaryDirectory(dir=folder) as saved:
                    self.scorer.model.save_pretrained(saved, state_dict=gathered, max_shard_size=2**62)
                    file = f"model-{number:05d}-of-{len(pieces):05d}.safetensors" if len(pieces) > 1 else WEIGHTS
                    Path(saved, CONFIG).replace(folder / CONFIG)
                    # Under the names that checkpoints use, which may not be the model's.
                    places |= dict.fromkeys(read_slots(Path(saved, WEIGHTS).replace(folder / file)), file)
                gathered.clear()
        if places and len(pieces) > 1:
            write_json(folder / WEIGHT_INDEX, {"metadata": {}, "weight_map": places})


def _gathered(weights: Weights, world: World) -> Weights:
    """Weights, whole, on the first process's CPU. The others get nothing, but must still take part."""
    wholes = ((name, whole(weight.detach())) for name, weight in weights.items())
    return {name: weight.cpu().contiguous() for name, weight in wholes if world.rank == 0}


def _in_pieces(weights: Weights) -> list[Weights]:
    """Cut weights into pieces of whole layers, since a checkpoint may join several of a layer's weights."""
    pieces: list[Weights] = [{}]
    for _, names in itertools.groupby(weights, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        if sum(weight.numel() for weight in pieces[-1].values()) > _PIECE_ELEMENTS:
            pieces.append({})
        pieces[-1] |= {name: weights[name] for name in names}
    return pieces


def prepare(job: Job, tokenizer: ChatTokenizer, sample: Sequence, world: World, notices: list[str]) -> TrainableModel:
    """Load a base model for training. One that may have to be sharded stays in its files for now."""
    base = job.inputs["weights"]
    settings = job.settings
    device = world.device
    full = settings.method == "full"
    quantized = settings.method == "qlora"
    computed_in = training_dtype(job, device, notices)
    # Updates to a 16-bit weight would be rounded away, so those that are trained stay in fp32.
    dtype = torch.float32 if full else computed_in
    if world.size > 1 and not quantized:
        model, unread = load_unread(base, dtype)
    else:
        model, unread = load_model(base, device=device, dtype=dtype, four_bit=quantized), {}
    torch.manual_seed(settings.seed)
    new_ids = _add_token_rows(model, tokenizer, settings.added_tokens)
    config = None
    for weight in other_towers(model):
        weight.requires_grad_(False)
    if not full:
        stored = [name for shard in shards_in(base) for name in read_slots(shard)]
        untrained = _untrained_control_tokens(base, tokenizer, sample) if can_train_tokens(model, stored) else []
        if untrained:
            names = ", ".join(tokenizer.decode([token]) for token in untrained)
            notices.append(f"The base model does not stop at this template's end of turn, so {names} are trained too.")
        config = add_adapter(model, settings.lora, stored, sorted({*new_ids, *untrained}))
        if quantized:  # bitsandbytes has replaced the layers that would tell
            config["fan_in_fan_out"] = any(
                isinstance(m, Conv1D) for m in meta_model(read_json(base / CONFIG)).modules()
            )
    score = _reward_head(model) if RULES[settings.objective].has_head else None
    scorer = Scorer(model, device, score)
    scorer.autocast = full and computed_in == torch.bfloat16
    rows = model.config.get_text_config().vocab_size
    facts = TunedFacts(dtype=dtype_name(best_dtype(device)), vocab_size=rows)
    if score is not None:
        facts.pad_token_id = _reward_pad_id(model, tokenizer)
    return TrainableModel(scorer, config, facts, unread)


def _add_token_rows(model: PreTrainedModel, tokenizer: ChatTokenizer, added: list[str]) -> list[int]:
    """Gives each new token a row that starts as the mean of the old ones, and returns their ids."""
    ids = sorted({number for number in map(tokenizer.backend.token_to_id, added) if number is not None})
    old_rows = model.config.get_text_config().vocab_size
    if not ids or ids[-1] < old_rows:  # many models have spare rows
        return ids
    model.resize_token_embeddings(ids[-1] + 1, mean_resizing=False)
    tables: list[Any] = [model.get_input_embeddings(), model.get_output_embeddings()]
    for table in tables:
        table.weight.data[old_rows:] = table.weight.data[:old_rows].float().mean(0)
        if getattr(table, "bias", None) is not None:
            table.bias.data[old_rows:] = 0
    return sorted({*ids, *range(old_rows, ids[-1] + 1)})


def _untrained_control_tokens(base: Path, tokenizer: ChatTokenizer, sample: Sequence) -> list[int]:
    """The template's tokens that the base model has not learned.

    LoRA leaves embeddings alone, so by itself it cannot teach a model to write a token that it has never seen.
    """
    config = read_json(base / CONFIG)
    known = config.get("eos_token_id", text_config(config).get("eos_token_id"))
    end_of_turn = tokenizer.stop_ids[0]
    if end_of_turn in (known if isinstance(known, list) else [known]) or end_of_turn not in sample.input_ids:
        return []
    return sorted({end_of_turn, *(token for token in sample.input_ids if token in tokenizer.control_tokens)})


def _reward_head(model: PreTrainedModel) -> torch.nn.Linear:
    embedding = {id(parameter) for parameter in model.get_input_embeddings().parameters()}
    for parameter in model.get_output_embeddings().parameters():
        if id(parameter) not in embedding:
            parameter.requires_grad_(False)
    width = model.get_output_embeddings().weight.shape[1]  # OPT projects its hidden state down first
    head = torch.nn.Linear(width, 1, bias=False)
    torch.nn.init.normal_(head.weight, std=1 / (width + 1))
    return head


def _reward_pad_id(model: PreTrainedModel, tokenizer: ChatTokenizer) -> int | None:
    """Choose a reward model's pad token.

    transformers reads a reward at the last token that is not padding, so no stop token may be the pad token.
    """
    named = tokenizer.backend.token_to_id(tokenizer.named_tokens.get("pad_token", ""))
    candidates = [named, getattr(model.config, "pad_token_id", None), *sorted(tokenizer.control_tokens)]
    return next((token for token in candidates if token is not None and token not in tokenizer.stop_ids), None)
