"""Tiny randomly initialised models, made on the spot."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 320


def random_model(model_type="llama", seed=0, **settings):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
    }
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | settings)).eval()


def save_tokenizer(folder, chat_template=CHATML, texts=(), size=VOCABULARY):
    """Byte-level BPE that splits digits and pads with its stop token, as SmolLM2's does."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = "system\nuser\nassistant\nIs the apple a fruit or animal?\nfruit\nanimal\n pear plum horse tiger number"
    tokenizer.train_from_iterator([words, *texts], trainer)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<|im_start|>", "chat_template": chat_template}
    settings |= {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>", "unk_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_tiny_model(folder, model_type="llama", **settings):
    random_model(model_type, **settings).save_pretrained(folder)
    return save_tokenizer(folder)


ENCODER_WORDS = "is the apple pear plum horse tiger fruit animal red big query : , 0 1 2 3 4 5 6 7 8 9 [ ] sep"


def save_tiny_encoder(folder, model_type="bert", modules=(), files=None, **settings):
    """A random encoder. `modules` are the paths of those after the transformer, and `files` has JSON by file name."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *ENCODER_WORDS.split(), *(f"##{digit}" for digit in range(10))]
    sizes = {"vocab_size": len(words), "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": 64, "pad_token_id": 0}
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model(model_type, **sizes | settings)).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordPiece({word: number for number, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(words[:4])
    tokenizer.enable_truncation(5)  # as published files have limits of their own, which must not count
    tokenizer.save(str(folder / "tokenizer.json"))
    named = dict(zip(("pad_token", "unk_token", "cls_token", "sep_token"), words, strict=False))
    files = {"tokenizer_config.json": named | {"tokenizer_class": "PreTrainedTokenizerFast"}} | (files or {})
    if modules:
        kinds = {"": "Transformer"} | {path: path.partition("_")[2] for path in modules}
        files["modules.json"] = [
            {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for place, (path, kind) in enumerate(kinds.items())
        ]
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder
