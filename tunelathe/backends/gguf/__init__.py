"""GGUF files for llama.cpp and Ollama, written by us and run by `llama-server`.

The types that the `gguf` package has are written straight from the merged model. K-quants go through a checkpoint,
an F16 file with an importance matrix, which they all share.
"""

import importlib.metadata
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from tunelathe.backends.gguf import instructions, programs
from tunelathe.backends.gguf.families import context_lengths, context_limit, estimate_bytes, family_problems
from tunelathe.backends.gguf.header import template_for_llama_cpp, write_header_defaults
from tunelathe.backends.gguf.ollama import modelfile
from tunelathe.backends.gguf.programs import CONTEXT_FILE, MODEL_FILE
from tunelathe.backends.gguf.session import LlamaSession
from tunelathe.backends.gguf.splitting import tokenizer_kind
from tunelathe.backends.protocol import Backend, Capability, Checked, ModelFacts
from tunelathe.errors import InputError
from tunelathe.files import parse_json, read_json, replacing, write_json
from tunelathe.inference.session import Capacity, Session
from tunelathe.models.folder import copy_tokenizer
from tunelathe.models.skeleton.model import Weight
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.engines import Gguf, GgufType
from tunelathe.site.machine import Place, Tools
from tunelathe.work.base import Context, Inputs
from tunelathe.work.defaults import Defaults
from tunelathe.work.kinds import Toolchain

_QUANTIZERS = ("llama-quantize", "llama-imatrix")
_SHARED_TOKENS_PER_SLOT = 1024


