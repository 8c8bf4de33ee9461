"""Takes the rows that a Python file's `rows()` yields. It runs in a process of its own, which it may treat freely."""

import runpy
import subprocess
import sys
from pathlib import Path

from tunelathe.errors import InputError


def run_script(script: Path, target: Path) -> None:
    command = [sys.executable, "-P", "-m", __name__, str(script.absolute()), str(target.absolute())]
    done = subprocess.run(command, cwd=script.parent, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode or not target.exists():
        last = done.stderr.decode(errors="replace").strip().splitlines()[-1:] or ["it ended early"]
        raise InputError(f"{script.name} failed ({last[0]}). It must define rows(), which yields dicts.")


if __name__ == "__main__":
    from tunelathe.data.readers.json_rows import save_rows
    from tunelathe.files import replacing

    sys.path.insert(0, str(Path(sys.argv[1]).parent))
    with replacing(Path(sys.argv[2])) as partial:
        save_rows(enumerate(runpy.run_path(sys.argv[1])["rows"](), 1), partial)
