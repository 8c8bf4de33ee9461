"""Joins this machine to the others of a training, and watches the network between them."""

import os
import socket
import time
from urllib.parse import urlsplit

import psutil

from tunelathe.errors import InputError
from tunelathe.process import free_port
from tunelathe.work.base import Peers

_ADDRESS_VARIABLE = "TUNELATHE_NODE_ADDRESS"
_WATCH_SECONDS = 5


class Rendezvous:
    """Making one waits until every node is ready. It is torchrun's static kind, since all restart together anyway."""

    def __init__(self, peers: Peers, starting_point: str) -> None:
        self._peers, address = peers, own_address()
        self.interface = _interface_of(address)
        self._host, _, self._port = peers.meet(f"{address}:{free_port()}", starting_point).rpartition(":")
        self._next_watch = 0.0

    @property
    def arguments(self) -> list[str]:
        node = self._peers.node
        first = [f"--master-addr={self._host}", f"--master-port={self._port}"]
        return [f"--nnodes={node.count}", f"--node-rank={node.rank}", *first]

    def watch(self) -> None:
        """Raise TransientError if a node is gone or cut off. gloo would wait half an hour, and NCCL ten minutes."""
        if time.monotonic() > self._next_watch:
            self._peers.check(is_cut_off=not self._reaches_the_first())
            self._next_watch = time.monotonic() + _WATCH_SECONDS

    def _reaches_the_first(self) -> bool:
        try:
            socket.create_connection((self._host, int(self._port)), _WATCH_SECONDS).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)  # its torchrun is still starting
        return True


def own_address() -> str:
    """This machine's address for the other nodes. Unless it is given, it is the one that Prefect's server sees."""
    if given := os.environ.get(_ADDRESS_VARIABLE):
        return given
    server = urlsplit(os.environ.get("PREFECT_API_URL", "")).hostname
    family, kind, _, _, address = socket.getaddrinfo(server, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # chooses a route, and sends nothing
        return str(probe.getsockname()[0])


def _interface_of(address: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            return name
    raise InputError(f"No network interface of this machine has the address {address}. Correct {_ADDRESS_VARIABLE}.")
