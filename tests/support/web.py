"""A file server on loopback that can misbehave as real ones do."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        web, path = self.server, self.path.partition("?")[0]
        web.requests.append((self.command, self.path, self.headers))
        if answer := web.route(self):
            return self.reply(*answer)
        if path not in web.files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"}, b"")
        body = web.files[path]
        status, headers = 200, {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'} | web.headers
        if self.headers["If-None-Match"] == headers["ETag"]:
            return self.reply(304, headers, b"")
        if self.headers["Range"] and web.ranges:  # and it ignores If-Range
            start, _, end = self.headers["Range"].removeprefix("bytes=").partition("-")
            start, end = int(start), min(int(end or len(body)), len(body) - 1)
            headers["Content-Range"] = f"bytes {start}-{end}/{len(body)}"
            status, body = 206, body[start : end + 1]
        return self.reply(status, headers, body)

    do_HEAD = do_POST = do_GET

    def reply(self, status, headers, body):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            cut = self.server.cuts.pop(0)() if self.server.cuts else len(body)
            self.server.sent += cut
            self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def web_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        web.socket.listen(128)
        web.url = f"http://127.0.0.1:{web.server_port}"
        web.files, web.headers, web.requests, web.cuts = {}, {}, [], []
        web.ranges, web.sent, web.route = True, 0, lambda request: None
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield web
        web.shutdown()
