# In this folder:
#   tunelathe run sft.yaml
#   tunelathe promote latest:brief-sft --alias tuned
#   tunelathe run dpo.yaml
name: brief
model: brief-sft@tuned
data: {train: pairs.jsonl, holdout: 0.25}
train: {objective: dpo, epochs: 3, learning_rate: 2e-4}
engines: []
