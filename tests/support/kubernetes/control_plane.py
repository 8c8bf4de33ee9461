"""etcd, kube-apiserver with RBAC, the scheduler and the controllers. Start it inside a Network."""

import contextlib
import json
import secrets
import ssl
import subprocess

import httpx

from tests.support import needs
from tunelathe.process import Program

PORT = 6443
_CONTROLLERS = "job,deployment,replicaset,garbagecollector,serviceaccount,persistentvolume-binder"


class ControlPlane(contextlib.ExitStack):
    def __init__(self, folder, address):
        super().__init__()
        self.address, self.certificate = address, folder / "server.crt"
        self.audit_log, self._config = folder / "audit.log", folder / "kubeconfig"
        self._folder, self._token = folder, secrets.token_hex()

    def start(self):
        folder, url, key = self._folder, f"https://{self.address}:{PORT}", self._folder / "server.key"
        subprocess.run(
            f"openssl req -x509 -newkey rsa:2048 -nodes -keyout {key} -out {self.certificate} -subj /CN=kubernetes "
            f"-addext subjectAltName=IP:{self.address}".split(),
            check=True,
            capture_output=True,
        )
        (folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        rules = [{"level": "Metadata", "userGroups": ["system:serviceaccounts"], "omitStages": ["RequestReceived"]}]
        (folder / "audit.json").write_text(
            json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules})
        )
        config = {
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(self.certificate)}}],
            "users": [{"name": "admin", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin", "namespace": "tunelathe"}}],
        }
        self._config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test"} | config))
        self._start(f"etcd --data-dir={folder}/etcd --unsafe-no-fsync")
        server = self._start(
            f"kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address={self.address} "
            f"--advertise-address={self.address} --endpoint-reconciler-type=none --authorization-mode=RBAC "
            f"--token-auth-file={folder}/tokens.csv --tls-cert-file={self.certificate} --tls-private-key-file={key} "
            f"--service-account-key-file={key} --service-account-signing-key-file={key} --service-account-issuer={url} "
            f"--service-cluster-ip-range=10.78.0.0/24 --audit-policy-file={folder}/audit.json "
            f"--audit-log-path={self.audit_log} --disable-admission-plugins=TaintNodesByCondition"
        )
        trust, login = ssl.create_default_context(cafile=self.certificate), {"Authorization": f"Bearer {self._token}"}
        self.http = self.enter_context(
            httpx.Client(base_url=url, verify=trust, headers=login, trust_env=False, timeout=60)
        )

        def is_ready():
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/readyz").is_success

        server.wait_until(is_ready, 180)
        common = f"--kubeconfig={self._config} --leader-elect=false --secure-port=0"
        self._start(f"kube-scheduler {common}")
        self._start(f"kube-controller-manager {common} --controllers={_CONTROLLERS} --flex-volume-plugin-dir={folder}")

    def kubectl(self, *arguments, document=None):
        command = [needs.program("kubectl"), f"--kubeconfig={self._config}", f"--cache-dir={self._folder}/cache"]
        done = subprocess.run(
            [*command, *map(str, arguments)], input=json.dumps(document), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def post(self, path, body):
        return self.http.post(path, json=body).raise_for_status().json()

    def _start(self, command):
        program, *arguments = command.split()
        return self.enter_context(Program([needs.program(program), *arguments], grace_seconds=0))
