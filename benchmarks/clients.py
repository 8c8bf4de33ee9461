"""Asks `tunelathe serve` through the common clients with their default settings, and compares `logprobs` with torch's.

    python -m venv clients && clients/bin/pip install langchain-openai 'pydantic-ai-slim[openai]' litellm instructor
    python -m benchmarks.clients clients/bin/python [--run RUN]

It needs llama.cpp on PATH. Without --run, it trains SmolLM2 for one step and builds the engines. That model's template
has no tools, so each call is forced.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

ENGINES = ("onnx-none", "gguf-f16")
QUESTION = "What is the capital of Norway? Answer in one sentence."
EXTRACT = "Give the name and the age of this person: Ada is 36 years old."
WEATHER = "What is the weather in Oslo?"
QUIET = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "LANGSMITH_TRACING": "false"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The weather in a city.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


def user(text):
    return [{"role": "user", "content": text}]


def openai_chat(person):
    import openai

    chat = openai.OpenAI().chat.completions
    yield lambda: chat.create(model="smol", messages=user(QUESTION)).choices[0].message.content

    def streamed():
        with chat.stream(model="smol", messages=user(QUESTION)) as stream:
            return stream.get_final_completion().choices[0].message.content

    yield streamed
    yield lambda: chat.parse(model="smol", messages=user(EXTRACT), response_format=person).choices[0].message.parsed
    asked = {"model": "smol", "messages": user(WEATHER), "tools": TOOLS, "tool_choice": "required"}
    yield lambda: chat.create(**asked).choices[0].message.tool_calls[0].function.arguments


def openai_responses(person):
    import openai

    responses = openai.OpenAI().responses

    def streamed(**asked):
        with responses.stream(model="smol", **asked) as stream:
            return stream.get_final_response()

    yield lambda: responses.create(model="smol", input=QUESTION).output_text
    yield lambda: streamed(input=QUESTION).output_text
    yield lambda: responses.parse(model="smol", input=EXTRACT, text_format=person).output_parsed
    tools = [{"type": "function", **FUNCTION}]
    yield lambda: streamed(input=WEATHER, tools=tools, tool_choice="required").output[0].arguments


def langchain(person):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="smol")
    yield lambda: model.invoke(QUESTION).content
    yield lambda: "".join(chunk.content for chunk in model.stream(QUESTION))
    yield lambda: model.with_structured_output(person).invoke(EXTRACT)
    yield lambda: model.bind_tools(TOOLS, tool_choice="weather").invoke(WEATHER).tool_calls[0]["args"]


def pydantic_ai(person):
    from pydantic_ai import Agent

    def weather(city: str) -> str:
        """The weather in a city."""
        return f"Sunny in {city}"

    yield lambda: Agent("openai:smol").run_sync(QUESTION).output
    yield lambda: "".join(Agent("openai:smol").run_stream_sync(QUESTION).stream_text(delta=True))
    yield lambda: Agent("openai:smol", output_type=person).run_sync(EXTRACT).output
    yield lambda: Agent("openai:smol", output_type=weather).run_sync(WEATHER).output


def litellm(person):
    from litellm import completion

    def message(text, **asked):
        return completion("openai/smol", user(text), **asked).choices[0].message

    def streamed():
        chunks = completion("openai/smol", user(QUESTION), stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    yield lambda: message(QUESTION).content
    yield streamed
    yield lambda: person.model_validate_json(message(EXTRACT, response_format=person).content)
    yield lambda: message(WEATHER, tools=TOOLS, tool_choice="required").tool_calls[0].function.arguments


def instructor(person):
    import openai
    from instructor import from_openai
    from pydantic import create_model

    client = from_openai(openai.OpenAI())
    weather = create_model("Weather", city=str)
    yield lambda: client.create(model="smol", messages=user(QUESTION), response_model=None).choices[0].message.content
    yield lambda: list(client.create_partial(model="smol", messages=user(EXTRACT), response_model=person))[-1]
    yield lambda: client.create(model="smol", messages=user(EXTRACT), response_model=person)
    yield lambda: client.create(model="smol", messages=user(WEATHER), response_model=weather)


def ask_with_clients():
    """Runs in the clients' environment. Each client gives a function for each feature, which must return something."""
    from pydantic import create_model

    person = create_model("Person", name=str, age=int)
    failures = 0
    for client in (openai_chat, openai_responses, langchain, pydantic_ai, litellm, instructor):
        for feature, ask in zip(("plain", "streamed", "structured", "tool"), client(person), strict=True):
            try:
                reply = ask()
                verdict = "ok" if reply else "EMPTY"
            except Exception as error:
                reply = error
                verdict = "FAILED"
            failures += verdict != "ok"
            print(f"  {client.__name__:17}{feature:11}{verdict:7}{reply!r:.200}", flush=True)
    return failures


