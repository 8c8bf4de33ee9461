"""Checks tuned SmolLM2 as GGUF Q8_0 in llama-server against the tuned model itself, on the Snips intents.

    python -m benchmarks.gguf_snips [--store FOLDER]    # a store that has the fine-tune saves doing it again

It must score within 2 points, end every reply by itself, and tokenize awkward texts exactly as training does.
The data is Snips' NLU benchmark (CC0; Coucke et al. 2018), labelled by crowd workers; the texts are llama.cpp's (MIT).
"""

import argparse
import sys
import tempfile
from pathlib import Path

import tunelathe
from benchmarks.snips import write_recipe
from tests.support.engines import awkward_texts
from tunelathe.registry.reference import loaded, resolve
from tunelathe.site.model import Site
from tunelathe.store.store import open_store


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store")
    with tempfile.TemporaryDirectory() as scratch:
        location = parser.parse_args().store or f"{scratch}/store"
        overrides = {"engines": [{"backend": "gguf", "quantization": "q8_0"}], "benchmark.concurrency": []}
        result = tunelathe.run(write_recipe(Path(scratch)), overrides=overrides, store=location)
        store, texts = open_store(location, Site()), awkward_texts()
        with loaded(store, resolve(store, result["run"]), Site()) as chat:
            pairs = zip(chat.session.encode(texts), chat.tokenizer.encode(texts), strict=True)
            same = sum(one == other for one, other in pairs)
    (engine,) = result["engines"]
    tuned, served = result["tuned"]["quality"]["exact_match"], engine["quality"]["exact_match"]
    stopped = next(step for step in result["steps"] if step["name"] == "gguf-q8_0:quality")["metrics"]["stopped"]
    print(f"exact match: tuned {tuned:.1%}, gguf-q8_0 {served:.1%}; stopped by itself: {stopped:.1%}")
    print(f"fidelity: {engine['fidelity']}; same ids for {same} of {len(texts)} texts; {engine['bytes'] / 1e6:.0f} MB")
    return bool(abs(tuned - served) <= 0.02 and stopped == 1 and same == len(texts))


if __name__ == "__main__":
    sys.exit(0 if main() else "The GGUF engine misses its target.")
