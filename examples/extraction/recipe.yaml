# The columns `drink` and `order` make one JSON answer: {"drink": "tea", "order": {"count": 2, ...}}.
name: orders
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  eval: eval.jsonl
  system: Write the order as JSON.
  columns: {prompt: text, response: [drink, order]}
train: {epochs: 10, learning_rate: 2e-3}
engines: []
benchmark:
  metrics: [json_fields, valid_json]
  score_base: false
