# Prefect's server and its database. Leave this file out if you have a server, and point the workers at it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: postgres}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: postgres}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: postgres}}
  template:
    metadata: {labels: {app: postgres}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsUser: 999, runAsGroup: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/pgdata}
            - {name: POSTGRES_USER, value: prefect}
            - {name: POSTGRES_PASSWORD, valueFrom: {secretKeyRef: {name: prefect, key: POSTGRES_PASSWORD}}}
          readinessProbe: {tcpSocket: {port: 5432}}
          resources: {requests: {cpu: 250m, memory: 512Mi}}
          volumeMounts: [{name: data, mountPath: /var/lib/postgresql/data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: postgres}}]
---
apiVersion: v1
kind: Service
metadata: {name: postgres}
spec: {selector: {app: postgres}, ports: [{port: 5432}]}
---
# It holds the leases of running flows. Lost in a restart, they would make Prefect kill healthy runs.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: prefect}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: prefect}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: prefect}}
  template:
    metadata: {labels: {app: prefect}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would add variables whose names begin with PREFECT_
      securityContext: {runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: prefect
          image: prefecthq/prefect:3.9.8-python3.11
          args: [prefect, server, start, --host, 0.0.0.0]
          env:
            - {name: PASSWORD, valueFrom: {secretKeyRef: {name: prefect, key: POSTGRES_PASSWORD}}}
            - name: PREFECT_SERVER_DATABASE_CONNECTION_URL
              value: postgresql+asyncpg://prefect:$(PASSWORD)@postgres/prefect
            - name: PREFECT_SERVER_API_AUTH_STRING
              valueFrom: {secretKeyRef: {name: prefect, key: PREFECT_API_AUTH_STRING}}
            - name: PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE
              value: prefect.server.concurrency.lease_storage.filesystem
            - {name: PREFECT_HOME, value: /var/lib/prefect}
            - {name: PREFECT_SERVER_UI_STATIC_DIRECTORY, value: /tmp/ui}
            - {name: PREFECT_SERVER_UI_API_URL, value: /api}
            - {name: PREFECT_LOGGING_ROOT_LEVEL, value: ERROR}  # or a notifier that is down has its host logged
            - {name: PREFECT_SERVER_ANALYTICS_ENABLED, value: "false"}
            - {name: DO_NOT_TRACK, value: "1"}
          readinessProbe: {httpGet: {path: /api/health, port: 4200}}
          resources: {requests: {cpu: 500m, memory: 1Gi}}
          volumeMounts: [{name: home, mountPath: /var/lib/prefect}]
      volumes: [{name: home, persistentVolumeClaim: {claimName: prefect}}]
---
apiVersion: v1
kind: Service
metadata: {name: prefect}
spec: {selector: {app: prefect}, ports: [{port: 4200}]}
