"""The names of an engine's files, and of the inputs that its own graphs have beyond the builder's."""

GRAPH = "model.onnx"
TRIMMED_GRAPH = "trimmed.onnx"
SLOTTED_GRAPH = "slots.onnx"
WEIGHTS = "model.onnx.data"
GENAI_CONFIG = "genai_config.json"

READ = "read"
"""The places, among a pass's tokens, of those that get logits."""
STARTS, ENDS = "starts", "ends"
"""Where each slot's tokens lie among the pass's. An idle slot is given one, whose result is dropped."""
LENGTHS = "lengths"
"""How many tokens each slot's cache holds after the pass."""
KEPT = "kept"
"""The places of the pass's tokens among all that the slots compute."""
IS_SHARED = "is_shared"
"""Whether any slot but the first is at work."""


def slot_name(name: str, slot: int) -> str:
    """What one of the builder's caches is called in a slot."""
    return f"{name}/{slot}" if slot else name
