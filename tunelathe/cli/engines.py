"""The commands that try a result: `chat`, `serve` and `check`."""

import contextlib
import importlib.util
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from tunelathe.cli import options
from tunelathe.cli.output import console, plain, print_json, print_lines, print_log_of, print_warning
from tunelathe.errors import InputError

_SYSTEM_NOTES = {
    "replaced": "That system prompt is another version's, so this version's own took its place.",
    "foreign": "This version was neither trained nor scored with that system prompt.",
}


def chat(
    reference: options.ReferenceOrExport = "latest",
    prompts: Annotated[
        list[str] | None, typer.Option("--prompt", "-p", help="Ask this and exit. Repeat it for a conversation.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt, in place of the version's own.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="Where a reply is cut off, in place of the version's own cap.")
    ] = None,
    think: Annotated[
        bool | None, typer.Option("--think/--no-think", help="Switch the chat template's thinking on or off.")
    ] = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Talk to a built engine or a tuned model. Piped text is one question."""
    from tunelathe.models.template import THINKING_SWITCHES
    from tunelathe.registry.exports import found
    from tunelathe.registry.reference import loaded
    from tunelathe.site.model import load_site

    settings = load_site(site)
    if not prompts and not sys.stdin.isatty():
        prompts = [sys.stdin.read().removesuffix("\n")]
    if prompts and not all(prompt.strip() for prompt in prompts):
        raise InputError("The question is empty. Give one with --prompt, or on standard input.")
    messages: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
    switches = None if think is None else dict.fromkeys(THINKING_SWITCHES, think)
    history = list(messages)  # calls go back to the model only as the text that it wrote
    replies = []
    with found(reference, store, settings) as (opened, resolved), loaded(opened, resolved, settings) as model:
        for question in prompts or _typed_questions(resolved.reference):
            asked = {"role": "user", "content": question}
            printer = None if as_json else _Printer()
            reply = model.reply_to([*history, asked], None, switches, max_new_tokens, printer)
            if not as_json:
                print()
            if reply.confidence is not None and not as_json:
                sureness = f"Confidence {reply.confidence:.0%}{', so it is deferred' if reply.deferred else ''}."
                console(stderr=True).print(sureness, style="dim", highlight=False)
            if reply.finish_reason == "length":
                print_warning("The reply was cut off at its limit of tokens. --max-new-tokens sets another.")
            if reply.truncated:
                print_warning("The text is longer than the classifier reads, so only its start was read.")
            if reply.system_prompt and len(history) == 1:
                print_warning(_SYSTEM_NOTES[reply.system_prompt])
            answer = {"role": "assistant", "content": str(reply)}
            answer |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
            history += [asked, answer]
            calls = {"tool_calls": reply.tool_calls} if reply.tool_calls else {}
            messages += [asked, answer | calls]
            replies.append(reply)
    if as_json:
        keys = {"finish_reasons": "finish_reason", "confidences": "confidence", "deferred": "deferred"}
        facts = {key: [getattr(reply, name) for reply in replies] for key, name in keys.items()}
        print_json({"reference": resolved.reference, "messages": messages} | facts)


def serve(
    reference: options.ReferenceOrExport = "latest",
    host: Annotated[
        str, typer.Option(help="Where to listen. Beyond this machine it needs TUNELATHE_API_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    log: Annotated[
        str | None, typer.Option(metavar="FOLDER|S3", help="Keep requests, replies and feedback there.")
    ] = None,
    log_days: Annotated[
        float | None, typer.Option(metavar="DAYS", help="Remove the log's lines once they are older than this.")
    ] = None,
    fallback: Annotated[
        str | None,
        typer.Option(metavar="endpoint:NAME", help="Send what is deferred to that endpoint of the site file."),
    ] = None,
    audit: Annotated[
        float, typer.Option(min=0, max=1, metavar="SHARE", help="Have the fallback check this share of the requests.")
    ] = 0,
    queue: Annotated[int, typer.Option(min=0, help="How many requests may wait for the engine.")] = 128,
    slots: Annotated[
        int | None, typer.Option(min=1, max=256, help="How many replies are written at once. The engine has a default.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=1, help="The longest conversation, in tokens. The engine has a default.")
    ] = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Serve an engine or a tuned model through OpenAI's API. An alias is followed as it moves."""
    from tunelathe.inference.session import Capacity
    from tunelathe.registry.exports import store_or_export
    from tunelathe.serve import app
    from tunelathe.site.model import load_site

    def announce(served: str, url: str) -> None:
        if as_json:
            print_json({"reference": served, "url": url})
        else:
            print(f"Serving {served} at {url} until Ctrl-C")
        sys.stdout.flush()

    if fallback is not None and not fallback.startswith("endpoint:"):
        raise InputError("--fallback names one of the site file's `endpoints`, as in `--fallback endpoint:big`.")
    if log_days is not None and not (log and log_days > 0):
        raise InputError("--log-days needs a --log, and a number above 0.")
    if audit and not fallback:
        raise InputError("--audit asks the fallback. Add --fallback endpoint:NAME.")
    if audit and os.environ.get("PREFECT_API_URL") and not importlib.util.find_spec("prefect"):
        raise InputError("PREFECT_API_URL asks for drift events, which need Prefect. Install `prefect`, or unset it.")
    hand_back = app.HandBack(fallback.removeprefix("endpoint:"), audit, _emit) if fallback else None
    print_log_of("tunelathe.serve")
    _stop_gently_on_signals()
    known = load_site(site)
    with contextlib.suppress(KeyboardInterrupt), store_or_export(reference, store, known) as (opened, export):
        settings: dict[str, Any] = {
            "log": log,
            "log_days": log_days,
            "queue": queue,
            "size": Capacity(slots, context),
            "hand_back": hand_back,
        }
        app.serve(opened, known, export.resolved if export else reference, host, port, on_ready=announce, **settings)


def check(
    place: Annotated[str, typer.Argument(metavar="EXPORT", help="A folder, an archive or an s3:// address.")],
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Check that an export is whole, and that this machine computes what was exported. Exits with 1 if it does not."""
    from tunelathe.registry.export_check import TOLERANCE, check_installation
    from tunelathe.registry.exports import store_or_export
    from tunelathe.registry.reference import loaded
    from tunelathe.site.model import load_site

    known = load_site(site)
    with store_or_export(place if "://" in place else Path(place), None, known) as (empty, export):
        assert export, "a path and an address are never looked up in a store"
        manifest = export.manifest
        with loaded(empty, export.resolved, known) as model:
            difference = check_installation(model, manifest.probes)
    if as_json:
        return print_json({"reference": manifest.reference, "files": len(manifest.files), "difference": difference})
    print_lines(f"The {len(manifest.files)} files of {manifest.reference} are whole, and it replies.")
    if difference is None:
        return print_warning("It was not run when it was exported, so there are no probabilities to compare.")
    return print_lines(f"Its log-probabilities differ by {difference:.3f} from those exported; {TOLERANCE} is allowed.")


def _emit(name: str, kind: str, payload: dict[str, Any]) -> list[str]:
    if not os.environ.get("PREFECT_API_URL"):
        return []
    from tunelathe.flows.events import emit_from_server

    return emit_from_server(name, kind, payload)


def _stop_gently_on_signals() -> None:
    """Make SIGTERM and a closed terminal act as Ctrl-C does: requests finish, and the log is written."""

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # a second one must not cut the last writes short
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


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
