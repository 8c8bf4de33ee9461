"""Stands in for every node's kubelet: runs the pods that the scheduler has bound, and reports on them.

A container gets its node's network, its own processes and /tmp, its volumes, and this machine's programs to read.
"""

import base64
import contextlib
import os
import re
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import httpx
import psutil

from tests.support import needs
from tests.support.kubernetes.control_plane import PORT
from tests.support.kubernetes.images import image
from tunelathe.process import Program

NAMESPACE = "/api/v1/namespaces/tunelathe"
_SYSTEM = ("/bin", "/etc", "/lib", "/lib64", "/sbin", "/sys", "/usr")


class Kubelet:
    def __init__(self, plane, network, folder, service_names):
        self.plane, self.network, self.folder = plane, network, folder
        self.pods = {}
        self.error = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_running)
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{plane.address} {' '.join(service_names)}\n")
        users = (f"user{uid}:x:{uid}:{uid}::/tmp:/bin/sh\n" for uid in (0, 999, 10001))
        (folder / "passwd").write_text("".join(users))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.join()
        for pod in self.pods.values():
            for container in pod.containers:
                container.stop()

    def add_node(self, name, labels=None, taints=(), **resources):
        room = {"cpu": "64", "memory": "512Gi", "ephemeral-storage": "2Ti", "pods": "50"} | resources
        node = {"metadata": {"name": name, "labels": labels}, "spec": {"taints": list(taints)}}
        self.plane.post("/api/v1/nodes", node | {"status": {"capacity": room, "allocatable": room}})

    def _keep_running(self):
        try:
            while not self._stopped.wait(0.5):
                for pod in self.plane.get(f"{NAMESPACE}/pods")["items"]:
                    if "nodeName" in pod["spec"]:
                        if (name := pod["metadata"]["name"]) not in self.pods:
                            self.pods[name] = Pod(self, pod)
                        self.pods[name].tend(pod["metadata"])
        except Exception as error:
            self.error = error
            raise


