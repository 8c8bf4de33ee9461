"""An OpenAI-style server on loopback that counts its requests, and can be told to misbehave."""

import contextlib
import json
import threading

from tests.support.web import web_server


class Endpoint:
    """`reply(body)` gives the answer's text, a document, its bytes, a list of chunks, or (status, headers, error)."""

    def __init__(self, url, reply):
        self.url, self.reply = f"{url}/v1", reply
        self.bodies, self.headers, self.most_at_once = [], [], 0
        self.paths = []
        self._at_once, self._lock = 0, threading.Lock()

    def route(self, request):
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        with self._lock:
            self.bodies.append(body)
            self.headers.append(request.headers)
            self.paths.append(request.path)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            reply = self.reply(body)
        finally:
            with self._lock:
                self._at_once -= 1
        status, headers = 200, {}
        if isinstance(reply, list):
            events = "".join(f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n" for chunk in reply)
            return 200, {"Content-Type": "text/event-stream"}, f"{events}data: [DONE]\n\n".encode()
        if isinstance(reply, str):
            reply = completion(reply)
        elif isinstance(reply, tuple):
            status, headers, error = reply
            reply = {"error": {"message": error} if isinstance(error, str) else error}
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        return status, headers | {"Content-Type": "application/json"}, content


def completion(content, ending="stop", model="some-model-1", **more):
    message = {"role": "assistant", "content": content} | more
    return {"model": model, "choices": [{"message": message, "finish_reason": ending}]}


def chunks(*deltas, ending="stop"):
    """A stream of these deltas, of which texts are content. It breaks off if it has no `ending`."""
    choices = [{"index": 0, "delta": {"content": each} if isinstance(each, str) else each} for each in deltas]
    choices += [{"index": 0, "delta": {}, "finish_reason": ending}] if ending else []
    head = {"id": "theirs", "object": "chat.completion.chunk", "created": 0, "model": "some-model-1"}
    return [head | {"choices": [choice]} for choice in choices]


def question(body):
    return body["messages"][-1]["content"]


def is_control(body):
    """Whether it is the request that follows a rejection, and has no row in it."""
    return question(body) == "Reply with an empty JSON object."


@contextlib.contextmanager
def endpoint(reply):
    with web_server() as web:
        served = Endpoint(web.url, reply)
        served.web, web.route = web, served.route
        yield served
