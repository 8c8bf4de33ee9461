# Teaches a chat model to answer in one short sentence, from questions alone. checks.py says how good a reply is.
name: brief
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: questions.csv
train:
  objective: grpo
  rewards: ["checks.py:is_brief", "checks.py:tells_of_its_topic"]
  max_new_tokens: 64
gate: {}
