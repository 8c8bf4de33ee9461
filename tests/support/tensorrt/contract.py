"""Checks a command line and an options file against one generation of the contract."""

import json
import os
import sys
import time
from pathlib import Path

_OPTIONS = {
    **dict.fromkeys(["max_batch_size", "max_num_tokens", "max_seq_len"], int),
    **dict.fromkeys(["tensor_parallel_size", "pipeline_parallel_size"], int),
    "scheduler_config": {"capacity_scheduler_policy": ["GUARANTEED_NO_EVICT", "MAX_UTILIZATION", "STATIC_BATCH"]},
    "kv_cache_config": {"dtype": ["auto", "fp8"], "enable_block_reuse": [True, False]},
    "guided_decoding_backend": ["xgrammar"],
}


class Violation(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Violation(message)


def parse(generation, arguments):
    """The flags by their main names, with MODEL and the subcommand."""
    program, *rest = map(str, arguments)
    require(program in generation["commands"], f"there is no {program}")
    command, values = generation["commands"][program], {}
    while rest:
        word = rest.pop(0)
        if f"{program} {word}" in generation["commands"]:
            _check_whole(command, values)
            command, values["subcommand"] = generation["commands"][f"{program} {word}"], word
        elif not word.startswith("-"):
            require(command.get("positional") and "MODEL" not in values, f"unexpected argument {word}")
            values["MODEL"] = word
        else:
            name = next((n for n, flag in command["flags"].items() if word in (n, *flag.get("aliases", []))), None)
            require(name and name not in values, f"unknown or repeated flag {word}")
            values[name] = _value(word, command["flags"][name], rest)
    _check_whole(command, values)
    require(program != "trtllm-bench" or "subcommand" in values, "no subcommand")
    require(all(name in values for name in command.get("positional", [])), "no MODEL")
    if "subcommand" in values and values.get("--backend") == "tensorrt":
        require("--engine_dir" in values and "--max_seq_len" not in values, "wrong flags for an engine")
    elif values.get("subcommand") == "throughput":
        require("--max_batch_size" in values and "--max_num_tokens" in values, "a heuristic would set the limits")
    return values


def check_options(options, flags):
    require(options, "an empty options file")
    for key, value in options.items():
        require(key in _OPTIONS, f"unknown option {key}")
        if _OPTIONS[key] is int:
            require(type(value) is int and flags.get(f"--{key}", value) == value, f"{key} disagrees with its flag")
        elif isinstance(_OPTIONS[key], list):
            require(value in _OPTIONS[key], f"bad {key}")
        else:
            require(all(item in _OPTIONS[key].get(name, []) for name, item in value.items()), f"bad {key}")
    if flags.get("--backend") == "tensorrt":
        require(options.get("kv_cache_config", {}).get("dtype", "auto") == "auto", "an engine's cache is built in")
    policy = options["scheduler_config"]["capacity_scheduler_policy"]
    require(flags.get("--scheduler_policy", policy).upper() == policy, "the policy disagrees with its flag")


def check_build(quantization, capability):
    """builder.py, `build`. AWQ and GPTQ count there as INT4 weights."""
    if 10 <= capability < 12:
        algorithm = quantization["quant_algo"] or ""
        require(not algorithm.startswith("W8A8_SQ"), "SmoothQuant is not supported on SM>=100.")
        is_integer = algorithm.startswith(("W4A", "W8A16")) or quantization["kv_cache_quant_algo"] == "INT8"
        require(not is_integer, "INT8/INT4 quantization is not supported on SM>=100.")


def installed():
    """The stand-in's settings, such as its `version` and its GPU's `capability`."""
    return json.loads(Path(os.environ["STAND_IN"], "settings.json").read_text())


def note(name, **call):
    with Path(os.environ["STAND_IN"], "calls.jsonl").open("a") as file:
        file.write(json.dumps({"name": name, "pid": os.getpid()} | call) + "\n")


def begin(name, **call):
    """Note a call to the stand-in, and fail or hang if it was told to. Returns its generation and any other fault."""
    settings = installed()
    note(name, variables=[key for key in os.environ if key.startswith(("SLURM_", "PMIX_", "TRTLLM_"))], **call)
    fault = settings["faults"].get(name)
    if fault == "fail":
        print("[TensorRT-LLM][ERROR] out of memory")
        sys.exit(7)
    if fault == "hang":
        time.sleep(600)
    if fault == "silent":
        sys.exit(0)
    return json.loads(Path(settings["contract"]).read_text())["generations"][settings["generation"]], fault


def _value(word, flag, rest):
    require(not flag.get("deprecated"), f"{word} is deprecated")
    if flag["type"] == "flag":
        return True
    require(rest, f"{word} lacks its value")
    value = rest.pop(0)
    require(value in flag.get("choices", [value]), f"{word} cannot be {value}")
    require(not flag.get("must_exist") or Path(value).exists(), f"{value} does not exist")
    require(flag["type"] != "int" or value.isdigit(), f"{word} needs a number")
    return int(value) if flag["type"] == "int" else value


def _check_whole(command, values):
    for name, flag in command["flags"].items():
        require(name in values or not (flag.get("required") or flag.get("required_in_practice")), f"{name} is needed")
    for group in command.get("mutually_exclusive", []):
        require(sum(name in values for name in group) < 2, f"{group} exclude one another")
