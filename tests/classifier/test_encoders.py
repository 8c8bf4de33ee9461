"""An encoder's folder is read as sentence-transformers reads it, and a saved one is read back by it."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer

from tests.support import needs
from tests.support.models import save_tiny_encoder
from tunelathe.backends.onnx.classifier import build_classifier
from tunelathe.backends.onnx.label_session import OnnxLabelSession
from tunelathe.data.label_tokenizer import LabelTokenizer
from tunelathe.errors import InputError
from tunelathe.models.classifier import Dense, load_encoder
from tunelathe.models.encoder_folder import is_encoder
from tunelathe.recipe.engines import Onnx
from tunelathe.work.base import Context

CPU = torch.device("cpu")
TEXTS = ["Is the apple red", "horse", "1 2 3 " * 40, ""]
POOLING = "1_Pooling/config.json"
WIDTH = {"word_embedding_dimension": 32}
PROMPT = {"config_sentence_transformers.json": {"prompts": {"q": "query: "}, "default_prompt_name": "q"}}
NO_MEAN = WIDTH | {"pooling_mode_mean_tokens": False}
LAYOUTS = {
    "no modules": ((), {}),
    "first token": (("1_Pooling", "2_Normalize"), {POOLING: NO_MEAN | {"pooling_mode_cls_token": True}}),
    "last token": (("1_Pooling",), {POOLING: NO_MEAN | {"pooling_mode_lasttoken": True}}),
    "two flags": (("1_Pooling",), {POOLING: WIDTH | {"pooling_mode_mean_tokens": 1, "pooling_mode_max_tokens": 1}}),
    "two modes": (("1_Pooling",), {POOLING: WIDTH | {"pooling_mode": ["mean", "cls"]}}),
    "short": (("1_Pooling",), {POOLING: WIDTH, "sentence_bert_config.json": {"max_seq_length": 16}}),
    "prompt": (("1_Pooling",), {POOLING: WIDTH} | PROMPT),
    "prompt left out": (("1_Pooling",), {POOLING: WIDTH | {"include_prompt": False}} | PROMPT),
    "dense": (
        ("1_Pooling", "2_Dense"),
        {POOLING: WIDTH, "2_Dense/config.json": {"in_features": 32, "out_features": 8}},
    ),
}


def outputs_of(folder, texts=TEXTS):
    tokenizer = LabelTokenizer(folder)
    return load_encoder(folder, tokenizer.prompt_tokens, CPU).outputs(tokenizer.encode(texts)).numpy()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_embeddings_are_those_of_sentence_transformers_before_and_after_saving(tmp_path, layout):
    modules, files = LAYOUTS[layout]
    folder = save_tiny_encoder(tmp_path / "base", modules=modules, files=files)
    if layout == "dense":
        weights = {"linear.weight": torch.randn(8, 32), "linear.bias": torch.randn(8)}
        save_file(weights, folder / "2_Dense" / "model.safetensors")
    ours = outputs_of(folder)
    np.testing.assert_allclose(ours, SentenceTransformer(str(folder), device="cpu").encode(TEXTS), atol=1e-5)

    tokenizer = LabelTokenizer(folder)
    load_encoder(folder, tokenizer.prompt_tokens, CPU).save(saved := tmp_path / "saved")
    tokenizer.save(saved)
    texts = [*TEXTS, "the [SEP] apple"]
    np.testing.assert_allclose(outputs_of(saved)[: len(ours)], ours, atol=1e-6)
    np.testing.assert_allclose(outputs_of(saved, texts), SentenceTransformer(str(saved)).encode(texts), atol=1e-5)


def test_a_text_that_spells_a_special_token_stays_text(encoder):
    (ids,) = LabelTokenizer(encoder).encode(["the [SEP] apple"])
    assert ids.count(3) == 1 and len(ids) == 7


def test_minilm_reads_256_tokens_whatever_its_other_files_say():
    names = ("tokenizer.json", "config.json", "tokenizer_config.json", "sentence_bert_config.json")
    (folder,) = {needs.hub_file(name, "sentence-transformers/all-MiniLM-L6-v2").parent for name in names}
    tokenizer = LabelTokenizer(folder)
    fitting, long, huge = tokenizer.encode_to_fit(["word " * 254, "word " * 255, " " * 10**7 + "word"])
    assert (len(fitting.ids), fitting.is_cut) == (256, False)
    assert long == (fitting.ids, True)
    assert huge.is_cut


@pytest.mark.parametrize(
    ("modules", "files", "named"),
    [
        (("1_Pooling", "2_LSTM"), {POOLING: WIDTH}, "LSTM"),
        (("1_Pooling",), {POOLING: {"pooling_mode_weightedmean_tokens": True}}, "weightedmean"),
        (("1_Pooling",), {}, "lacks 1_Pooling/config.json"),
    ],
)
def test_a_module_that_cannot_be_computed_is_refused_by_name(tmp_path, modules, files, named):
    with pytest.raises(InputError, match=named):
        outputs_of(save_tiny_encoder(tmp_path, modules=modules, files=files))


@pytest.mark.parametrize(
    ("config", "names", "expected"),
    [
        ({"model_type": "xlm-roberta", "architectures": ["XLMRobertaForMaskedLM"]}, (), True),
        ({"model_type": "mpnet"}, (), True),
        ({"model_type": "gemma3_text", "architectures": ["Gemma3TextModel"]}, ["modules.json"], True),
        ({"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}, ["modules.json"], False),
        ({"model_type": "bert", "is_decoder": True}, (), False),
        ({"model_type": "llama"}, (), False),
    ],
)
def test_encoders_are_told_from_generators(config, names, expected):
    assert is_encoder(config, names) is expected


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {}),
        ("distilbert", {"hidden_dim": 64}),
        ("mpnet", {"max_position_embeddings": 66}),
        ("xlm-roberta", {"max_position_embeddings": 66}),
        ("modernbert", {"max_position_embeddings": 512, "local_attention": 16, "bos_token_id": 2, "eos_token_id": 3}),
    ],
)
def test_an_engine_follows_torch_and_no_row_changes_another(tmp_path, family, settings, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    base = save_tiny_encoder(tmp_path / "base", family, **settings)
    encoder = load_encoder(base, 0, CPU)
    encoder.layers.append(Dense(torch.randn(5, 32), None))
    encoder.save(model := tmp_path / "model")
    tokenizer = LabelTokenizer(base)
    tokenizer.save(model)
    rows = tokenizer.encode([*TEXTS, "plum", "Is the tiger big", "4 5 6 " * 40])
    expected = encoder.outputs(rows).numpy()
    for quantization, tolerance in (("none", 1e-4), ("int8", 0.1)):
        context = Context(tmp_path / quantization)
        build_classifier(Onnx(quantization=quantization), model, engine := context.folder("engine"), context)
        session = OnnxLabelSession(engine, 1)
        together = session.logits(rows)
        np.testing.assert_allclose(together, expected, atol=tolerance)
        np.testing.assert_array_equal(together, np.concatenate([session.logits([row]) for row in rows]))
    sizes = [(tmp_path / name / "engine" / "model.onnx.data").stat().st_size for name in ("int8", "none")]
    assert sizes[0] < sizes[1]
