# Teaches a small model to send each support ticket to one of six queues.
#
# The data is synthetic: it is generated from model-written phrasings, and no phrasing in held_out.jsonl occurs in
# train.jsonl. Replace both files with your own.
name: ticket-router
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  eval: held_out.jsonl
train:
  epochs: 1
  learning_rate: 2e-3
engines:  # or `engines: auto`, which tries several and puts the fastest first
  - {backend: onnx, quantization: int8}
benchmark:
  metrics: [exact_match]
  concurrency: [1, 8]
gate: {}  # promotes it if it beats the base model and keeps up with TF-IDF, and later if it is no worse than production
