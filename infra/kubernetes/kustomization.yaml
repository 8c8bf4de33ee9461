# Prefect on PostgreSQL, a worker for each pool of ../sites/kubernetes.yaml, and `tunelathe serve`.
# docs/cluster.md has the steps, and says what the three .env files hold.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tunelathe
resources: [namespace.yaml, prefect.yaml, workers.yaml, serve.yaml]

images:
  - {name: tunelathe-worker, newName: tunelathe-worker, newTag: 0.2.0}  # as it is called in your registry
  - {name: tunelathe-serve, newName: tunelathe-serve, newTag: 0.2.0}

configMapGenerator:
  - name: workers
    literals:
      - PREFECT_API_URL=http://prefect:4200/api
      - PREFECT_HOME=/tmp/prefect
      - PREFECT_WORKER_QUERY_SECONDS=2
      - PREFECT_WORKER_HEARTBEAT_SECONDS=10
      # Deletes the Job of a run that is cancelled while it is submitted. Later, the server's five-minute timeout does.
      - PREFECT_WORKER_ENABLE_CANCELLATION=true
      - PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES=tunelathe
      # Without these two, the password stands in clear in every Job.
      - PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_NAME=prefect
      - PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_KEY=PREFECT_API_AUTH_STRING
      - DO_NOT_TRACK=1
  - name: serve
    literals:
      - TUNELATHE_STORE=s3://corp-ml/tunelathe
      - REFERENCE=router@production

secretGenerator:
  - {name: prefect, envs: [prefect.env]}
  - {name: tunelathe, envs: [tunelathe.env]}
  - {name: serve, envs: [serve.env]}

generatorOptions:
  disableNameSuffixHash: true  # Jobs name the secrets too, and kustomize does not make those
