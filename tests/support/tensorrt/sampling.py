"""What trtllm-serve makes of a request's options, which is not always what was asked."""

from contract import require

_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
FIELDS = {*_PENALTIES, "min_p", "seed", "top_p", "top_k", "logit_bias", "response_format"}


class BatchFailure(Exception):
    """An error in a step of the whole batch, which ends every active request."""


def applied(body, options, *, is_engine, version):
    """The options that would shape the reply."""
    used = {name: value for name, value in body.items() if name in FIELDS and value is not None}
    # serve/openai_server.py sizes it by the tokenizer, and _torch/pyexecutor/sampler.py adds it to the logits.
    if used.get("logit_bias"):
        raise BatchFailure("the bias has not the size of the logits")
    if not is_engine and (version < "1.3" or version.startswith("1.3.0rc")):  # _torch/pyexecutor/sampler.py
        used = {name: value for name, value in used.items() if name not in (*_PENALTIES, "min_p", "seed")}
    asked = used.pop("response_format", None)
    if asked and "guided_decoding_backend" in options:
        used["schema"] = _schema_of(asked, version)
    elif asked:  # cpp/tensorrt_llm/executor/executorImpl.cpp. PyTorch says nothing.
        require(not is_engine, "Request is specified with GuidedDecodingParams, but GuidedDecoder is not setup.")
    return used


def _schema_of(response_format, version):
    """serve/openai_protocol.py, `_response_format_to_guided_decoding_params`."""
    kind = response_format.get("type")
    if kind == "json_object":
        return {"type": "object"}
    key = {"json": "schema", "json_schema": "json_schema", "ebnf": "ebnf"}.get(kind)
    require(response_format.get(key) is not None, f"no schema for the response format {kind}")
    schema = response_format[key]
    return schema.get("schema", schema) if kind == "json_schema" and version >= "1.3" else schema
