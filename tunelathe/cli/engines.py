"""The commands that try a result: `chat` and `serve`."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from tunelathe.cli import options
from tunelathe.cli.doctor import doctor
from tunelathe.cli.output import console, plain, print_json
from tunelathe.errors import InputError


def chat(
    reference: options.Reference = "latest",
    prompts: Annotated[
        list[str] | None, typer.Option("--prompt", "-p", help="Ask this and exit. Repeat it for a conversation.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Where a reply is cut off.")] = 512,
    think: Annotated[
        bool | None, typer.Option("--think/--no-think", help="Switch the chat template's thinking on or off.")
    ] = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Talk to a built engine or a tuned model. Piped text is one question."""
    from tunelathe.models.template import THINKING_SWITCHES
    from tunelathe.release.reference import loaded, resolve
    from tunelathe.site.model import load_site
    from tunelathe.store.store import open_store

    settings = load_site(site)
    opened = open_store(store, settings)
    runnable = resolve(opened, reference)
    if not prompts and not sys.stdin.isatty():
        prompts = [sys.stdin.read().removesuffix("\n")]
    if prompts and not all(prompt.strip() for prompt in prompts):
        raise InputError("The question is empty. Give one with --prompt, or on standard input.")
    messages: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
    switches = None if think is None else dict.fromkeys(THINKING_SWITCHES, think)
    history = list(messages)  # calls go back to the model only as the text that it wrote
    with loaded(opened, runnable, settings) as model:
        for question in prompts or _typed_questions(runnable.reference):
            history.append(asked := {"role": "user", "content": question})
            reply = model.ask(model.prompt(history, None, switches), max_new_tokens, None if as_json else _Printer())
            if not as_json:
                print()
            answer = {"role": "assistant", "content": str(reply)}
            history.append(answer := answer | ({"reasoning_content": reply.reasoning} if reply.reasoning else {}))
            messages += [asked, answer | ({"tool_calls": reply.tool_calls} if reply.tool_calls else {})]
    if as_json:
        print_json({"reference": runnable.reference, "messages": messages})


def serve(
    reference: options.Reference = "latest",
    host: Annotated[str, typer.Option(help="Where to listen. The server asks for no password.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Start an engine's own OpenAI-style server: llama-server or trtllm-serve."""
    from tunelathe.serve import serving
    from tunelathe.site.model import load_site

    def log(line: str) -> None:
        console(stderr=True).print(plain(line, "dim"), soft_wrap=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as after Ctrl-C, leaving no files behind
    with (
        contextlib.suppress(KeyboardInterrupt),
        serving(options.opened(store, site), load_site(site), reference, host, port, log) as (served, url, server),
    ):
        if as_json:
            print_json({"reference": served, "url": url})
        else:
            print(f"Serving {served} at {url} until Ctrl-C")
        sys.stdout.flush()
        server.wait()


def _typed_questions(reference: str) -> Iterator[str]:
    errors = console(stderr=True)
    errors.print(plain(f"Talking to {reference}. Ctrl-D ends it.", "dim"))
    while True:
        try:
            question = errors.input("> ")
        except (EOFError, KeyboardInterrupt):
            errors.print()
            return
        if question.strip():
            yield question


class _Printer:
    """Prints a reply as it grows: its text on standard output, and its reasoning, dimmed, on standard error."""

    def __init__(self) -> None:
        self._reasoning = self._text = ""

    def __call__(self, reasoning: str, text: str) -> None:
        if len(reasoning) > len(self._reasoning):
            console(stderr=True).print(plain(reasoning[len(self._reasoning) :], "dim"), end="", soft_wrap=True)
            self._reasoning = reasoning
        if new := text[len(self._text) :]:
            if self._reasoning and not self._text:
                print(file=sys.stderr)
            # On a terminal, a model's escape codes are shown, not obeyed.
            print(plain(new).plain if sys.stdout.isatty() else new, end="", flush=True)
            self._text = text


COMMANDS: tuple[Callable[..., None], ...] = (chat, serve, doctor)
