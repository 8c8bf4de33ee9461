"""infra/ as far as it can be checked with no Docker engine and no cluster."""

import asyncio
import inspect
import json
import os
import re
import subprocess
import uuid

import pytest
import yaml
from packaging.utils import canonicalize_name

from tests.support import needs
from tests.support.kubernetes.images import image
from tunelathe.errors import InputError
from tunelathe.flows.client import connect
from tunelathe.flows.service.pools import job_template
from tunelathe.runs.export_requirements import RUNTIMES, SERVING
from tunelathe.serve.connections import _DRAIN_SECONDS
from tunelathe.serve.request_log import _LAST_FLUSH_SECONDS
from tunelathe.site.model import Pool, load_site

INFRA = needs.ROOT / "infra"


def job(site, name, worker):
    """What the pool's worker would start, through Prefect's own validation."""
    from prefect.client.schemas import FlowRun
    from prefect.server.schemas.actions import WorkPoolCreate

    template = job_template(name, load_site(INFRA / "sites" / site).pools[name])
    WorkPoolCreate(name=name, type=worker.type, base_job_template=template)
    values = {"env": {"TUNELATHE_STORE": "s3://corp-ml/tunelathe"}}
    configuration = asyncio.run(worker.job_configuration.from_template_and_values(template, values))
    configuration.prepare_for_flow_run(FlowRun(name="one", flow_id=uuid.uuid4()))
    return configuration


@pytest.fixture
def pods(prefect):
    """The pod of each pool of the Kubernetes site."""
    from prefect_kubernetes.worker import KubernetesWorker

    with connect():
        jobs = {name: job("kubernetes.yaml", name, KubernetesWorker) for name in ("general", "training", "h100s")}
    return {name: each.job_manifest["spec"]["template"]["spec"] for name, each in jobs.items()}


@pytest.mark.parametrize("path", sorted((INFRA / "sites").iterdir()), ids=lambda path: path.name)
def test_every_site_loads_and_has_a_parent_pool(path):
    site = load_site(path)
    assert site.parent_pool == "general"
    assert all(job_template(name, pool)["job_configuration"] for name, pool in site.pools.items())


