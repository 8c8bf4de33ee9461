"""Base and tuned models as Hugging Face folders: fetching, loading, tokenizers, merging."""
