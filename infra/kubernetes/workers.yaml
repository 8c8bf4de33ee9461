# Prefect's workers, which turn runs into Jobs. Their role reads no secret, and reaches no other namespace.
apiVersion: v1
kind: ServiceAccount
metadata: {name: worker}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: worker}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete, get, list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: worker}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: worker}
subjects: [{kind: ServiceAccount, name: worker}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: workers}
spec:
  selector: {matchLabels: {app: workers}}
  template:
    metadata: {labels: {app: workers}}
    spec:
      serviceAccountName: worker
      enableServiceLinks: false
      securityContext: {runAsUser: 10001}
      containers:
        # One for each pool. The filter keeps each from reporting on the others' pods too.
        - &worker
          name: general
          image: prefecthq/prefect:3.9.8-python3.11-kubernetes
          args: [prefect, worker, start, --type, kubernetes, --pool, $(POOL)]
          envFrom: [{configMapRef: {name: workers}}]
          env:
            - {name: POOL, value: general}
            - &filter
              name: PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_ADDITIONAL_LABEL_FILTERS
              value: prefect.io/work-pool-name=$(POOL)
            - &password
              name: PREFECT_API_AUTH_STRING
              valueFrom: {secretKeyRef: {name: prefect, key: PREFECT_API_AUTH_STRING}}
          resources: {requests: {cpu: 100m, memory: 384Mi}}
        - <<: *worker
          name: training
          env: [{name: POOL, value: training}, *filter, *password]
        - <<: *worker
          name: h100s
          env: [{name: POOL, value: h100s}, *filter, *password]
