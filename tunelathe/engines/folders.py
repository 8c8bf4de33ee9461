"""Every built engine carries the tokenizer that training used, byte for byte."""

from pathlib import Path

from tunelathe.files import link_or_copy
from tunelathe.models.folder import TOKENIZER_FILES

TOKENIZER_FOLDER = "tokenizer"


def copy_tokenizer(model: Path, target: Path) -> None:
    """Copy the tokenizer over any that is there: tools save one again, and may change how it splits text."""
    target.mkdir(exist_ok=True)
    for name in TOKENIZER_FILES:
        (target / name).unlink(missing_ok=True)
        if (model / name).exists():
            link_or_copy(model / name, target / name)


def tokenizer_folder(built: Path) -> Path:
    """Where an engine's tokenizer is: in a subfolder if the engine has a config.json of its own."""
    return built / TOKENIZER_FOLDER if (built / TOKENIZER_FOLDER).is_dir() else built
