"""Every architecture that we let ONNX Runtime's builder have must predict what it predicts in torch."""

import numpy as np
import onnx_ir as ir
import onnxruntime_genai as genai
import pytest

from tests.support.engines import Workbench, save_merged
from tests.support.families import MODELS, divergence, rope, uneven_model
from tests.support.models import random_model
from tunelathe.backends import onnx
from tunelathe.backends.onnx.binding import Feed
from tunelathe.backends.onnx.runtime import Passes, Runtime
from tunelathe.backends.protocol import ModelFacts
from tunelathe.errors import InputError
from tunelathe.files import read_json, write_json
from tunelathe.recipe.engines import Onnx
from tunelathe.site.machine import Place

pytestmark = pytest.mark.usefixtures("builder_in_this_process")

SHARED = ("llama-3", "smollm", "qwen2", "qwen3", "gemma", "gemma-2", "gemma-3", "phi-3", "phi-3-longrope")
BUILT = {name: MODELS[name] for name in SHARED} | {
    "mistral": ("mistral", {"sliding_window": 128}),
    "granite": ("granite", {"embedding_multiplier": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}),
    "phi": ("phi", {"hidden_size": 128}),
}


@pytest.mark.parametrize("name", BUILT)
def test_unquantized_gives_the_distribution_that_torch_gives(name, tmp_path):
    assert divergence(Onnx(quantization="none"), uneven_model(*BUILT[name]), tmp_path) < 1e-5
    assert_both_graphs_agree(tmp_path)


@pytest.mark.parametrize("name", BUILT)
def test_w8a8_stays_near_torch_and_holds_no_float_matrix(name, tmp_path):
    assert 0 < divergence(Onnx(quantization="w8a8"), uneven_model(*BUILT[name]), tmp_path) < 0.01
    assert float_weights(tmp_path) == []
    assert_both_graphs_agree(tmp_path)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("name", ["smollm", "qwen2"])
def test_no_embedding_stays_in_float32(name, quantization, tmp_path):
    assert divergence(Onnx(quantization=quantization), uneven_model(*BUILT[name]), tmp_path) < 0.2
    assert float_weights(tmp_path) == []
    assert_both_graphs_agree(tmp_path)


def test_w8a8_cannot_saturate_a_processor_without_vnni(tmp_path):
    built = Workbench(Onnx(quantization="w8a8"), save_merged(tmp_path / "model"), tmp_path).build()
    products = [node for node in ir.load(built / "model.onnx").graph if node.op_type == "MatMulIntegerToFloat"]
    largest = max(abs(node.inputs[1].const_value.numpy().astype(int)).max() for node in products)
    assert 2 * 255 * largest < 2**15


def assert_both_graphs_agree(folder):
    """A session computes only the logits that it reads, and they are what the runtime gives to one who loads it."""
    (engine,), tokens = folder.glob("*/engine"), list(range(40, 52))
    runtime = genai.Model(str(engine))
    plain = genai.Generator(runtime, genai.GeneratorParams(runtime))
    plain.append_tokens(tokens)
    (whole,) = plain.get_output("logits")
    assert len(whole) == len(tokens)
    runtime = Runtime(engine, shares=True)
    passes = Passes(runtime)
    last = runtime.slots - 1
    for slot in {0, last}:
        passes.resize(slot, len(tokens))
    for count in (3, 1, len(tokens)):
        feeds = {0: Feed(0, [7, 8], 2)} | {last: Feed(0, tokens, count)}
        np.testing.assert_allclose(passes.run(feeds)[last], whole[-count:], atol=1e-4)
    np.testing.assert_allclose(passes.run({last: Feed(0, tokens)}, is_alone=True)[last], whole[-1:], atol=1e-4)


def float_weights(folder):
    """The large float32 matrices that the one built engine under a folder multiplies by, or looks tokens up in."""
    (path,) = folder.glob("*/engine/model.onnx")
    used = [value for node in ir.load(path).graph if node.op_type in ("MatMul", "Gather") for value in node.inputs]
    tensors = [value.const_value for value in used if value.const_value is not None]
    return [each.name for each in tensors if each.dtype == ir.DataType.FLOAT and each.size > 32 * 32]


def test_fewer_bits_cost_more(tmp_path):
    int8, int4 = (divergence(Onnx(quantization=q), uneven_model("llama", {}), tmp_path / q) for q in ("int8", "int4"))
    assert 0 < 10 * int8 < int4 < 0.2


def test_the_context_ends_at_a_window_that_it_would_get_wrong(tmp_path):
    with pytest.raises(InputError, match="fills the model's 16"):
        divergence(Onnx(quantization="none"), uneven_model("mistral", {"sliding_window": 16}), tmp_path)


def test_every_architecture_is_tested():
    tested = {type(random_model(kind, **settings)).__name__ for kind, settings in BUILT.values()}
    assert tested == {f"{name}ForCausalLM" for name in onnx.ARCHITECTURES}


@pytest.mark.parametrize(
    ("name", "config"), [("Olmo", {}), ("Llama", rope("linear", factor=4.0)), ("Phi", {"qk_layernorm": True})]
)
def test_what_it_builds_wrongly_is_refused(name, config):
    facts = ModelFacts(config | {"architectures": [f"{name}ForCausalLM"]}, 64)
    assert "cannot build" in onnx.BACKEND.check(Onnx(), facts, Place()).problems[0]


def test_an_engine_ships_decoding_as_it_is_measured(tmp_path):
    model = save_merged(tmp_path / "model")
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3}
    write_json(model / "generation_config.json", read_json(model / "generation_config.json") | sampling)
    search = read_json(Workbench(Onnx(), model, tmp_path).build() / "genai_config.json")["search"]
    assert [search[key] for key in sampling] == [False, 1.0, 1, 1.0, 1.0]
