"""Stands in for a large model on loopback: it answers each prompt from a JSON file, which it reads again on /reload.

    python -m benchmarks.large_model PORT ANSWERS

A prompt that the file lacks is a number of seconds to wait. A word counts as a token.
"""

import asyncio
import json
import sys
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

answers = {}


async def reload(request):
    answers.update(json.loads(Path(sys.argv[2]).read_text()))
    return Response()


async def complete(request):
    body = await request.json()
    prompt = body["messages"][-1]["content"]
    if prompt not in answers:
        await asyncio.sleep(float(prompt))
    answer = answers.get(prompt, "Done.")
    head = {"id": "1", "created": 0, "model": "large"}
    message = {"role": "assistant", "content": answer}
    if body.get("stream"):
        choices = [{"index": 0, "delta": message}, {"index": 0, "delta": {}, "finish_reason": "stop"}]
        events = [json.dumps(head | {"object": "chat.completion.chunk", "choices": [each]}) for each in choices]
        return Response("".join(f"data: {each}\n\n" for each in [*events, "[DONE]"]), media_type="text/event-stream")
    read, written = sum(len(turn["content"].split()) for turn in body["messages"]), len(answer.split())
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    return JSONResponse(head | {"object": "chat.completion", "choices": [choice], "usage": usage})


if __name__ == "__main__":
    routes = [Route("/reload", reload), Route("/v1/chat/completions", complete, methods=["POST"])]
    uvicorn.run(Starlette(routes=routes), host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
