# One Job for each run, on the cluster that infra/kubernetes sets up, which has a worker for each of these pools.
# Push the images of infra/docker to your registry, and name them here. Give each build a new tag.
store: s3://corp-ml/tunelathe
pools:
  general:
    type: kubernetes
    template: ../templates/kubernetes.json
    job: {namespace: tunelathe, image: "tunelathe-worker:0.2.0", cpu: "4", memory: 32Gi, disk: 200Gi, restarts: 3}
  training:
    type: kubernetes
    labels: [gpu]
    concurrency: 2
    template: ../templates/kubernetes.json
    job:
      namespace: tunelathe
      image: "tunelathe-training:0.2.0"
      gpus: 1
      memory: 64Gi
      disk: 200Gi
      tolerations: &gpu-nodes [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  h100s:
    type: kubernetes
    labels: [gpu, h100, tensorrt-llm]
    concurrency: 2
    gpu: H100
    gpus: 1
    memory_gb: 79
    tensorrt_llm: 1.2.1
    template: ../templates/kubernetes.json
    job:
      namespace: tunelathe
      image: "tunelathe-tensorrt-llm:0.2.0"
      gpus: 1
      memory: 128Gi
      disk: 200Gi
      # A label of GPU Feature Discovery. docs/cluster.md has those of GKE and Karpenter.
      node_selector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
      tolerations: *gpu-nodes
allow:
  sources: ["s3://corp-ml/data/", "hf://"]