def logprobs(api):
    """For a free reply and a constrained one, each token with its own logprob and those of the five likeliest."""
    schema = {"type": "json_schema", "json_schema": {"name": "place", "schema": PARAMETERS}}
    requests = [(QUESTION, {}), ("Count: 1 2 3 1 2 3 1 2 3 1 2", {}), (WEATHER, {"response_format": schema})]
    asked = {"logprobs": True, "top_logprobs": 5, "max_tokens": 24}
    return [api.ask(text, **asked, **more).choices[0].logprobs.content for text, more in requests]


def differences(replies, references):
    """They are comparable only for as long as both replies are the same."""
    for reply, reference in zip(replies, references, strict=True):
        for token, expected in zip(reply, reference, strict=False):
            if token.token != expected.token:
                break
            yield abs(token.logprob - expected.logprob)
            known = {each.token: each.logprob for each in expected.top_logprobs}
            yield from (abs(each.logprob - known[each.token]) for each in token.top_logprobs if each.token in known)


def refusal_times(api):
    from tests.support.schemas import TOO_MUCH

    for name, schema in TOO_MUCH.items():
        began = time.perf_counter()
        reply = api.post(response_format={"type": "json_schema", "json_schema": {"name": "any", "schema": schema}})
        assert reply.status_code == 400, name
        yield time.perf_counter() - began


def make_run(scratch):
    import tunelathe

    for name, count in (("train", 40), ("eval", 3)):
        answers = [f"The number {n} comes after {n - 1} and before {n + 1}. " * 4 for n in range(count)]
        rows = [{"prompt": f"Tell me about {name} number {n}.", "answer": text} for n, text in enumerate(answers)]
        (scratch / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = {
        "name": "smol",
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
        "train": {"max_steps": 1, "learning_rate": 1e-6, "batch_size": 1},
        "engines": [{"backend": "onnx", "quantization": "none"}, {"backend": "gguf", "quantization": "f16"}],
        "benchmark": {"concurrency": [], "score_base": False, "max_new_tokens": 4},
    }
    (scratch / "recipe.json").write_text(json.dumps(recipe))
    return tunelathe.run(scratch / "recipe.json")["run"]


def check(python, run):
    from tests.support.serving import serving

    with serving(f"{run}/model") as api:
        references = logprobs(api)
    failures = 0
    for engine in ENGINES:
        with serving(f"{run}/{engine}") as api:
            found = list(differences(logprobs(api), references))
            print(f"{engine}: {len(found)} logprobs differ from torch's by at most {max(found):.5f}")
            times = list(refusal_times(api))
            print(f"{engine}: {len(times)} schemas got a 400, each within {1000 * max(times):.0f} ms", flush=True)
            env = os.environ | QUIET | {"OPENAI_BASE_URL": api.url, "OPENAI_API_KEY": "none"}
            failures += subprocess.run([python, "-m", "benchmarks.clients"], env=env, check=False).returncode
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", nargs="?", help="The Python that has the clients.")
    parser.add_argument("--run", help=f"A run that has the engines {' and '.join(ENGINES)}.")
    arguments = parser.parse_args()
    if arguments.python is None:
        if not os.environ.get("OPENAI_BASE_URL", "").startswith("http://127.0.0.1:"):
            parser.error("Name the Python that has the clients.")
        return ask_with_clients()
    with tempfile.TemporaryDirectory() as scratch:
        return check(arguments.python, arguments.run or make_run(Path(scratch)))


if __name__ == "__main__":
    raise SystemExit(main())
