"""The options of a request for a completion, with their types and limits."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tunelathe.inference.sampling import Sampling
from tunelathe.serve.bodies import Json

MOST_CHOICES = 16
MOST_LOGPROBS = 20
MOST_REPLIES = 128
"""To all of a request's prompts together."""

_COLDEST = 1e-5
_IGNORED = frozenset(
    {"model", "user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
    | {"store", "include"}
)
"""What a client may say about a request, which has no bearing on its reply."""
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs", "min_p"), 0),
    **dict.fromkeys(("best_of", "repetition_penalty"), 1),
    **dict.fromkeys(("logprobs", "echo", "ignore_eos"), False),
    **dict.fromkeys(("max_tokens", "seed", "top_k"), -1),
    **dict.fromkeys(("stop", "suffix"), ""),
    "logit_bias": {},
    "modalities": ["text"],
}
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _StreamOptions(BaseModel, strict=True, extra="allow"):
    include_usage: bool | None = False


class Options(BaseModel):
    """What every route takes. Any other option is the engine's to honour."""

    model_config = ConfigDict(strict=True, extra="allow")

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=32)] = []
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=0, lt=2**31)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    response_format: Json | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def likeliest(self) -> int | None:
        """How many of the likeliest tokens are told with each token. None where no probabilities are asked for."""
        return None

    @property
    def sampling(self) -> Sampling:
        narrows = self.top_p < 1 or self.top_k > 1  # which means nothing without sampling
        temperature = float(narrows) if self.temperature is None else self.temperature
        is_greedy = temperature < _COLDEST or not self.top_p
        return Sampling(
            temperature=0 if is_greedy else temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed and self.seed % 2**31,
            extra=self.model_extra or {},
            top_logprobs=self.likeliest or 0,
        )


class ChatOptions(Options):
    messages: list[Json] = Field(min_length=1)
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None
    verbosity: str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)

    @property
    def likeliest(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def template_arguments(self, template: str) -> Json:
        """Its chat_template_kwargs, and those of OpenAI's options that the template's source names."""
        hints = {"reasoning_effort": self.reasoning_effort, "verbosity": self.verbosity}
        return {name: value for name, value in hints.items() if value and name in template} | self.chat_template_kwargs


class TextOptions(Options):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)

    @property
    def likeliest(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or all(isinstance(each, int) for each in self.prompt)
        return [self.prompt] if is_one else list(self.prompt)


def what_is_asked(body: Json) -> Json:
    """A request without the options that ask nothing, which an engine that lacks them need not refuse."""
    return {key: value for key, value in body.items() if not (key in _IGNORED or _is_default(key, value))}


def _is_default(key: str, value: Any) -> bool:
    # 0 and False are equal in Python, but `logprobs: 0` asks for each token's own probability.
    return key in _DEFAULTS and value == _DEFAULTS[key] and isinstance(value, bool) == isinstance(_DEFAULTS[key], bool)
