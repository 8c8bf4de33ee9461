"""An OpenAI-style server on loopback that counts its requests, and can be told to misbehave."""

import contextlib
import json
import threading

from tests.support.web import web_server


class Endpoint:
    """`reply(body)` gives the answer's text, or else a status with headers and an error's message."""

    def __init__(self, url, reply):
        self.url, self.reply = f"{url}/v1", reply
        self.bodies, self.headers, self.most_at_once = [], [], 0
        self._at_once, self._lock = 0, threading.Lock()

    def route(self, request):
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        with self._lock:
            self.bodies.append(body)
            self.headers.append(request.headers)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            reply = self.reply(body)
        finally:
            with self._lock:
                self._at_once -= 1
        if isinstance(reply, str):
            choice = {"message": {"role": "assistant", "content": reply}, "finish_reason": "stop"}
            status, headers, sent = 200, {}, {"choices": [choice]}
        else:
            status, headers, sent = *reply[:2], {"error": {"message": reply[2]}}
        return status, headers | {"Content-Type": "application/json"}, json.dumps(sent).encode()


def question(body):
    return body["messages"][-1]["content"]


@contextlib.contextmanager
def endpoint(reply):
    with web_server() as web:
        served = Endpoint(web.url, reply)
        web.route = served.route
        yield served
