name: review-mood
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train:
    source: reviews.csv
    columns: {prompt: Review, response: Mood}
    system: Answer with happy or unhappy.
  holdout: 0.25
train: {epochs: 4, learning_rate: 1e-3}
engines:
  - {backend: onnx, quantization: int8}
  - {backend: onnx, quantization: int4}
benchmark: {concurrency: 1}
