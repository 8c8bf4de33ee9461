"""infra/ installed on an empty cluster as docs/cluster.md says, with one plain node and two that claim a GPU."""

import contextlib
import os
import secrets
import shutil

import yaml

from tests.support import needs, services
from tests.support.cluster import Cluster, eventually
from tests.support.kubernetes.control_plane import ControlPlane
from tests.support.kubernetes.kubelet import NAMESPACE, Kubelet
from tests.support.kubernetes.network import Network
from tests.support.projects import Project, cli

GPU_NODES = ("gpu-a", "gpu-b")
START_WAIT_SECONDS = 120


@contextlib.contextmanager
def installation(folder, model):
    if os.geteuid():
        needs.missing("root, to make network namespaces")
    for program in ("ip", "bwrap", "openssl", "etcd", "kube-apiserver", "kubectl", "postgres"):
        needs.program(program)
    with Network(["main", *GPU_NODES]) as network, network.entered():
        address = network.addresses["main"]
        with services.s3_server(folder / "s3", address) as s3, ControlPlane(folder, address) as plane:
            plane.start()
            with Kubelet(plane, network, folder, ["postgres", "prefect"]) as kubelet:
                kubelet.add_node("main")
                for name in GPU_NODES:
                    taint = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
                    kubelet.add_node(name, taints=[taint], **{"nvidia.com/gpu": "1"})  # the device plugin sets no label
                yield Installation(folder, s3, kubelet, model)


class Installation(Cluster):
    def __init__(self, folder, s3, kubelet, model):
        self.folder, self.s3, self.kubelet, self.plane = folder, s3, kubelet, kubelet.plane
        self.store, self.network = "s3://corp-ml/tunelathe", kubelet.network
        s3.client().create_bucket(Bucket="corp-ml")
        self.password, self.api_key, database = (secrets.token_hex() for _ in range(3))
        url, login = f"http://{self.plane.address}:4200/api", f"operator:{self.password}"
        self.environment = os.environ | s3.environment | {"PREFECT_API_URL": url, "PREFECT_API_AUTH_STRING": login}
        self.http = services.client(url, auth=("operator", self.password))

        infra = shutil.copytree(needs.ROOT / "infra", folder / "infra")
        files = {
            "prefect": {"POSTGRES_PASSWORD": database, "PREFECT_API_AUTH_STRING": login},
            "tunelathe": s3.environment,
            "serve": s3.environment | {"TUNELATHE_API_KEY": self.api_key},
        }
        for name, values in files.items():
            (infra / "kubernetes" / f"{name}.env").write_text("".join(f"{k}={v}\n" for k, v in values.items()))
        with (infra / "kubernetes" / "kustomization.yaml").open("a") as file:  # each waits, so that none starts twice
            file.write(
                yaml.safe_dump({"replicas": [{"name": name, "count": 0} for name in ("prefect", "workers", "serve")]})
            )
        self.plane.kubectl("apply", "--kustomize", infra / "kubernetes")
        for claim in ("postgres", "prefect", "serve-outbox"):
            disk = {"capacity": {"storage": "20Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/unused"}}
            self.plane.post("/api/v1/persistentvolumes", {"metadata": {"name": claim}, "spec": disk})
        self.roll_out("postgres")
        self.roll_out("prefect")

        self.project = Project(folder / "project", model, name="router", gate={"at_least": 0.5})
        site = infra / "sites" / "kubernetes.yaml"
        with site.open("a") as file:
            file.write(yaml.safe_dump({"dispatch": {"start_wait_seconds": START_WAIT_SECONDS}}))
        done = self.cli("deploy", self.project.recipe, "--site", site)
        assert done.returncode == 0, done.stderr
        self.roll_out("workers")

    def cli(self, *arguments):
        return cli(*arguments, env=self.environment | {"TUNELATHE_HOME": str(self.folder / "operator")})

    def deployment(self, name="router"):
        return super().deployment(name)

    def roll_out(self, name):
        self.plane.kubectl("scale", f"deployment/{name}", "--replicas=1")
        self.plane.kubectl("rollout", "status", f"deployment/{name}", "--timeout=240s")

    def jobs(self, flow_run=None):
        selector = f"?labelSelector=prefect.io/flow-run-id={flow_run}" if flow_run else ""
        return self.plane.get(f"/apis/batch/v1/namespaces/tunelathe/jobs{selector}")["items"]

    def pods(self, flow_run):
        """Those that have started, oldest first."""
        assert self.kubelet.error is None
        return [pod for pod in list(self.kubelet.pods.values()) if pod.labels.get("prefect.io/flow-run-id") == flow_run]

    def evict(self, pod):
        self.plane.post(
            f"{NAMESPACE}/pods/{pod.name}/eviction",
            {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}},
        )

    @contextlib.contextmanager
    def cordoned(self, *nodes):
        self.plane.kubectl("cordon", *nodes)
        try:
            yield
        finally:
            self.plane.kubectl("uncordon", *nodes)

    def checkpointed(self, beyond=0):
        """Wait until every node has stored a checkpoint past a step, and return the step of one."""

        def steps():
            listed = (
                self.s3.client().list_objects_v2(Bucket="corp-ml", Prefix="tunelathe/checkpoints/").get("Contents", [])
            )
            records = sorted(name for item in listed if "." not in (name := item["Key"].rpartition("/")[2]))
            return [step for name in records[:-1] if (step := int(name[:12])) > beyond]  # the last may be under way

        return eventually(steps, 400, 0.2)[-1]
