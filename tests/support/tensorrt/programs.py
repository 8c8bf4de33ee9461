"""Stand-ins for trtllm-build, trtllm-bench and trtllm-serve."""

import json
import os
import shutil
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import safetensors
import sampling
import yaml
from contract import Violation, begin, check_build, check_options, installed, note, parse, require

_FIELDS = {"model", "prompt", "max_tokens", "temperature", "stream", "stream_options"}
_FIELDS |= {"ignore_eos", "min_tokens", "detokenize", "stop_token_ids"}
_FIELDS |= {"skip_special_tokens", "spaces_between_special_tokens", "n", *sampling.FIELDS}
_SAMPLED = 40
"""The token that stands for any sampled one, so that a reply that should have been greedy is wrong."""


def read(path):
    return json.loads(Path(path).read_text())


def build(flags, generation, fault):
    config, target = read(Path(flags["--checkpoint_dir"], "config.json")), Path(flags["--output_dir"])
    require((flags["--gemm_plugin"] == "nvfp4") == (config["quantization"]["quant_algo"] == "NVFP4"), "wrong plugin")
    check_build(config["quantization"], installed()["capability"])
    for rank in range(config["mapping"]["world_size"]):
        shutil.copyfile(Path(flags["--checkpoint_dir"], f"rank{rank}.safetensors"), target / f"rank{rank}.engine")
    (target / "config.json").write_text(json.dumps({"pretrained_config": config}))


def bench(flags, generation, fault):
    rows = [json.loads(line) for line in Path(flags["--dataset"]).read_text().splitlines()]
    require(all(set(row) == {"task_id", "output_tokens", "input_ids"} for row in rows), "bad dataset")
    require(Path(flags["--model_path"], "tokenizer.json").exists(), "no tokenizer")
    # bench/benchmark/__init__.py, `get_general_cli_options`, and bench/build/dataclasses.py, `get_param_count`
    require("model_type" in read(Path(flags["--model_path"], "config.json")), "not a Hugging Face config")
    weights = Path(flags["--model_path"], "model.safetensors")
    require(weights.exists() and safetensors.deserialize(weights.read_bytes()), "not a safetensors repo")
    engine = flags.get("--backend") == "tensorrt" and fault != "wrong backend"
    folder = Path(flags["--engine_dir" if engine else "--model_path"])
    made = folder / ("config.json" if engine else "hf_quant_config.json")
    quantization = read(made).get("pretrained_config", read(made))["quantization"] if made.exists() else {}
    # Each figure is its place in the contract's list, so that a test can tell which one was read.
    values = {key: float(place) for place, key in enumerate(generation["report_json"]["keys"])}
    values |= {"engine.backend": "TRT" if engine else "Pytorch", "engine.quantization": quantization.get("quant_algo")}
    values["request_info.num_requests"] = len(rows)
    streams = (flags["subcommand"] == "latency" or "--streaming" in flags) and fault != "other keys"
    report = {}
    for key, value in values.items():
        *path, last = key.split(".")
        if streams or path[0] != "streaming_metrics":
            section = report
            for name in path:
                section = section.setdefault(name, {})
            section[last] = value
    Path(flags["--report_json"]).write_text(json.dumps(report))


def serve(flags, generation, fault):
    from llama import Llama
    from tokenizers import Tokenizer

    folder, engine = Path(flags["MODEL"]), flags.get("--backend") == "tensorrt"
    config = read(folder / "config.json")
    model = Llama(config["pretrained_config"], folder / "rank0.engine") if engine else None
    model = model or Llama(config, folder / "model.safetensors")
    require(model.config["torch_dtype" if not engine else "dtype"] in ("float16", "bfloat16"), "not a 16-bit model")
    tokenizer = Tokenizer.from_file(str(Path(flags["--tokenizer"], "tokenizer.json")))
    # llmapi/llm.py, `_try_load_generation_config`: it looks beside the model, and never in the tokenizer's folder.
    stop_ids = [tokenizer.token_to_id(read(Path(flags["--tokenizer"], "tokenizer_config.json"))["eos_token"])]
    if (folder / "generation_config.json").exists():
        stop_ids += read(folder / "generation_config.json")["eos_token_id"]
    options = yaml.safe_load(Path(flags["--config"]).read_text())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/health" else 404)
            self.end_headers()

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            valid = self.path == "/v1/completions" and "model" in body and set(body) <= _FIELDS
            if not (valid and "temperature" in body and len(body["prompt"]) < flags["--max_seq_len"]):
                self.send_error(400)
                return
            try:
                used = sampling.applied(body, options, is_engine=engine, version=installed()["version"])
            except Violation as error:
                self.send_error(400, str(error))
                return
            except sampling.BatchFailure:
                os._exit(1)
            if used or body["temperature"]:
                note("request", applied=used)
            self.send_response(200)
            self.end_headers()
            ids = []
            while len(ids) < body["max_tokens"]:
                ids.append(model.next_token(body["prompt"] + ids) if body["temperature"] == 0 else _SAMPLED)
                if ids[-1] in body.get("stop_token_ids", []) + ([] if body.get("ignore_eos") else stop_ids):
                    self.event({"choices": [{"text": "", "token_ids": [], "finish_reason": "stop"}]})
                    break
                text = tokenizer.decode(ids[-1:], body.get("skip_special_tokens", True))
                choice = {"text": text} if body.get("detokenize", True) else {"token_ids": ids[-1:]}
                self.event({"choices": [choice]})
            self.event({"choices": [], "usage": {"completion_tokens": len(ids)}})
            self.wfile.write(b"data: [DONE]\n\n")

        def event(self, value):
            self.wfile.write(f"data: {json.dumps(value)}\n\n".encode())

    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer((flags["--host"], flags["--port"]), Handler).serve_forever()


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    generation, fault = begin(name, arguments=arguments)
    flags = parse(generation, [f"trtllm-{name}", *arguments])
    if "--config" in flags:
        check_options(yaml.safe_load(Path(flags["--config"]).read_text()), flags)
    {"build": build, "bench": bench, "serve": serve}[name](flags, generation, fault)
