"""What some tests need from outside. Without it they skip, except in CI, where they fail."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")


def program(name):
    return shutil.which(name) or missing(f"{name} on PATH")


def shared_data(name):
    """A public data file, read in place from shared/data beside the repository."""
    path = ROOT.parent / "shared" / "data" / name
    return path if path.exists() else missing(f"../shared/data/{name}")


def hub_file(name, repository="HuggingFaceTB/SmolLM2-135M-Instruct"):
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except OSError:
        return missing(f"{repository} from the Hugging Face Hub")
