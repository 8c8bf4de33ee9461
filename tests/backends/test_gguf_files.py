"""What a GGUF engine holds beside its weights: vocabulary, stop tokens, template, Modelfile."""

import json
import shutil
import unicodedata

import gguf
import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

from tests.support import needs
from tests.support.engines import Workbench, awkward_texts, cases_for, save_merged
from tests.support.models import CHATML, random_model, save_tokenizer
from tunelathe.backends.gguf.ollama import modelfile
from tunelathe.backends.gguf.splitting import PATTERNS, tokenizer_kind
from tunelathe.backends.protocol import ModelFacts, backend_of
from tunelathe.errors import InputError
from tunelathe.files import file_sha256, read_json, write_json
from tunelathe.inference.session import Capacity
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.engines import Gguf
from tunelathe.site.machine import Machine, Place, Tools
from tunelathe.work.defaults import Defaults

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
WORDS, BYTES = pre.ByteLevel(add_prefix_space=False), pre.ByteLevel(add_prefix_space=False, use_regex=False)
SPLITTERS = {
    "gpt-2": WORDS,
    "falcon": pre.Sequence(
        [pre.Punctuation("contiguous"), WORDS, pre.Digits(False), pre.Split(Regex("[0-9][0-9][0-9]"), "isolated")]
    ),
    **{name: pre.Sequence([pre.Split(Regex(pattern), "isolated"), BYTES]) for name, pattern in PATTERNS.items()},
}


def saving(tokenizer, template=CHATML, **named):
    def save(folder):
        folder.mkdir()
        tokenizer.save(str(folder / "tokenizer.json"))
        write_json(folder / "tokenizer_config.json", {"chat_template": template, "eos_token": "<|im_end|>"} | named)
        return folder

    return save


def built(folder, tokenizer=save_tokenizer, quantization="f16", **settings):
    needs.program("llama-server")
    model = save_merged(folder / "model", tokenizer=tokenizer, **settings)
    bench = Workbench(Gguf(quantization=quantization), model, folder)
    bench.build()
    return bench


def assert_same_ids(bench, texts):
    with bench.session(Capacity()) as session:
        assert session.encode(texts) == ChatTokenizer(bench.model).encode(texts)


def in_chat(texts):
    return [f"<|im_start|>user\n{text}<|im_end|>\n" for text in texts]


def field(bench, name):
    return gguf.GGUFReader(bench.inputs["engine"] / "model.gguf").fields[name].contents()


def test_smollm2_is_tokenized_exactly_as_in_training(tmp_path):
    def smollm2(folder):
        folder.mkdir()
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(needs.hub_file(name), folder / name)
        return folder

    bench = built(tmp_path, smollm2, vocab_size=49152, hidden_size=32)
    assert_same_ids(bench, awkward_texts() + in_chat(awkward_texts()) + ["Steps:\n\n1. Mix  20 eggs"])


@pytest.mark.parametrize("name", SPLITTERS)
def test_byte_level_vocabularies(name, tmp_path):
    # Trained without any splitting, so that it has merges across every boundary that a wrong splitter would miss.
    # Not Falcon's: it takes some bytes for digits, which llama.cpp does not, and its real merges never cross those.
    tokenizer = Tokenizer(models.BPE(ignore_merges=name in ("llama-bpe", "tekken")))
    tokenizer.pre_tokenizer, tokenizer.decoder = SPLITTERS[name] if name == "falcon" else BYTES, decoders.ByteLevel()
    options = {"special_tokens": SPECIAL, "initial_alphabet": pre.ByteLevel.alphabet(), "show_progress": False}
    tokenizer.train_from_iterator(awkward_texts(), trainers.BpeTrainer(vocab_size=600, **options))
    tokenizer.pre_tokenizer = SPLITTERS[name]

    bench = built(tmp_path, saving(tokenizer), vocab_size=640)

    assert field(bench, "tokenizer.ggml.pre") == name
    texts = awkward_texts()
    if name in ("tekken", "gpt-4o"):
        assert "combining marks" in bench.notices[0]
        texts = ["".join(c for c in text if not unicodedata.category(c).startswith("M")) for text in texts]
    assert_same_ids(bench, texts + in_chat(texts))


