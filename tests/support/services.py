"""Real servers on loopback: S3 (MinIO when it is on PATH, else moto) and Prefect."""

import contextlib
import os
import shutil
import sys
import uuid
from dataclasses import dataclass

import httpx

from tests.support import needs
from tunelathe.flows.server import Server
from tunelathe.process import Program, free_port


@dataclass
class S3Server:
    environment: dict
    checks_credentials: bool

    def client(self):
        import boto3

        return boto3.client(
            "s3",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id=self.environment["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.environment["AWS_SECRET_ACCESS_KEY"],
            region_name="us-east-1",
        )

    def new_bucket(self):
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.client().create_bucket(Bucket=name)
        return f"s3://{name}"


def client(url, **options):
    """It keeps no connection: uvicorn closes an idle one after 5 s, which is just when httpx would last reuse it."""
    limits = httpx.Limits(max_keepalive_connections=0)
    return httpx.Client(base_url=url, trust_env=False, limits=limits, **{"timeout": 60} | options)


def answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def s3_server(folder, host="127.0.0.1"):
    port, user, password = free_port(), "tester", f"secret-{uuid.uuid4().hex}"
    url = f"http://{host}:{port}"
    minio = needs.program("minio") if os.environ.get("CI") else shutil.which("minio")
    if minio:
        command, health = [minio, "server", folder, "--address", f"{host}:{port}"], f"{url}/minio/health/cluster"
    else:
        command, health = [sys.executable, "-m", "moto.server", "-H", host, "-p", str(port)], url
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    with Program(command, env=os.environ | settings) as server:
        server.wait_until(lambda: answers(health), 120)
        login = {"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": password, "AWS_DEFAULT_REGION": "us-east-1"}
        yield S3Server(login | {"AWS_ENDPOINT_URL": url}, checks_credentials=bool(minio))


@contextlib.contextmanager
def llama_server(gguf, *options, program=None):
    """Gives the address of its OpenAI-style API."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [
        program or needs.program("llama-server"),
        "-m",
        gguf,
        "--offline",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with Program([*command, *options]) as server:
        server.wait_until(lambda: answers(f"{url}/health"), 120)
        yield f"{url}/v1"


@contextlib.contextmanager
def prefect_server(folder):
    with Server(folder, {"PREFECT__SERVER_EPHEMERAL": "1"}) as server:
        server.wait_until_healthy()
        yield server
