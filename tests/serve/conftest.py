"""The server in this process, in front of a model that says what it is told to; and a store with real engines."""

import contextlib
import functools
import queue
import shutil
import threading
from unittest import mock

import pytest
import uvicorn

from tests.support import needs
from tests.support.projects import Project, running_locally
from tests.support.serving import Api
from tests.support.templates import described_model, template
from tunelathe.inference.chat import LocalChatModel
from tunelathe.inference.sampling import Token
from tunelathe.inference.session import BatchSession, Capacity
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.registry.defaults import system_prompts_of
from tunelathe.serve import app
from tunelathe.store.registry import update
from tunelathe.store.store import open_store
from tunelathe.store.version import Version
from tunelathe.work.defaults import Defaults


class Scripted(BatchSession):
    context_length = 4000
    next_tokens = encode = None
    logprob = -0.01

    def __init__(self, tokenizer):
        super().__init__(tokenizer)
        self.script, self.prompts, self.samplings, self.steps = "Hello there.", [], [], 0
        self.before_step = lambda: None
        self.scripts = []
        """What it says the next few times, before it goes back to its `script`."""

    def _decode(self, prompts, steps, on_step, sampling):
        self.prompts += prompts
        self.samplings.append(sampling)
        script = self.scripts.pop(0) if self.scripts else self.script
        for token in [*self._tokenizer.encode([script])[0], self._tokenizer.stop_ids[0]][:steps]:
            self.before_step()
            self.steps += 1
            on_step([Token(token, self.logprob, ((token, self.logprob),)[: sampling.top_logprobs])])


def register(store, name, number, system=None, run="run"):
    """Add a version that has no files, and make it the one in production."""
    version = Version(folders={"model": f"{name}{number}"}, run=run, defaults={"system": system})
    update(store, name, lambda log: log.promotion(version, "production", "A test."))


@pytest.fixture
def scripted(tmp_path, tiny_model):
    """Starts a server of kinds@3. The result also has the `model`, and the text of the `last_prompt`."""
    store = open_store(tmp_path / "registry")
    for number, system in enumerate(["Sort it.", "File it.", None], 1):
        register(store, "kinds", number, system)
    register(store, "moods", 1)

    def start(name="qwen3", *, log=None, waiting=8, labels=(), size=Capacity(), served=None, **defaults):  # noqa: B008
        """`served` may have another `reference`, a `site` and a `hand_back`."""
        tokenizer = ChatTokenizer(described_model(tmp_path / name, tiny_model, template(name)))
        chat, ready, servers = LocalChatModel(Scripted(tokenizer), tokenizer), queue.Queue(), []
        chat.defaults = Defaults(**defaults)
        options = {"log": log and str(log), "queue": waiting, "size": size, "on_ready": lambda _, url: ready.put(url)}
        options |= {"site": None, "reference": "kinds@3", "host": "127.0.0.1", "port": 0} | (served or {})
        thread = threading.Thread(target=app.serve, args=[store], kwargs=options)

        def checkout_of(store, resolved, site):
            chat.system_prompts = system_prompts_of(store, "kinds", resolved.version, chat.defaults)
            checkout = mock.Mock(resolved=resolved, defaults=chat.defaults, open=lambda _: contextlib.nullcontext(chat))
            checkout.system_prompts = chat.system_prompts
            return contextlib.nullcontext(checkout)

        def run(server, sockets):
            servers.append(server)
            ready.put(None)
            real_run(server, sockets)

        real_run = uvicorn.Server.run
        stack.enter_context(mock.patch("tunelathe.serve.follower.checkout_of", checkout_of))  # for later versions too
        with (
            mock.patch("tunelathe.serve.follower.labels_of", return_value=dict(labels)),
            mock.patch.object(uvicorn.Server, "run", run),
        ):
            thread.start()
            api, _ = Api(ready.get(timeout=60)), ready.get(timeout=60)

        def stop():
            api.http.close()
            api.openai.close()
            servers[0].should_exit = True
            thread.join()

        api.chat, api.model, api.tokenizer, api.stop = chat, chat.session, tokenizer, stop
        api.last_prompt = lambda: tokenizer.decode(chat.session.prompts[-1])
        api.register = functools.partial(register, store)
        stack.callback(stop)
        return api

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture(scope="package")
def trained(tmp_path_factory, tiny_model):
    """A finished run with a system prompt, whose ONNX engine is kinds@production."""
    needs.program("llama-server")
    folder = tmp_path_factory.mktemp("trained")
    system = 'Is it a "fruit" or {{ animal }}?\nSay é.'
    project = Project(
        folder,
        tiny_model,
        data={name: {"source": f"{name}.jsonl", "system": system} for name in ("train", "eval")},
        engines=[{"backend": "onnx", "quantization": "none"}, {"backend": "gguf", "quantization": "f16"}],
        benchmark={"concurrency": []},
        gate={"engine": "onnx-none"},
    )
    with pytest.MonkeyPatch.context() as patch, running_locally():
        patch.setenv("TUNELATHE_HOME", str(folder / "home"))
        project.system, project.store = system, folder / "store"
        project.result = project.run(store=project.store)
    project.id = project.result["run"]
    return project


@pytest.fixture
def store(trained, tmp_path, monkeypatch):
    """A copy of that run's store, as the default one."""
    monkeypatch.setenv("TUNELATHE_STORE", str(tmp_path / "store"))
    return shutil.copytree(trained.store, tmp_path / "store")