class Pod:
    def __init__(self, kubelet, pod):
        self._kubelet, self._plane, self._spec = kubelet, kubelet.plane, pod["spec"]
        self.name, self.labels, self.node = pod["metadata"]["name"], pod["metadata"]["labels"], self._spec["nodeName"]
        self._folder, self._path = kubelet.folder / self.name, f"{NAMESPACE}/pods/{self.name}"
        self._volumes = {volume["name"]: self._volume(volume) for volume in self._spec.get("volumes", ())}
        self.containers = [self._start(container) for container in self._spec["containers"]]
        self._deadline, self._status, self._ready = None, None, False

    @property
    def running(self):
        return any(container.running for container in self.containers)

    def processes(self):
        """Those in the containers, parents first."""
        found = []
        for container in self.containers:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += psutil.Process(container.pid).children(recursive=True)
        return found

    def kill(self):
        """As when memory runs out: the end of a container's first process is the end of them all."""
        self._signal(signal.SIGKILL)

    def tend(self, metadata):
        if "deletionTimestamp" in metadata and self._deadline is None:
            self._deadline = time.monotonic() + metadata["deletionGracePeriodSeconds"]
            self._signal(signal.SIGTERM)
        elif self._deadline and time.monotonic() > self._deadline:
            self.kill()
        elif not self._deadline and self._spec["restartPolicy"] == "Always":
            pairs = zip(self.containers, self._spec["containers"], strict=True)
            self.containers = [old if old.running else old.stop() or self._start(spec) for old, spec in pairs]
        restarts = self._spec["restartPolicy"] == "Always" and not self._deadline
        self._report("Running" if self.running or restarts else "Failed" if self._failed() else "Succeeded")
        if self._deadline and self._status[0] != "Running":
            self._plane.http.delete(self._path, params={"gracePeriodSeconds": 0})

    def _failed(self):
        return any(container._process.returncode for container in self.containers)

    def _signal(self, number):
        for container in self.containers:
            with contextlib.suppress(psutil.NoSuchProcess):
                for first in psutil.Process(container.pid).children():
                    first.send_signal(number)

    def _report(self, phase):
        self._ready = phase == "Running" and (self._ready or all(map(self._passes, self._spec["containers"])))
        if self._status != (phase, self._ready):
            status = {"phase": phase, "conditions": [{"type": "Ready", "status": str(self._ready)}]}
            kind = {"Content-Type": "application/merge-patch+json"}
            self._plane.http.patch(f"{self._path}/status", json={"status": status}, headers=kind).raise_for_status()
            self._status = (phase, self._ready)

    def _passes(self, container):
        address = self._kubelet.network.addresses[self.node]
        try:
            for probe in (value for key, value in container.items() if key.endswith("Probe")):
                if get := probe.get("httpGet"):
                    httpx.get(f"http://{address}:{get['port']}{get['path']}", trust_env=False).raise_for_status()
                else:
                    socket.create_connection((address, probe["tcpSocket"]["port"]), 5).close()
        except (OSError, httpx.HTTPError):
            return False
        return True

    def _volume(self, volume):
        (folder := self._folder / volume["name"]).mkdir(parents=True)
        if "projected" in volume:
            account = f"{NAMESPACE}/serviceaccounts/{self._spec['serviceAccountName']}"
            (folder / "token").write_text(self._plane.post(f"{account}/token", {"spec": {}})["status"]["token"])
            (folder / "ca.crt").write_text(self._plane.certificate.read_text())
            (folder / "namespace").write_text("tunelathe")
        elif "persistentVolumeClaim" not in volume:
            folder.chmod(0o777)
        elif group := self._spec["securityContext"].get("fsGroup"):  # a new disk is root's
            os.chown(folder, 0, group)
            folder.chmod(0o2775)
        return folder

    def _environment(self, container, built):
        def values(kind, name):
            data = self._plane.get(f"{NAMESPACE}/{kind}/{name}")["data"]
            return {key: base64.b64decode(value).decode() for key, value in data.items()} if kind == "secrets" else data

        found = {name: os.environ[name] for name in ("AWS_EC2_METADATA_DISABLED", "OMP_NUM_THREADS")}
        found |= {"PATH": _path(), "HOME": "/tmp", "PYTHONPATH": str(needs.ROOT), "LANG": "C.UTF-8"} | built.environment
        found |= {"KUBERNETES_SERVICE_HOST": self._plane.address, "KUBERNETES_SERVICE_PORT": str(PORT)}
        for source in container.get("envFrom", ()):
            ((kind, reference),) = source.items()
            found |= values({"secretRef": "secrets", "configMapRef": "configmaps"}[kind], reference["name"])
        for variable in container.get("env", ()):
            secret = variable.get("valueFrom", {}).get("secretKeyRef")
            value = values("secrets", secret["name"])[secret["key"]] if secret else variable.get("value", "")
            found[variable["name"]] = value if secret else _expanded(value, found)
        return found

    def _start(self, container):
        built = image(container["image"], PATH=_path())
        security = self._spec["securityContext"]
        environment, user = self._environment(container, built), security.get("runAsUser", built.user)
        assert user or not security.get("runAsNonRoot")
        programs = Path(needs.program("postgres")).parents[1]
        command = ["ip", "netns", "exec", self._kubelet.network.namespaces[self.node], needs.program("bwrap")]
        command += ["--unshare-pid", "--as-pid-1", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
        command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--perms", "1777", "--tmpfs", "/tmp"]
        command += ["--perms", "1777", "--tmpfs", "/dev/shm"]
        mounts = [
            ("--ro-bind-try", path, path) for path in (*_SYSTEM, sys.base_prefix, sys.prefix, needs.ROOT, programs)
        ]
        mounts += [("--ro-bind", self._kubelet.folder / name, f"/etc/{name}") for name in ("hosts", "passwd")]
        mounts += [
            ("--bind", self._volumes[each["name"]], each["mountPath"]) for each in container.get("volumeMounts", ())
        ]
        for kind, source, target in mounts:
            command += ["--dir", Path(target).parent, kind, source, target]
        command += ["--dir", built.folder, "--chdir", built.folder]
        command += ["setpriv", f"--reuid={user}", f"--regid={user}", f"--groups={security.get('fsGroup', user)}"]
        command += [_expanded(word, environment) for word in container.get("args", ())] or built.command
        self._folder.mkdir(exist_ok=True)

        def log(line):
            with (self._folder / f"{container['name']}.log").open("a") as file:
                print(line, file=file)

        return Program(command, env=environment, on_line=log, grace_seconds=0)


def _path():
    return f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def _expanded(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda match: variables.get(match[1], match[0]), text)