class GgufBackend(Backend[Gguf]):
    def check(self, engine: Gguf, model: ModelFacts, place: Place) -> Checked[Gguf]:
        problems = family_problems(model.architecture, model.config)
        if not problems and (tokenizer := model.read_file("tokenizer.json")):
            try:
                tokenizer_kind(parse_json(tokenizer, "tokenizer.json"))
            except InputError as error:
                problems.append(str(error))
        if self.checkpoint_of(engine) and (absent := _absent(_QUANTIZERS, place)):
            problems.append(
                f"K-quants need {absent}. {programs.HOW_TO_GET} Or choose q8_0 or q4_0, which need nothing."
            )
        return Checked(engine, problems)

    def estimate_bytes(self, engine: Gguf, weights: list[Weight]) -> float:
        return estimate_bytes(engine.quantization, weights)

    def longest_sequence(self, engine: Gguf, config: Mapping[str, Any]) -> tuple[int | None, str]:
        return context_limit(config), ", or choose another backend"

    def running_problems(self, place: Place, built_at: Place) -> list[str]:
        if not _absent(("llama-server",), place):
            return []
        return [f"Measuring it needs llama-server. {programs.HOW_TO_GET} Or stop before that with `--until build`."]

    def hardware(self, place: Place, toolchain: Toolchain | None) -> str:
        """The processor and any GPU, since llama-server takes a GPU if it was built for one."""
        return f"{place.cpu}, with {place.machine.gpu}" if place.machine.gpu else place.cpu

    def checkpoint_of(self, engine: Gguf) -> Gguf | None:
        return None if engine.quantization in get_args(GgufType) else Gguf(quantization="f16")

    def calibrates(self, engine: Gguf) -> bool:
        return True

    def convert(self, engine: Gguf, inputs: Inputs, target: Path, context: Context) -> dict[str, Any]:
        from tunelathe.backends.gguf.writer import write_gguf

        write_gguf(inputs["model"], target / MODEL_FILE, engine.quantization, context)
        return programs.measure_importance(inputs["model"], inputs["train"], target, context)

    def build(self, engine: Gguf, inputs: Inputs, target: Path, context: Context) -> None:
        from tunelathe.backends.gguf.writer import full_config, write_gguf

        model = inputs["model"]
        if "checkpoint" in inputs:
            programs.quantize(inputs["checkpoint"], target / MODEL_FILE, engine.quantization, context)
        else:
            write_gguf(model, target / MODEL_FILE, engine.quantization, context)
        copy_tokenizer(model, target)
        config = full_config(model)
        longest, usual = context_lengths(config)
        if longest < config.get("max_position_embeddings", 0):
            context.notices.append(
                f"llama.cpp agrees with this model only up to {longest} tokens, so the GGUF file's context ends there."
            )
        write_json(target / CONTEXT_FILE, {"longest": longest, "usual": usual})
        (target / "Modelfile").write_bytes(modelfile(ChatTokenizer(model), usual, context.notices, Defaults()).encode())

    @contextmanager
    def open_session(self, engine: Gguf, folder: Path, context: Context, capacity: Capacity) -> Iterator[Session]:
        if capacity.at_once and capacity.at_once > Gguf.most_at_once:
            setting = "--slots" if capacity.served_as else "benchmark.concurrency"
            raise InputError(f"llama-server writes at most {Gguf.most_at_once} replies at once. Lower {setting}.")
        key = secrets.token_hex()
        tokens = _context_tokens(read_json(folder / CONTEXT_FILE), capacity)
        stop_ids = read_json(folder / "generation_config.json")["eos_token_id"]
        with programs.server(folder, context, key, capacity, tokens) as (address, server):
            yield LlamaSession(address, stop_ids, server, key, shares_context=bool(capacity.served_as))

    def write_defaults(self, folder: Path, defaults: Defaults) -> None:
        tokenizer = ChatTokenizer(folder)
        write_header_defaults(folder / MODEL_FILE, template_for_llama_cpp(tokenizer.template))
        text = modelfile(tokenizer, read_json(folder / CONTEXT_FILE)["usual"], [], defaults)
        with replacing(folder / "Modelfile") as partial:
            partial.write_bytes(text.encode())

    def capabilities(self, tools: Tools) -> list[Capability]:
        def with_programs(what: str, *names: str) -> Capability:
            paths = [programs.locate(name, tools) for name in names]
            return Capability(what, all(paths), str(paths[0]) if all(paths) else programs.HOW_TO_GET)

        return [
            with_programs("measure, chat, serve", "llama-server"),
            Capability("write f16, bf16, q8_0, q4_0", True, f"gguf {importlib.metadata.version('gguf')}"),
            with_programs("write K-quants", *_QUANTIZERS),
            *_full_speed(tools),
        ]

    def trial_engines(self, tools: Tools) -> list[Gguf]:
        k_quants = all(programs.locate(name, tools) for name in _QUANTIZERS)
        return [Gguf(), Gguf(quantization="q6_k")] if k_quants else [Gguf()]


def _full_speed(tools: Tools) -> Iterator[Capability]:
    server = programs.locate("llama-server", tools)
    used = instructions.instruction_sets(server) if server else None
    if used is None:
        return
    missing = instructions.unused(used)
    fault = f"This llama-server is built without {', '.join(missing)}, which this processor has. "
    yield Capability("run at full speed", not missing, fault + instructions.HOW_TO_BUILD if missing else " ".join(used))


def _context_tokens(lengths: Mapping[str, int], capacity: Capacity) -> int:
    """The context for all of a server's slots. Served ones share it, since few conversations are long at once."""
    slots = capacity.at_once or programs.USUAL_SLOTS
    each = lengths["usual"] if capacity.tokens is None else min(capacity.tokens + 1, lengths["longest"])
    if not capacity.served_as:
        return slots * each
    return min(max(each, slots * _SHARED_TOKENS_PER_SLOT), lengths["longest"])


def _absent(names: tuple[str, ...], place: Place) -> str:
    """Name the programs that are missing here.

    A pool's programs cannot be seen from here; its worker reports those that it lacks.
    """
    return " and ".join(name for name in names if not place.pool and not programs.locate(name, place.machine.tools))


BACKEND = GgufBackend()
