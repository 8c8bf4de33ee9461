"""Times requests to one engine, under whichever release of tunelathe is on the path.

Each line of input is a list of conversations, and is answered by a line with the seconds that they took. One goes
through `load_engine`'s own method, and several go to its session as a batch.
"""

import json
import sys
import time

import tunelathe

with tunelathe.load_engine(sys.argv[1], store=sys.argv[2]) as engine:
    for conversations in map(json.loads, sys.stdin):
        began = time.perf_counter()
        if len(conversations) == 1:
            engine.chat(conversations[0])
        else:
            tokenizer = engine._tokenizer
            prompts = tokenizer.encode([tokenizer.template.render(each, prompt=True) for each in conversations])
            engine._session.generate(prompts, 512)
        print(time.perf_counter() - began, flush=True)
