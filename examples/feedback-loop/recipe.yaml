# The help desk has a new team, returns, which train.jsonl knows nothing of. The model learns it from corrections.
# In this folder, with the server in a terminal of its own:
#
#   tunelathe run recipe.yaml
#   tunelathe serve help-desk@production --log requests
#   python review.py
#   tunelathe run recipe.yaml --set "data.train=[train.jsonl, requests]"
#   python review.py
name: help-desk
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  eval: eval.jsonl
train: {epochs: 6, learning_rate: 1e-3}
benchmark: {concurrency: []}
gate: {at_least: 0.5}
