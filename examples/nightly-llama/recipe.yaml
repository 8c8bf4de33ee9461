# Llama is gated on the Hub, so the workers need HF_TOKEN.
name: support
model: meta-llama/Llama-3.1-8B-Instruct
data:
  train: s3://corp-ml/data/support/train/
  eval: s3://corp-ml/data/support/held-out.jsonl
train: {epochs: 2, batch_size: 32}
engines:
  - {backend: tensorrt-llm, quantization: fp8, kv_cache: float8, labels: [h100]}
benchmark:
  metrics: [chrf]
  concurrency: [1, 32]
gate:
  margin: 0.01
  max_quantization_loss: 0.01
  max_latency_ms: 4000
  concurrency: 32
