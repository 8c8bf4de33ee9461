"""Times reading and tokenizing beside TRL and the bare tokenizer, and from 100,000 rows to a million.

Usage: python benchmarks/tokenizing.py speed|scale GSM8K.jsonl [MORE.jsonl ...]

The rows are GSM8K's, repeated with every number replaced, so that no two are equal.
"""

import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import hf_hub_download

from tunelathe.data.fetch import gather, pin_data
from tunelathe.data.split import split_rows
from tunelathe.data.tokenize import tokenize
from tunelathe.environment import configure_libraries
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.data import Data
from tunelathe.work.base import Context
from tunelathe.work.kinds import Split, Tokenize

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_rows(seeds, count, path):
    """JSON lines, or one JSON array for a name that ends in .json."""
    lines = [json.dumps(json.loads(line), ensure_ascii=False) for seed in seeds for line in Path(seed).open()]  # noqa: SIM115
    forms, generator, is_array = [re.split(r"\d+", line) for line in lines], random.Random(0), path.suffix == ".json"
    numbers = [str(number) for number in range(200)]
    with path.open("w") as file:
        for index in range(count):
            form = forms[index % len(forms)]
            row = "".join(map(str.__add__, form[:-1], generator.choices(numbers, k=len(form)))) + form[-1]
            file.write((("," if index else "[") if is_array else "") + row + "\n")
        file.write("]" * is_array)
    return path


def timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def ours(path, model):
    with tempfile.TemporaryDirectory() as scratch:
        data, context = Data(train=str(path), holdout=0), Context(Path(scratch))
        files = gather(pin_data(data, context.access, []), context)
        rows = split_rows(Split(data=data, objective="sft"), {"files": files}, context).outputs
        tokenize(Tokenize(data=data, objective="sft", chat_template=None), rows | {"tokenizer": model}, context)


def speed(seeds, model, folder):
    import datasets
    import transformers
    import trl

    path, tokenizer = write_rows(seeds, 20_000, folder / "rows.jsonl"), ChatTokenizer(model)
    chats = [
        [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        for row in map(json.loads, path.read_text().split("\n")[:-1])
    ]
    path.write_text("".join(json.dumps({"prompt": chat[:1], "completion": chat[1:]}) + "\n" for chat in chats))
    texts = [tokenizer.template.render(chat, prompt=False) for chat in chats]
    config = transformers.AutoConfig.from_pretrained(model, num_hidden_layers=1)
    network, peer = (
        transformers.AutoModelForCausalLM.from_config(config),
        transformers.AutoTokenizer.from_pretrained(model),
    )
    arguments, trainer = trl.SFTConfig(str(folder), use_cpu=True, bf16=False, report_to=[]), trl.SFTTrainer

    def theirs():
        rows = datasets.Dataset.from_json(str(path), cache_dir=str(folder))
        trainer(network, arguments, train_dataset=rows, processing_class=peer)

    bare = min(timed(lambda: tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)) for _ in range(2))
    own, other = min(timed(ours, path, model) for _ in range(2)), timed(theirs)
    print(f"tunelathe {own:.2f} s; bare encode_batch_fast {bare:.2f} s; TRL {other:.2f} s")
    print(f"{other / own:.1f} times as fast as TRL; {own / bare:.2f} times the bare tokenizer's time")


def scale(seeds, model, folder):
    seconds = []
    for count in (100_000, 1_000_000):
        command = [sys.executable, "-P", __file__, "one", write_rows(seeds, count, folder / "rows.json"), model]
        seconds.append(float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
        print(f"{count:,} rows in one JSON array: {seconds[-1]:.1f} s, {peak:.0f} MB", flush=True)
    print(f"{seconds[1] / seconds[0]:.1f} times as long")


if __name__ == "__main__":
    configure_libraries()
    mode, *paths = sys.argv[1:]
    if mode == "one":
        print(timed(ours, *map(Path, paths)))
    else:
        names = ("config.json", "tokenizer_config.json", "tokenizer.json")
        (snapshot,) = {Path(hf_hub_download(MODEL, name)).parent for name in names}
        with tempfile.TemporaryDirectory() as temporary:
            {"speed": speed, "scale": scale}[mode](paths, snapshot, Path(temporary))
