# One container for each run. On each machine: prefect worker start --pool POOL (needs prefect-docker).
# Credentials come from two Prefect Secret blocks, which the worker looks up as it starts a container.
store: s3://corp-ml/tunelathe
pools:
  general:
    type: docker
    template: ../templates/docker.json
    job:
      env: &credentials
        AWS_ACCESS_KEY_ID: "{{ prefect.blocks.secret.aws-access-key-id }}"
        AWS_SECRET_ACCESS_KEY: "{{ prefect.blocks.secret.aws-secret-access-key }}"
  training:
    type: docker
    labels: [gpu]
    concurrency: 1
    template: ../templates/docker-gpu.json
    job: {image: "tunelathe-training:latest", env: *credentials}
  tensorrt-llm:
    type: docker
    labels: [gpu, h100, tensorrt-llm]
    concurrency: 1
    gpu: H100
    memory_gb: 79
    tensorrt_llm: 1.2.1
    template: ../templates/docker-gpu.json
    job: {image: "tunelathe-tensorrt-llm:latest", env: *credentials}
allow:
  sources: ["s3://corp-ml/data/", "hf://"]
