"""The models that a recipe may get when it names none. All are under the Apache 2.0 licence."""

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MULTILINGUAL_CHAT_MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
GPU_CHAT_MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
