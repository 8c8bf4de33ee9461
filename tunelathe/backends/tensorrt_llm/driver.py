"""Runs in TensorRT-LLM's or gptqmodel's own interpreter, which may be Python 3.10 and has no tunelathe.

`python driver.py TASK` calls that function with the job.json beside this file, and writes result.json.
"""

import json
import math
import os
import sys
from pathlib import Path
from typing import Any


def convert(job: dict[str, Any]) -> None:
    """Make a TensorRT-LLM checkpoint from a Hugging Face folder."""
    from tensorrt_llm import AutoModelForCausalLM, Mapping
    from tensorrt_llm.models.modeling_utils import QuantConfig
    from tensorrt_llm.quantization import QuantAlgo

    quantization = dict(job["quantization"])
    for key in ("quant_algo", "kv_cache_quant_algo"):
        quantization[key] = quantization[key] and QuantAlgo[quantization[key]]
    # By relative paths, because words such as "mpt" or "lambada" in one make TensorRT-LLM load something else.
    Path("model").symlink_to(job["model"])
    model_class = AutoModelForCausalLM.get_trtllm_model_class("model")
    ranks = job["tp_size"] * job["pp_size"]

    def settings(rank: int) -> dict[str, Any]:
        mapping = Mapping(world_size=ranks, rank=rank, tp_size=job["tp_size"], pp_size=job["pp_size"])
        return {"dtype": job["dtype"], "mapping": mapping, "quant_config": QuantConfig(**quantization)}

    if not job["rows"]:
        for rank in range(ranks):
            model = model_class.from_hugging_face("model", **settings(rank))
            model.save_checkpoint(job["target"], save_config=rank == 0)
            del model
        return
    _calibrate_on(job["rows"], job["texts"])
    model_class.quantize(
        "model",
        job["target"],
        **settings(0),
        calib_dataset="rows",
        calib_batches=len(job["rows"]),
        calib_batch_size=1,
        calib_max_seq_length=max(map(len, job["rows"])),
    )


def _calibrate_on(rows: list[list[int]], texts: list[str]) -> None:
    """Give the rows to ModelOpt's calibration as ids, and to TensorRT-LLM's own, for int8 caches, as text."""
    from tensorrt_llm.quantization import quantize_by_modelopt

    def batches(device: Any = None, **_: Any) -> list[dict[str, Any]]:
        import torch

        return [{"input_ids": torch.tensor([ids], device=device)} for ids in rows]

    # Its own loader pads every row to the longest with no mask, and gives AWQ only 32 of them.
    quantize_by_modelopt.get_calib_dataloader = batches
    # Qwen's reads 512 texts however many there are. It keeps only largest values, which repeats do not change.
    texts = texts * math.ceil(512 / len(texts))
    Path("rows").mkdir()
    Path("rows/train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def gptq(job: dict[str, Any]) -> None:
    if (os.cpu_count() or 1) <= 2:  # gptqmodel would give itself one worker, and then ask for two
        os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    from gptqmodel import GPTQModel, QuantizeConfig

    # TensorRT-LLM takes the groups in their natural order, so activation order stays off.
    settings = QuantizeConfig(bits=4, group_size=job["group_size"], desc_act=False, sym=True)
    model = GPTQModel.load(job["model"], settings)
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in job["rows"]], batch_size=1)
    model.save(job["target"])


def encode(job: dict[str, Any]) -> Any:
    """Tokenize rendered chats as trtllm-serve does."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(job["tokenizer"])(job["texts"], add_special_tokens=False)["input_ids"]


if __name__ == "__main__":  # MPI's workers import this file again
    os.chdir(Path(__file__).absolute().parent)
    task = {"convert": convert, "gptq": gptq, "encode": encode}[sys.argv[1]]
    Path("result.json").write_text(json.dumps(task(json.loads(Path("job.json").read_text()))))
