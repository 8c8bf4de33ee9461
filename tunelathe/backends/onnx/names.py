"""The files of an engine's folder."""

GRAPH = "model.onnx"
WEIGHTS = "model.onnx.data"
GENAI_CONFIG = "genai_config.json"
