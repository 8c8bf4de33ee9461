# The model's chat template must render tools. SmolLM2's drops them, and would be refused.
name: weather-tools
model: Qwen/Qwen2.5-0.5B-Instruct
data: {train: calls.jsonl, holdout: 0.25}
train: {epochs: 2}
engines: []
benchmark:
  metrics: [tool_call]
  max_new_tokens: 48
