"""Tokenizes through `llama-server`, for an imported file whose only tokenizer is the one inside it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gguf import TokenType

from tunelathe.backends.gguf.programs import MODEL_FILE
from tunelathe.backends.gguf.session import LlamaSession
from tunelathe.files import read_json
from tunelathe.inference.session import Session
from tunelathe.models.folder import GENERATION_CONFIG
from tunelathe.models.skeleton.gguf_header import read_header
from tunelathe.models.source import files_at
from tunelathe.models.template import ChatTemplate


class ServerTokenizer:
    """The tokenizer in the GGUF file in `engine`, with the template and the stop tokens that `settings` has."""

    def __init__(self, session: Session, engine: Path, settings: Path) -> None:
        assert isinstance(session, LlamaSession)
        self._session = session
        named = read_json(settings / "tokenizer_config.json")
        self.template = ChatTemplate(named.pop("chat_template"), named)
        self.response_template: dict[str, Any] | None = None
        self.start_ids = session.start_ids()
        self.stops = [session.decode([number]) for number in read_json(settings / GENERATION_CONFIG)["eos_token_id"]]
        _, metadata = read_header(files_at(str(engine))[MODEL_FILE])
        tokens = metadata["tokenizer.ggml.tokens"]
        types = enumerate(metadata.get("tokenizer.ggml.token_type", ()))
        self.control_tokens = {n: tokens[n] for n, kind in types if kind == TokenType.CONTROL and tokens[n]}
        self._size = len(tokens)

    def has_token(self, number: int) -> bool:
        return 0 <= number < self._size

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._session.encode(list(texts))

    def decode(self, ids: Sequence[int]) -> str:
        return self._session.decode(ids)
