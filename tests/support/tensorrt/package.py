"""Installed as both `tensorrt_llm` and `gptqmodel`: the calls that driver.py makes, with their real signatures."""

import enum
import json
import shutil
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from contract import begin, require

QuantAlgo = enum.StrEnum(
    "QuantAlgo",
    {name: name for name in "W8A16 W4A16 W4A16_AWQ W4A8_AWQ W4A16_GPTQ FP8 INT8 NVFP4 W8A8_SQ_PER_CHANNEL".split()},  # noqa: SIM905
)
for module in ("models", "models.modeling_utils", "quantization"):
    sys.modules[f"{__name__}.{module}"] = sys.modules[__name__]


@dataclass(kw_only=True)
class Mapping:
    world_size: int
    rank: int
    tp_size: int
    pp_size: int


@dataclass(kw_only=True)
class QuantConfig:
    quant_algo: QuantAlgo | None = None
    kv_cache_quant_algo: QuantAlgo | None = None
    group_size: int = 128
    has_zero_point: bool = False
    pre_quant_scale: bool = False

    @property
    def calibrated(self):
        return self.kv_cache_quant_algo or self.quant_algo not in (None, "W8A16", "W4A16", "W4A16_GPTQ")


class AutoModelForCausalLM:
    def __init__(self, folder, dtype, mapping, quantization):
        self.folder, self.rank = Path(folder), mapping.rank
        source = json.loads((self.folder / "config.json").read_text())
        require(dtype in ("float16", "bfloat16"), f"bad dtype {dtype}")
        require(mapping.world_size == mapping.tp_size * mapping.pp_size, "bad mapping")
        require(quantization.quant_algo != "INT8", "INT8 is for the KV cache")
        require((quantization.quant_algo == "W4A16_GPTQ") == ("quantization_config" in source), "GPTQ is imported")
        self.config = source | {"dtype": dtype, "mapping": asdict(mapping), "quantization": asdict(quantization)}

    @classmethod
    def get_trtllm_model_class(cls, folder):
        return cls

    @classmethod
    def from_hugging_face(cls, folder, *, dtype, mapping, quant_config):
        generation, fault = begin("convert", rank=mapping.rank)
        require("tensorrt" in generation["backends"] and not quant_config.calibrated, "this needs quantize()")
        return cls(folder, dtype, mapping, QuantConfig() if fault == "unquantized" else quant_config)

    @classmethod
    def quantize(cls, folder, target, *, dtype, mapping, quant_config, calib_dataset, calib_batches, **sizes):
        texts = [json.loads(line)["text"] for line in Path(calib_dataset, "train.jsonl").read_text().splitlines()]
        begin("convert", texts=texts)
        require(set(sizes) == {"calib_batch_size", "calib_max_seq_length"}, f"unknown arguments {sizes}")
        require(quant_config.calibrated and mapping.rank == 0 and calib_batches <= len(texts), "bad calibration")
        model = cls(folder, dtype, mapping, quant_config)
        for model.rank in range(mapping.world_size):
            model.save_checkpoint(target, save_config=True)

    def save_checkpoint(self, target, save_config):
        shutil.copyfile(self.folder / "model.safetensors", Path(target, f"rank{self.rank}.safetensors"))
        if save_config:
            Path(target, "config.json").write_text(json.dumps(self.config))


QuantizeConfig = dict


@dataclass
class GPTQModel:
    folder: str
    settings: dict

    @classmethod
    def load(cls, folder, settings):
        return cls(folder, settings)

    def quantize(self, calibration, batch_size):
        begin("gptq", rows=[row["input_ids"] for row in calibration], settings=self.settings)

    def save(self, target):
        shutil.copyfile(Path(self.folder, "model.safetensors"), Path(target, "model.safetensors"))
        config = json.loads(Path(self.folder, "config.json").read_text())
        Path(target, "config.json").write_text(json.dumps(config | {"quantization_config": self.settings}))
