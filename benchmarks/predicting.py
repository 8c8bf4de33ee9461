"""Shows that `predict` takes no more memory for ten times the rows, and gives the same file when it is killed halfway.

python -m benchmarks.predicting
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import measure, report, tunelathe

FEW, MANY = 10_000, 100_000
NOISE = 1.02
SAVE_MODEL = "import sys, pathlib, tests.support.models as m; m.save_tiny_model(pathlib.Path(sys.argv[1]))"


def write_rows(path: Path, count: int) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"id": n, "prompt": f"{n} Is the pear"}) + "\n" for n in range(count))
    return path


def kill_halfway(arguments: list[object]) -> int:
    command = [sys.executable, "-m", "tunelathe", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if (found := re.search(r"row ([\d,]+)/100,000", line)) and (
                done := int(found[1].replace(",", ""))
            ) >= MANY / 2:
                process.kill()
                return done
    sys.exit("It ended before it could be killed.")


def main(folder: Path) -> bool:
    (model := folder / "model").mkdir()
    measure("-c", SAVE_MODEL, model)
    files = {count: write_rows(folder / f"{count}.jsonl", count) for count in (FEW, MANY)}

    def predict(count: int, name: str) -> list[object]:
        places = ["--output", folder / f"{name}.csv", "--store", folder / name]
        return ["predict", model, files[count], *places, "--set", "benchmark.max_new_tokens=2", "--json"]

    few, many = tunelathe(*predict(FEW, "few")), tunelathe(*predict(MANY, "many"))
    text = "; ".join(f"{n:,} rows: {m.megabytes:.0f} MB, {m.seconds:.0f} s" for n, m in ((FEW, few), (MANY, many)))
    is_flat = report(text, many.megabytes <= NOISE * few.megabytes)
    killed_at = kill_halfway(predict(MANY, "killed"))
    continued_at = json.loads(tunelathe(*predict(MANY, "killed")).output)["steps"][-1]["metrics"]["continued_at"]
    is_same = (folder / "killed.csv").read_bytes() == (folder / "many.csv").read_bytes()
    text = f"killed at row {killed_at:,}, it continues at {continued_at:,} and gives the same file"
    return report(text, is_same and continued_at > 0) and is_flat


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(Path(scratch)) else "A target was missed.")
