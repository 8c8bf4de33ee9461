# One container for each run. On each machine: prefect worker start --pool POOL (needs prefect-docker).
# Containers get the AWS_* variables and HF_TOKEN of the worker that starts them.
store: s3://ml/tunelathe
pools:
  general:
    type: docker
    template: ../templates/docker.json
  training:
    type: docker
    labels: [gpu]
    concurrency: 1
    template: ../templates/docker-gpu.json
    job: {image: "tunelathe-training:latest"}
  tensorrt-llm:
    type: docker
    labels: [gpu, h100, tensorrt-llm]
    concurrency: 1
    gpu: H100
    tensorrt_llm: 1.2.1
    template: ../templates/docker-gpu.json
    job: {image: "tunelathe-tensorrt-llm:latest"}
allow:
  sources: ["s3://ml/data/", "hf://"]
