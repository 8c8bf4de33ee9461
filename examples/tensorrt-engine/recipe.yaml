# It needs an NVIDIA GPU and TensorRT-LLM 1.2, the last version with trtllm-build. See docs/tensorrt-llm.md.
name: review-mood-gpu
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train:
    source: ../sft/reviews.csv
    columns: {prompt: Review, response: Mood}
    system: Answer with happy or unhappy.
  holdout: 0.25
train: {epochs: 4, learning_rate: 1e-3}
engines:
  # Converted to a TensorRT-LLM checkpoint, and compiled for this GPU by trtllm-build.
  - {backend: tensorrt-llm, runtime: engine, name: engine}
  # The default runtime, to compare it with.
  - {backend: tensorrt-llm, name: pytorch}
benchmark: {concurrency: [1, 8]}
