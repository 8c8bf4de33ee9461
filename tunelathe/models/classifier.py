"""A classifier in torch: an encoder, its pooling and a linear head, loaded and saved as sentence-transformers does."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel

from tunelathe.errors import InputError
from tunelathe.files import files_under, write_json
from tunelathe.models.encoder_folder import (
    CLASSIFIER_MARK,
    MODULE_CONFIG,
    MODULE_WEIGHTS,
    MODULES,
    POOLING_FLAGS,
    activation_of,
    checked_modules,
    pooling_modes,
)
from tunelathe.models.load import best_device

_TOKENS_AT_ONCE = 4096
"""With padding. It bounds memory, in training too."""
_ACTIVATIONS = {"Tanh": "torch.nn.modules.activation.Tanh", "Identity": "torch.nn.modules.linear.Identity"}


class Pooling(nn.Module):
    """Makes one vector of a text's tokens. Rows are padded on the right."""

    def __init__(self, config: dict[str, Any], width: int, prompt_tokens: int) -> None:
        super().__init__()
        self.modes = pooling_modes(config)
        self._width = width
        self._includes_prompt = config.get("include_prompt", True)
        self._skipped = 0 if self._includes_prompt else prompt_tokens

    def forward(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        states = states[:, self._skipped :]
        mask = attention_mask[:, self._skipped :, None].to(states.dtype)
        return torch.cat([self._pooled(mode, states, mask) for mode in self.modes], dim=-1)

    @staticmethod
    def _pooled(mode: str, states: Tensor, mask: Tensor) -> Tensor:
        if mode == "cls":
            return states[:, 0]
        if mode == "max":
            return states.masked_fill(mask == 0, -torch.inf).amax(1)
        if mode == "lasttoken":
            mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
        return (states * mask).sum(1) / mask.sum(1)

    @property
    def config(self) -> dict[str, Any]:
        """In the older spelling, which more programs read, unless that would join the modes in another order."""
        flags: dict[str, Any] = {flag: mode in self.modes for mode, flag in POOLING_FLAGS.items()}
        modes = flags if pooling_modes(flags) == self.modes else {"pooling_mode": self.modes}
        return {"word_embedding_dimension": self._width, "include_prompt": self._includes_prompt} | modes


class Dense(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str = "Identity") -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.float())
        self.bias = nn.Parameter(torch.zeros(len(weight)) if bias is None else bias.float())
        self._activation = activation

    def forward(self, embeddings: Tensor) -> Tensor:
        outputs = nn.functional.linear(embeddings, self.weight, self.bias)
        return outputs.tanh() if self._activation == "Tanh" else outputs

    @property
    def config(self) -> dict[str, Any]:
        sizes = {"in_features": self.weight.shape[1], "out_features": self.weight.shape[0]}
        return sizes | {"bias": True, "activation_function": _ACTIVATIONS[self._activation]}


class Normalize(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return nn.functional.normalize(embeddings, dim=-1)


class Encoder(nn.Module):
    """Gives each text the outputs of its last layer: an embedding, or once that layer is a head, each label's logit."""

    def __init__(self, transformer: PreTrainedModel, pooling: Pooling, layers: list[nn.Module]) -> None:
        super().__init__()
        self.transformer = transformer
        self.pooling = pooling
        self.layers = nn.Sequential(*layers)
        self.labels: list[str] = []
        """What each output stands for, in a classifier that `load_model` gives."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.transformer(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return self.from_states(states.float(), attention_mask)

    def from_states(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        outputs: Tensor = self.layers(self.pooling(states, attention_mask))
        return outputs

    def padded(self, rows: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """The arguments of `forward` for some texts' tokens."""
        longest = max(map(len, rows))
        pad = getattr(self.transformer.config, "pad_token_id", None) or 0
        ids = torch.tensor([row + [pad] * (longest - len(row)) for row in rows])
        mask = torch.arange(longest) < torch.tensor(list(map(len, rows)))[:, None]
        return ids.to(self.transformer.device), mask.long().to(self.transformer.device)

    @torch.no_grad()
    def outputs(self, rows: Sequence[list[int]]) -> Tensor:
        """Those of any number of texts, on the CPU."""
        batches = list(batches_by_length(rows))
        found = torch.cat([self(*self.padded([rows[at] for at in batch])).cpu() for batch in batches])
        return found[torch.tensor(list(itertools.chain(*batches))).argsort()]

    def save(self, folder: Path) -> None:
        self.transformer.save_pretrained(folder)
        modules = [("", "Transformer")]
        for module in (self.pooling, *self.layers):
            kind = type(module).__name__
            path = f"{len(modules)}_{kind}"
            modules.append((path, kind))
            if isinstance(module, Pooling | Dense):
                write_json(folder / path / MODULE_CONFIG, module.config)
            if isinstance(module, Dense):
                weights = {f"linear.{name}": value.cpu().contiguous() for name, value in module.state_dict().items()}
                save_file(weights, folder / path / MODULE_WEIGHTS, metadata={"format": "pt"})
        listed = [
            {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for place, (path, kind) in enumerate(modules)
        ]
        write_json(folder / MODULES, listed)


def batches_by_length(rows: Sequence[list[int]]) -> Iterator[list[int]]:
    """The rows' places, in batches of like length that fit in memory."""
    batch: list[int] = []
    for at in sorted(range(len(rows)), key=lambda at: len(rows[at])):
        if batch and (len(batch) + 1) * len(rows[at]) > _TOKENS_AT_ONCE:
            yield batch
            batch = []
        batch.append(at)
    yield batch


def load_encoder(folder: Path, prompt_tokens: int, device: torch.device, **options: Any) -> Encoder:
    """Load an encoder or a classifier in float32, with dropout off. `options` are those of `from_pretrained`."""
    modules = checked_modules(files_under(folder), lambda name: (folder / name).read_bytes())
    transformer = _load_transformer(folder, options)
    pooling = Pooling(modules[0][1] if modules else {}, transformer.config.hidden_size, prompt_tokens)
    layers: list[nn.Module] = []
    for module, config in modules[1:]:
        if module.name == "Dense":
            weights = load_file(folder / module.file(MODULE_WEIGHTS))
            layers.append(Dense(weights["linear.weight"], weights.get("linear.bias"), activation_of(config)))
        else:
            layers.append(Normalize())
    return Encoder(transformer, pooling, layers).to(device).eval()


def load_base_encoder(folder: Path, prompt_tokens: int) -> Encoder:
    """Load an encoder so that it gives embeddings of length 1, on the best device. A classifier loses its head."""
    encoder = load_encoder(folder, prompt_tokens, best_device())
    if getattr(encoder.transformer.config, CLASSIFIER_MARK, False):
        del encoder.layers[-1]
    if not (encoder.layers and isinstance(encoder.layers[-1], Normalize)):
        encoder.layers.append(Normalize())
    return encoder


def _load_transformer(folder: Path, options: dict[str, Any]) -> PreTrainedModel:
    try:
        loaded: Any = AutoModel.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **options
        )
    except (ValueError, SafetensorError) as error:
        reason = str(error).splitlines()[0].replace(str(folder), "the model's folder")
        raise InputError(f"transformers cannot load this as an encoder: {reason}") from error
    transformer: PreTrainedModel = loaded[0]
    missing = sorted(loaded[1]["missing_keys"])
    if lost := [name for name in missing if not name.startswith("pooler.")]:
        raise InputError(f"The model's files lack {len(lost)} of its weights, such as {lost[0]}. Download it again.")
    for name in missing:  # BERT's pooler is never used, and random weights would give each run another digest
        nn.init.zeros_(transformer.get_parameter(name))
    return transformer