def test_a_vocabulary_without_merges(tmp_path):
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(sorted(pre.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    assert_same_ids(built(tmp_path, saving(tokenizer)), in_chat(["Plain words", "☃☃ é"]))


@pytest.mark.parametrize("style", ["llama-2", "mistral", "gemma"])
def test_sentencepiece_vocabularies(style, tmp_path):
    import sentencepiece
    from tokenizers.processors import TemplateProcessing

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(awkward_texts()),
        model_prefix=str(tmp_path / "pieces"),
        **{"model_type": "bpe", "vocab_size": 520, "byte_fallback": True, "character_coverage": 0.98},
        **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2},
    )
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "pieces.model"))
    ids = {pieces.id_to_piece(number): number for number in range(len(pieces))}
    merges = [(p[:cut], p[cut:]) for p in ids for cut in range(1, len(p)) if p[:cut] in ids and p[cut:] in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", *SPECIAL])
    tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    if style == "mistral":
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    else:
        prepend = [normalizers.Prepend("▁")] if style == "llama-2" else []
        tokenizer.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", "▁")])

    bench = built(tmp_path, saving(tokenizer, "{{ bos_token }}" + CHATML, bos_token="<s>"), vocab_size=544)

    assert field(bench, "tokenizer.ggml.model") == "llama"
    assert_same_ids(bench, [f"<s>{text}" for text in awkward_texts() + in_chat(awkward_texts())])
    assert "<s>" not in (bench.inputs["engine"] / "Modelfile").read_text()
    case, *_ = cases_for(bench.model)
    with bench.session(Capacity()) as session:
        body = {"messages": [{"role": "user", "content": "Is the apple a fruit?"}], "max_tokens": 1, "temperature": 0}
        body["logit_bias"] = [[ChatTokenizer(bench.model).stop_ids[0], 100]]
        answer = session._call("/v1/chat/completions", body)
    assert answer["usage"]["prompt_tokens"] == len(case.prompt_ids)  # so there is one BOS, not two


def test_an_unknown_way_of_splitting_is_refused_from_the_tokenizer_alone(tiny_model):
    tokenizer = read_json(tiny_model / "tokenizer.json")
    assert tokenizer_kind(tokenizer) == "smollm"
    tokenizer["pre_tokenizer"]["pretokenizers"][0]["individual_digits"] = False
    facts = ModelFacts(read_json(tiny_model / "config.json"), 64, lambda name: json.dumps(tokenizer).encode())

    (problem,) = backend_of(Gguf()).check(Gguf(), facts, Place()).problems

    assert "would tokenize prompts wrongly" in problem


@pytest.mark.parametrize("place", range(1, 6))
def test_every_stop_token_ends_a_reply(place, tmp_path):
    stop_ids = [2, 301, 302, 303, 304, 305]
    model = random_model(tie_word_embeddings=False)
    with torch.no_grad():  # whatever it is given, it says that one token
        model.model.embed_tokens.weight[:, 0] = 100
        model.lm_head.weight[stop_ids[place], 0] = 10

    def with_stops(folder):
        write_json(save_tokenizer(folder) / "generation_config.json", {"eos_token_id": stop_ids})
        return folder

    with built(tmp_path, with_stops, model=model).session(Capacity()) as session:
        answer = session._complete([5, 6], 4)

    assert (answer["tokens"], answer["stop_type"]) == ([stop_ids[place]], "eos")


def test_k_quants_use_an_importance_matrix_and_repeat_exactly(tmp_path):
    needs.program("llama-quantize")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "max_position_embeddings": 64}
    one, other = (built(tmp_path / name, quantization="q4_k_m", **sizes) for name in ("one", "other"))

    reader = gguf.GGUFReader(one.inputs["engine"] / "model.gguf")
    assert gguf.GGMLQuantizationType.Q4_K in {tensor.tensor_type for tensor in reader.tensors}
    assert field(one, "quantize.imatrix.entries_count") == 7
    assert field(one, "tokenizer.chat_template") == CHATML
    assert file_sha256(one.inputs["engine"] / "model.gguf") == file_sha256(other.inputs["engine"] / "model.gguf")


def test_without_llama_cpp_our_own_types_are_still_written(tmp_path):
    bare, model = Machine(tools=Tools(llama_cpp=str(tmp_path))), save_merged(tmp_path / "model")
    bench = Workbench(Gguf(quantization="q4_0"), model, tmp_path, bare)

    assert (bench.build() / "model.gguf").exists()
    assert "conda-forge" in bench.backend.running_problems(*[Place(machine=bare)] * 2)[0]
    facts = ModelFacts(read_json(model / "config.json"), 64)
    assert "llama-quantize" in bench.backend.check(Gguf(quantization="q6_k"), facts, Place(machine=bare)).problems[0]


def test_a_weight_beyond_f16_is_refused(tmp_path):
    model = random_model()
    model.lm_head.weight.data[0, 0] = 1e6
    with pytest.raises(InputError, match=r"output\.weight is too large for F16"):
        Workbench(Gguf(quantization="f16"), save_merged(tmp_path / "model", model=model), tmp_path).build()


def test_the_modelfile_has_the_template_and_the_stops(tiny_model):
    assert modelfile(ChatTokenizer(tiny_model), 512, [], Defaults(max_new_tokens=20)).splitlines() == [
        "FROM ./model.gguf",
        r'TEMPLATE """{{ $system := .System }}{{ range .Messages }}{{ if eq .Role "developer" }}'
        r"{{ $system = .Content }}{{ end }}{{ end }}"
        r'{{ if $system }}{{ "<|im_start|>system\n" }}{{ $system }}{{ "<|im_end|>\n<|im_start|>user\n" }}'
        r'{{ else }}{{ "<|im_start|>user\n" }}{{ end }}{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}'
        r'{{ .Content }}{{ if eq (len (slice $.Messages $i)) 1 }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}'
        r'{{ else }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}{{ end }}{{ else if eq .Role "assistant" }}'
        r'{{ .Content }}{{ "<|im_end|>\n<|im_start|>user\n" }}{{ end }}{{ end }}"""',
        'PARAMETER stop "<|im_end|>"',
        "PARAMETER num_ctx 512",
        "PARAMETER repeat_penalty 1",
        "PARAMETER temperature 0",
        "PARAMETER top_k 1",
        "PARAMETER num_predict 20",
    ]


def test_a_template_that_go_cannot_follow_is_left_out_with_a_notice(tiny_model):
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}<|im_end|>{% endfor %}"
    notices = []
    assert "TEMPLATE" not in modelfile(ChatTokenizer(tiny_model, numbered), 512, notices, Defaults())
    assert "Ollama will guess" in notices[0]