def test_kubernetes_jobs_ask_for_their_gpus_and_nodes(pods):
    (container,) = pods["h100s"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert {"name": "TUNELATHE_STORE", "value": "s3://corp-ml/tunelathe"} in container["env"]
    assert pods["h100s"]["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
    assert container["resources"]["requests"]["ephemeral-storage"] == "200Gi"
    assert {"name": "cache", "emptyDir": {}} in pods["h100s"]["volumes"]
    assert "nodeSelector" not in pods["general"]
    assert "{{" not in json.dumps(pods)


def test_training_needs_no_label_that_the_device_plugin_does_not_set(pods):
    assert pods["training"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert "nodeSelector" not in pods["training"]


def test_all_pods_run_one_named_version_and_leave_pulling_to_kubernetes(pods):
    containers = [pod["containers"][0] for pod in pods.values()]
    images = yaml.safe_load((INFRA / "kubernetes" / "kustomization.yaml").read_text())["images"]
    (tag,) = {each["newTag"] for each in images}

    assert not any("imagePullPolicy" in container for container in containers)
    assert {container["image"].rpartition(":")[2] for container in containers} == {tag} != {"latest"}


def test_a_job_has_all_the_time_that_prefect_gives_it_to_stop(pods):
    from prefect.runner._process_manager import ProcessManager

    prefects = inspect.signature(ProcessManager.kill).parameters["grace_seconds"].default
    assert prefects == 30  # as docs/cluster.md says
    assert all(pod["terminationGracePeriodSeconds"] > prefects for pod in pods.values())


def serving_pod():
    resources = yaml.safe_load_all((INFRA / "kubernetes" / "serve.yaml").read_text())
    return next(each for each in resources if each["kind"] == "Deployment")["spec"]["template"]["spec"]


def test_serve_has_time_to_drain_and_write_its_log():
    assert serving_pod().get("terminationGracePeriodSeconds", 30) > _DRAIN_SECONDS + _LAST_FLUSH_SECONDS


def test_the_outbox_of_the_request_log_outlives_its_pod():
    pod = serving_pod()
    (container,) = pod["containers"]
    outbox = f"{image(container['image']).environment['TUNELATHE_HOME']}/outbox"
    (mounted,) = (each["name"] for each in container["volumeMounts"] if each["mountPath"] == outbox)
    assert mounted in [volume["name"] for volume in pod["volumes"] if "persistentVolumeClaim" in volume]


def test_the_serving_image_installs_what_every_engine_needs_at_the_tested_versions():
    def pins(path):
        found = re.findall(r"^([\w.-]+)==(\S+)", path.read_text(), re.MULTILINE)
        return {canonicalize_name(name): version for name, version in found}

    listed = pins(INFRA / "requirements-serve.txt")
    assert listed.keys() == {"pyarrow", *SERVING, *RUNTIMES["onnx"], *RUNTIMES["gguf"]}
    assert listed.items() <= pins(needs.ROOT / "constraints.txt").items()


@pytest.mark.parametrize(("name", "libraries"), [("training", []), ("tensorrt-llm", ["/usr/local/cuda/lib64"])])
def test_the_gpu_images_find_a_driver_that_is_only_mounted(name, libraries):
    variables = image(f"tunelathe-{name}", PATH="/usr/bin", LD_LIBRARY_PATH=":".join(libraries)).environment

    assert variables["PATH"] == "/usr/bin:/usr/local/nvidia/bin"
    assert variables["LD_LIBRARY_PATH"].split(":") == [*libraries, "/usr/local/nvidia/lib64"]
    assert variables["TUNELATHE_HOME"] == "/var/lib/tunelathe"


def test_docker_containers_get_gpus_and_their_credentials(prefect):
    from docker.types import HostConfig
    from prefect.blocks.system import Secret
    from prefect_docker.worker import DockerWorker

    with connect():
        for name in ("aws-access-key-id", "aws-secret-access-key"):
            Secret(value=f"the {name}").save(name, overwrite=True)
        container, parent = (job("docker.yaml", name, DockerWorker) for name in ("training", "general"))

    assert HostConfig("1.44", **container.container_create_kwargs)["DeviceRequests"][0]["Count"] == -1
    assert container.env["AWS_SECRET_ACCESS_KEY"] == "the aws-secret-access-key"
    assert container.env["TUNELATHE_STORE"] == "s3://corp-ml/tunelathe"
    assert parent.image == "tunelathe-worker:latest"


def test_the_images_share_a_user_and_start_in_an_empty_folder():
    built = [image(f"tunelathe-{name}") for name in ("worker", "training", "tensorrt-llm", "serve")]
    assert {(each.user, each.folder) for each in built} == {(10001, "/srv/empty")}


def test_a_misspelt_job_setting_is_refused():
    with pytest.raises(InputError, match="Did you mean 'working_dir'"):
        job_template("general", Pool(job={"workingdir": "/tmp"}))


def test_the_compose_file_is_valid(tmp_path):
    secrets = {"POSTGRES_PASSWORD": "p", "S3_PASSWORD": "s", "PREFECT_API_AUTH_STRING": "u:p", "RECIPES": str(tmp_path)}
    command = [
        needs.program("docker-compose"),
        "-f",
        INFRA / "compose.yaml",
        "--profile",
        "gpu",
        "config",
        "--format",
        "json",
    ]
    services = json.loads(subprocess.check_output(command, env=os.environ | secrets))["services"]

    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    assert all((needs.ROOT / s["build"]["dockerfile"]).exists() for s in services.values() if "build" in s)
    built = [service["image"] for service in services.values() if "build" in service]
    assert len(built) == len(set(built))
    workers = {service["command"][-1] for service in services.values() if "worker" in (service.get("command") or [])}
    assert workers == set(load_site(INFRA / "sites" / "compose.yaml").pools)
