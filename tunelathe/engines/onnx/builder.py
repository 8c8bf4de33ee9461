"""onnxruntime-genai's builder as a program that starts and ends sooner. For a small model, that is half of its time."""

import runpy

from tunelathe.environment import collect_garbage_rarely

if __name__ == "__main__":
    collect_garbage_rarely()
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
