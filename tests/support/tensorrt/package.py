"""Installed as both `tensorrt_llm` and `gptqmodel`: the calls that driver.py makes, with their real signatures."""

import enum
import json
import shutil
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from contract import begin, require
from tokenizers import Tokenizer

QuantAlgo = enum.StrEnum(
    "QuantAlgo",
    {name: name for name in "W8A16 W4A16 W4A16_AWQ W4A8_AWQ W4A16_GPTQ FP8 INT8 NVFP4 W8A8_SQ_PER_CHANNEL".split()},  # noqa: SIM905
)
for module in ("models", "models.modeling_utils", "quantization"):
    sys.modules[f"{__name__}.{module}"] = sys.modules[__name__]
quantize_by_modelopt = sys.modules[__name__]


def texts_in(folder):
    return [json.loads(line)["text"] for line in Path(folder, "train.jsonl").read_text().splitlines()]


def get_calib_dataloader(dataset_name_or_dir, tokenizer, batch_size, calib_size, block_size, device, include_labels):
    """quantization/quantize_by_modelopt.py: rows are padded on the left, and the mask is dropped."""
    tokenizer.enable_truncation(block_size)
    tokenizer.enable_padding(direction="left")
    rows = tokenizer.encode_batch(texts_in(dataset_name_or_dir)[:calib_size])
    return [{"input_ids": np.array([row.ids])} for row in rows]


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

    @property
    def uses_modelopt(self):
        """models/modeling_utils.py, `_requires_modelopt_quantization`."""
        if self.quant_algo is None:
            return self.kv_cache_quant_algo == "FP8"
        return self.quant_algo not in ("W8A16", "W4A16", "W4A16_GPTQ")


def check_quantization(family, config, texts):
    # cpp/tensorrt_llm/kernels/cutlass_kernels/fpA_intB_gemm/fpA_intB_gemm_template.h
    require(config.quant_algo != "W4A8_AWQ" or config.group_size == 128, "W4A8 kernels take only groups of 128")
    if family.startswith("Gemma"):  # models/gemma/model.py, `quantize`
        require(config.quant_algo and config.quant_algo != "NVFP4" and config.uses_modelopt, "Gemma has no such flow")
    elif not config.uses_modelopt:
        # These inherit `quantize` from models/modeling_utils.py, which raises.
        require(not family.startswith(("Phi", "Falcon", "GPTJ")), "this should not call ModelOpt")
        # models/qwen/convert.py, `capture_activation_range`
        require(not family.startswith("Qwen") or texts >= 512, "list index out of range")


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
        texts, rows, source = texts_in(calib_dataset), None, json.loads(Path(folder, "config.json").read_text())
        check_quantization(source["architectures"][0], quant_config, len(texts))
        if quant_config.uses_modelopt:  # quantization/quantize_by_modelopt.py, `quantize_and_export`
            require("mpt" not in folder and "vila" not in folder, "the path makes it load another kind of model")
            batches = get_calib_dataloader(
                dataset_name_or_dir=calib_dataset,
                tokenizer=Tokenizer.from_file(f"{folder}/tokenizer.json"),
                batch_size=sizes["calib_batch_size"],
                calib_size=min(calib_batches, 32) if "AWQ" in str(quant_config.quant_algo) else calib_batches,
                block_size=sizes["calib_max_seq_length"],
                device="cpu",
                include_labels=False,
            )
            rows = [row for batch in batches for row in batch["input_ids"].tolist()]
        begin("convert", texts=texts, rows=rows)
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
