"""Unpacks release 0.1 from git's history, as the peer of a benchmark."""

import io
import subprocess
import tarfile
from pathlib import Path

COMMIT = "286d625"


def unpack_release(folder: Path) -> dict[str, str]:
    """Returns the variables under which `python -m tunelathe` is that release."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=Path(__file__).parents[1], capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": str(folder), "PYTHONSAFEPATH": "1"}
