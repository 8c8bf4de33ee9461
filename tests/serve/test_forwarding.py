"""Forced calls and probabilities from the engine's own server, and the room in a context that slots share."""

import asyncio
import http.client
import io
from unittest import mock

import pytest

from tests.support.templates import tool
from tunelathe.backends.gguf.session import LlamaSession
from tunelathe.errors import TunelatheError
from tunelathe.serve.engine_replies import correct, lacks_call
from tunelathe.serve.errors import ApiError
from tunelathe.serve.forwarding import force_call
from tunelathe.serve.proxy import _lines_of
from tunelathe.serve.room import Room


def test_a_named_call_is_forced_by_offering_that_tool_alone():
    chat = mock.Mock(session=LlamaSession.__new__(LlamaSession))
    tools = [tool("clock"), tool("weather")]
    body = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "weather"}}}

    assert force_call(body, chat)
    assert body == {"tools": [tool("weather")], "tool_choice": "required"}
    assert not force_call({"tools": tools, "tool_choice": "auto"}, chat)
    for bad in ({"tool_choice": "required"}, {"tools": tools, "tool_choice": {"type": "function", "name": "other"}}):
        with pytest.raises(ApiError, match="tool_choice"):
            force_call(bad, chat)


def choice(reason, **message):
    return {"choices": [{"message": message, "finish_reason": reason}]}


@pytest.mark.parametrize(
    ("reply", "lacks"),
    [
        (choice("tool_calls", tool_calls=[{"id": "a"}]), False),
        (choice("stop", content="Noon.", tool_calls=[]), True),
        (choice("length", tool_calls=[{"id": "a"}]), True),
        ({"output": [{"type": "function_call"}]}, False),
        ({"content": [{"type": "text"}]}, True),
    ],
)
def test_a_reply_without_its_forced_call_is_found(reply, lacks):
    assert lacks_call([reply]) == lacks


def test_a_drafted_token_has_no_probability_rather_than_a_false_one():
    tokens = [{"logprob": -0.5, "top_logprobs": [{"logprob": -0.5}]}, {"logprob": 0.0, "top_logprobs": []}]
    correct({"choices": [{"logprobs": {"content": tokens}}]})
    assert [token["logprob"] for token in tokens] == [-0.5, None]


def test_room_goes_to_requests_in_their_order_and_none_to_one_that_left():
    async def admitted():
        room, order = Room(10), []

        async def ask(name, tokens):
            await room.take(tokens)
            order.append(name)

        await room.take(6)
        asked = {"left": 10, "long": 9, "short": 1}
        tasks = {name: asyncio.create_task(ask(name, tokens)) for name, tokens in asked.items()}
        await asyncio.sleep(0)
        tasks.pop("left").cancel()
        await asyncio.sleep(0)
        assert order == []
        room.give_back(6)
        await asyncio.gather(*tasks.values())
        return order

    assert asyncio.run(admitted()) == ["long", "short"]


def test_a_stream_that_broke_off_is_not_taken_for_whole():
    sent = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\na\nb\r\n1\r\n\n\r\n"

    def lines(content):
        reply = http.client.HTTPResponse(mock.Mock(makefile=lambda _: io.BufferedReader(io.BytesIO(content))))
        reply.begin()
        return list(_lines_of(reply))

    assert lines(sent + b"0\r\n\r\n") == [b"a\n", b"b\n"]
    with pytest.raises(TunelatheError, match="broke off"):
        lines(sent)
