"""A loopback proxy in front of a test's S3 server, which goes away in the middle of an upload."""

import contextlib
import select
import socket
import socketserver
import threading
import time


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy = self.server
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", proxy.port)) as upstream:
            other, sent = {self.request: upstream, upstream: self.request}, 0
            while time.monotonic() >= proxy.back_at:
                for side in select.select(list(other), [], [], 0.1)[0]:
                    if not (data := side.recv(2**14)):
                        return
                    other[side].sendall(data)
                    sent = (sent + len(data)) if side is self.request else 0
                    if sent > 2**16 and not proxy.back_at:
                        proxy.back_at = time.monotonic() + proxy.seconds


@contextlib.contextmanager
def outage_in_mid_upload(url, seconds):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay) as proxy:
        proxy.daemon_threads, proxy.block_on_close = True, False
        proxy.port, proxy.seconds, proxy.back_at = int(url.rpartition(":")[2]), seconds, 0
        proxy.url = f"http://127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy
        proxy.shutdown()
