"""The arithmetic behind fidelity and speed, and what a server's stream is taken to mean."""

import contextlib
import json
import math
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import numpy as np
import pytest

from tunelathe.backends.gguf.session import LlamaSession
from tunelathe.errors import TunelatheError
from tunelathe.evaluation.speed import speed_figures, spread_lengths, time_requests
from tunelathe.inference.agreement import agreement
from tunelathe.inference.session import NextTokens, Timing

DONE = "[DONE]"


def predicting(*probabilities):
    table = np.log([probabilities])
    return NextTokens([int(np.nanargmax(table))], table)


def text(content):
    return {"choices": [{"text": content}]}


@contextlib.contextmanager
def session_on(events, before=lambda: None):
    """A number among the events is a pause."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"total_slots": 1, "default_generation_settings": {"n_ctx": 64}}')

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            before()
            self.send_response(200)
            self.end_headers()
            for event in events:
                if isinstance(event, float):
                    time.sleep(event)
                else:
                    data = event if event == DONE else json.dumps(event, ensure_ascii=False)
                    self.wfile.write(f"data: {data}\n\n".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield LlamaSession(f"http://127.0.0.1:{server.server_port}", [2], mock.Mock(), "", shares_context=False)
        server.shutdown()


def test_divergence_over_a_whole_vocabulary():
    figures = agreement([(predicting(0.6, 0.4), predicting(0.2, 0.8))])
    assert figures == {"top1": 0, "kl": pytest.approx(0.6 * math.log(3) + 0.4 * math.log(0.5))}


def test_tokens_that_a_server_leaves_out_count_as_one():
    figures = agreement([(predicting(0.1, 0.6, 0.3), predicting(math.nan, 0.8))])
    assert figures == {"top1": 1, "kl": pytest.approx(0.6 * math.log(0.75) + 0.4 * math.log(2))}


def test_no_probabilities_give_no_divergence():
    assert agreement([(predicting(0.6, 0.4), NextTokens([0]))]) == {"top1": 1, "kl": None}


def test_the_first_token_is_no_part_of_the_time_per_token():
    figures = speed_figures([Timing(0, 1, 2, 11), Timing(2, 3, 4, 11)])
    assert (figures["output_tokens_per_s"], figures["ttft_ms"]["p50"], figures["tpot_ms"]["p99"]) == (5.5, 1000, 100)


def test_timed_prompts_reach_the_99th_percentile_and_no_further():
    assert spread_lengths([14] * 970 + [370] * 29 + [9000], 16) == [14] * 15 + [370]


def test_twelve_tokens_in_three_chunks_after_an_empty_one():
    usage = {"choices": [], "usage": {"completion_tokens": 12}}
    with session_on([text(""), 0.2, text("a\u2028"), text("b"), text("c"), usage, DONE]) as session:
        (timing,) = session.timed([[1]], 12)
    assert timing.output_tokens == 12
    assert timing.first_token - timing.sent >= 0.2


def test_a_server_really_has_that_many_requests_at_once():
    events = [text("a"), {"choices": [], "usage": {"completion_tokens": 1}}, DONE]
    with session_on(events, threading.Barrier(3, timeout=20).wait) as session:
        assert len(time_requests(session, [[1]] * 6, 1, 3)) == 6


@pytest.mark.parametrize(
    ("events", "message"),
    [([text("a")], "broke off"), ([{"error": "no room"}], "no room"), ([text("a"), DONE], "without a count")],
)
def test_an_unfinished_reply_is_never_timed(events, message):
    with session_on(events) as session, pytest.raises(TunelatheError, match=message):
        session.timed([[1]], 2)


def test_known_delays_come_back_as_the_figures():
    """Sleeping never ends early, so each figure has an exact lower bound."""
    usage = {"choices": [], "usage": {"completion_tokens": 5}}
    events = [0.3, text("a"), *[part for _ in range(4) for part in (0.1, text("b"))], usage, DONE]
    with session_on(events) as session:
        timings = time_requests(session, [[1]] * 4, 5, 2)
    figures = speed_figures(timings)
    assert [timing.output_tokens for timing in timings] == [5] * 4
    assert 300 <= figures["ttft_ms"]["p50"] < 600
    assert 700 <= figures["latency_ms"]["p50"] < 1400
    assert figures["tpot_ms"]["p50"] == pytest.approx(100, rel=0.5)
    assert 20 / 2.8 < figures["output_tokens_per_s"] <= 20 / 1.4
    assert figures["output_tokens_per_s"] == pytest.approx(5 * figures["requests_per_s"])
