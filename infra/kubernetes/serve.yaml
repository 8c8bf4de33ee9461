# Serves an ONNX or GGUF engine, and follows its alias. It keeps restarting until the first promotion.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: serve-outbox}  # with --log on S3, lines wait here while the bucket is away, also for the next pod
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: serve}
spec:
  strategy: {type: Recreate}  # a second pod, on another node, could not mount the outbox
  selector: {matchLabels: {app: serve}}
  template:
    metadata: {labels: {app: serve}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 180  # for requests to finish, and the log to be written
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: serve
          image: tunelathe-serve
          args: [tunelathe, serve, $(REFERENCE), --host, 0.0.0.0]
          envFrom: [{configMapRef: {name: serve}}, {secretRef: {name: serve}}]
          # The port opens once the engine is loaded, which may take 20 minutes here.
          startupProbe: {tcpSocket: {port: 8000}, periodSeconds: 5, failureThreshold: 240}
          readinessProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, timeoutSeconds: 5}
          # The server starts a dead or hung engine again by itself, and gets five minutes for that.
          livenessProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 30}
          resources: {requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 20Gi}}  # room for two versions
          volumeMounts:
            - {name: cache, mountPath: /var/lib/tunelathe}
            - {name: outbox, mountPath: /var/lib/tunelathe/outbox}
      volumes: [{name: cache, emptyDir: {}}, {name: outbox, persistentVolumeClaim: {claimName: serve-outbox}}]
---
apiVersion: v1
kind: Service
metadata: {name: serve}
spec: {selector: {app: serve}, ports: [{port: 8000}]}
