# Everything on this machine, with training and GPU engines taking turns on its GPU:
#   tunelathe up recipe.yaml --site infra/sites/one-machine.yaml
pools:
  general: {type: process}
  gpu: {type: process, labels: [gpu], concurrency: 1}
