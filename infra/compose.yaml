# Prefect on PostgreSQL, an S3 server and workers, on one Docker host. Ports are published on loopback only.
#   export POSTGRES_PASSWORD=... S3_PASSWORD=... PREFECT_API_AUTH_STRING=user:password
#   RECIPES=/folder/with/recipe.yaml docker compose -f infra/compose.yaml --profile gpu up --build
name: tunelathe

x-worker: &worker
  image: tunelathe-worker
  pull_policy: never  # `deploy` builds it
  init: true
  restart: unless-stopped
  depends_on:
    deploy: {condition: service_completed_successfully}
  environment:
    PREFECT_API_URL: http://prefect:4200/api
    PREFECT_API_AUTH_STRING: ${PREFECT_API_AUTH_STRING:?set it to user:password}
    PREFECT_WORKER_QUERY_SECONDS: "2"
    PREFECT_WORKER_HEARTBEAT_SECONDS: "10"
    AWS_ENDPOINT_URL: http://s3:9000
    AWS_ACCESS_KEY_ID: tunelathe
    AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?set a password of at least 8 characters}
    HF_TOKEN: ${HF_TOKEN:-}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set a password without URL punctuation}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck: {test: [CMD, pg_isready, -U, prefect], interval: 5s, retries: 20}

  prefect:
    image: prefecthq/prefect:3.9.8-python3.11
    command: prefect server start --host 0.0.0.0
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD}@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_API_AUTH_STRING}
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_LOGGING_ROOT_LEVEL: ERROR  # or a notifier that is down has its host logged
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
      DO_NOT_TRACK: "1"
    volumes: [prefect:/root/.prefect]
    ports: ["127.0.0.1:4200:4200"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 40

  s3:
    image: tunelathe-s3
    build: {context: .., dockerfile: infra/docker/s3.Dockerfile}
    entrypoint: [sh, -c, "mkdir -p /data/tunelathe /data/data && exec minio server /data"]
    restart: unless-stopped
    environment:
      MINIO_ROOT_USER: tunelathe
      MINIO_ROOT_PASSWORD: ${S3_PASSWORD}
      MINIO_UPDATE: "off"
    volumes: [s3:/data]
    ports: ["127.0.0.1:9000:9000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9000/minio/health/cluster')"]
      interval: 5s
      retries: 20

  deploy:
    <<: *worker
    build: {context: .., dockerfile: infra/docker/worker.Dockerfile}
    command: tunelathe deploy /recipes/recipe.yaml --site /sites/compose.yaml
    restart: "no"
    depends_on:
      prefect: {condition: service_healthy}
      s3: {condition: service_healthy}
    volumes:
      - ./sites:/sites:ro
      - ${RECIPES:?set it to the folder that holds recipe.yaml}:/recipes:ro

  general:
    <<: *worker
    command: prefect worker start --type process --pool general
    volumes: [general:/var/lib/tunelathe]

  gpu:
    <<: *worker
    profiles: [gpu]
    image: tunelathe-training
    build: {context: .., dockerfile: infra/docker/training.Dockerfile}
    command: prefect worker start --type process --pool gpu
    ipc: host
    volumes: [gpu:/var/lib/tunelathe]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  # Stands in for the GPU worker on a host that has none.
  no-gpu:
    <<: *worker
    profiles: [cpu]
    command: prefect worker start --type process --pool gpu
    volumes: [gpu:/var/lib/tunelathe]

volumes:
  postgres:
  prefect:
  s3:
  general:
  gpu:
