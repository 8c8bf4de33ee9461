# For infra/compose.yaml, whose workers are long-lived containers that run each flow as a process.
store: s3://tunelathe/store
pools:
  general: {type: process}
  gpu: {type: process, labels: [gpu], concurrency: 1}
allow:
  sources: ["s3://data/", "hf://"]
