"""Hosts as network namespaces on one switch. Nothing in them can reach the machine's own network, or be reached."""

import contextlib
import ctypes
import os
import subprocess
import uuid

_CLONE_NEWNET = 0x40000000


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def _enter(namespace_file):
    if ctypes.CDLL(None, use_errno=True).setns(namespace_file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Network(contextlib.ExitStack):
    """The first host has the switch."""

    def __init__(self, hosts):
        super().__init__()
        self.addresses = {host: f"10.77.0.{number}" for number, host in enumerate(hosts, 1)}
        self.namespaces = {host: f"tunelathe-{uuid.uuid4().hex[:8]}" for host in hosts}
        self._hub = hub = self.namespaces[hosts[0]]
        for host, namespace in self.namespaces.items():
            ip(f"netns add {namespace}")
            self.callback(ip, f"netns delete {namespace}")
            if namespace == hub:
                ip(f"-n {hub} link add eth0 type bridge")
            else:
                ip(f"-n {hub} link add {host} type veth peer name eth0 netns {namespace}")
                ip(f"-n {hub} link set {host} master eth0 up")
            ip(f"-n {namespace} address add {self.addresses[host]}/24 dev eth0")
            ip(f"-n {namespace} link set eth0 up")
            ip(f"-n {namespace} link set lo up")

    @contextlib.contextmanager
    def entered(self):
        """Put this thread on the first host, and with it the threads and processes that it starts."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self._hub}") as hub:  # noqa: PTH123
            _enter(hub)
            try:
                yield
            finally:
                _enter(home)

    @contextlib.contextmanager
    def cut(self, *hosts):
        """Drop what passes between those hosts, without a word. Each still reaches the first."""

        def isolate(state):
            for host in hosts:
                ip(f"-n {self._hub} link set {host} type bridge_slave isolated {state}")

        isolate("on")
        try:
            yield
        finally:
            isolate("off")
