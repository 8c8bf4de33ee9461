name: brief-sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: answers.jsonl, holdout: 0}
train: {epochs: 3}
engines: []
