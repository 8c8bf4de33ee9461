# Process workers, each on a machine of its kind. infra/sites has the same pools for Docker and Kubernetes.
store: s3://corp-ml/tunelathe
pools:
  general: {type: process}
  h100s:
    labels: [gpu, h100, tensorrt-llm]
    concurrency: 1
    gpu: H100
    gpus: 1
    memory_gb: 79
    tensorrt_llm: 1.2.1
deployments:
  support: {recipe: recipe.yaml, cron: "0 2 * * *", timezone: Europe/Berlin}
allow: {sources: ["s3://corp-ml/data/"]}
