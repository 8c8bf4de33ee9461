"""What becomes of a request's options on their way to trtllm-serve, whose stand-in says which it would apply."""

import contextlib

import pytest
import yaml

from tests.support.engines import Workbench, save_merged
from tests.support.tensorrt import StandIn
from tunelathe.backends.opening import open_chat
from tunelathe.backends.protocol import tokenizer_folder
from tunelathe.backends.tensorrt_llm.request_options import refusals
from tunelathe.inference.sampling import Sampling
from tunelathe.inference.session import Capacity
from tunelathe.recipe.engines import TensorRtLlm
from tunelathe.serve.errors import ApiError
from tunelathe.serve.jobs import text_job

SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}, "additionalProperties": False}
SAMPLING = {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.2, "min_p": 0.1, "seed": 7}


class Served:
    def __init__(self, chat, tools, *, samples_fully):
        self.chat = chat
        self.tools = tools
        self.samples_fully = samples_fully

    def applied(self, **options):
        """Send a request as `serve` does, and give the options that the server would apply."""
        earlier = len(self.tools.calls("request"))
        job = text_job({"prompt": [5, 6], "max_tokens": 1} | options, self.chat)
        self.chat.session.stream(job.prompts[0].ids, 1, lambda *_: None, job.sampling())
        calls = self.tools.calls("request")[earlier:]
        return calls[0]["applied"] if calls else {}

    def assert_refuses(self, name, **options):
        with pytest.raises(ApiError, match=f"cannot honour `{name}`") as raised:
            self.applied(**options)
        assert raised.value.status == 400


@pytest.fixture(scope="module", params=[("engine", "1.2.1"), ("pytorch", "1.2.1"), ("pytorch", "1.3.0")], ids="-".join)
def served(request, tmp_path_factory):
    runtime, version = request.param
    folder = tmp_path_factory.mktemp("requests")
    with contextlib.ExitStack() as stack:
        tools = StandIn(folder / "tools", stack.enter_context(pytest.MonkeyPatch.context()), version)
        bench = Workbench(TensorRtLlm(runtime=runtime), save_merged(folder / "model"), folder, tools.machine)
        built = bench.build()
        # So an engine that any earlier release stored is served alike.
        assert "guided_decoding_backend" not in yaml.safe_load((built / "options.yaml").read_text())
        chat = stack.enter_context(open_chat(bench.engine, built, tokenizer_folder(built), bench.context(), Capacity()))
        yield Served(chat, tools, samples_fully=request.param != ("pytorch", "1.2.1"))


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": SCHEMA}},
        {"type": "json_object", "schema": SCHEMA},
        {"type": "json", "schema": SCHEMA},
    ],
    ids=lambda each: each["type"],
)
def test_a_json_schema_is_enforced(served, response_format):
    assert served.applied(response_format=response_format) == {"schema": SCHEMA}


def test_logit_bias_never_reaches_the_server(served):
    served.assert_refuses("logit_bias", logit_bias={"5": 10})
    assert served.applied(logit_bias={}) == {}


@pytest.mark.parametrize("name", SAMPLING)
def test_a_sampling_option_is_applied_or_refused(served, name):
    options = {"temperature": 0.7, name: SAMPLING[name]}
    if served.samples_fully:
        assert served.applied(**options)[name] == SAMPLING[name]
    else:
        served.assert_refuses(name, **options)


def test_probabilities_are_refused(served):
    served.assert_refuses("logprobs", logprobs=1)


def test_options_that_ask_nothing_of_the_sampler_are_taken(served):
    assert served.applied(seed=7, frequency_penalty=0, presence_penalty=0, repetition_penalty=1, min_p=0) == {}


@pytest.mark.parametrize(
    ("version", "is_refused"), [("1.2.1", True), ("1.3.0rc3", True), ("1.3.0", False), ("1.4.0rc1", False)]
)
def test_which_versions_lack_a_seed(version, is_refused):
    assert ("seed" in refusals(Sampling(temperature=1, seed=0), "pytorch", version)) == is_refused
