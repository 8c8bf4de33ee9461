"""Builds engines and opens them: ONNX Runtime, GGUF and TensorRT-LLM."""
