"""A loopback proxy in front of a test's S3 server, which refuses, changes or cuts off the requests a test picks."""

import contextlib
import http.client
import socket
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import botocore.auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials


class Request(BaseHTTPRequestHandler):
    """One request. The proxy's `fault` sees it first, and may call `refuse`, `cut_after` or `drop_header`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def refuse(self, status, code, message="Injected."):
        body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
        self.answer = status, {"Content-Length": len(body)}, body

    def cut_after(self, count):
        self.cut = count

    def drop_header(self, name):
        """Remove a header. The signature covers it, so the request is signed again."""
        headers = {key: value for key, value in self.headers.items() if key.lower() not in (name.lower(), "expect")}
        signed = AWSRequest(self.command, f"http://{self.headers['Host']}{self.path}", headers, self.body)
        login = Credentials(*(self.server.login[key] for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")))
        botocore.auth.S3SigV4Auth(login, "s3", "us-east-1").add_auth(signed)
        self.headers = signed.headers

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.answer = self.cut = None
        self.server.requests.append((self.command, self.path, self.headers))
        self.server.fault(self)
        status, headers, body = self.answer or self.forward()
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: self.cut])
        if self.cut is not None:
            time.sleep(0.2)  # a reset discards what the client has not read yet
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
            self.close_connection = True

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def forward(self):
        address = self.server.login["AWS_ENDPOINT_URL"].removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(address)) as upstream:
            upstream.request(self.command, self.path, self.body, dict(self.headers.items()))
            response = upstream.getresponse()
            headers, body = response.headers, response.read()
        del headers["Transfer-Encoding"]
        if "Content-Length" not in headers:
            headers["Content-Length"] = str(len(body))
        return response.status, headers, body

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def faulty_s3(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Request) as proxy:
        proxy.url, proxy.login = f"http://127.0.0.1:{proxy.server_port}", server.environment
        proxy.requests, proxy.fault = [], lambda request: None
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy
        proxy.shutdown()
