"""A scan for a text that shares no code with `forget`, and a `forget` that is killed at a chosen write."""

import os
import signal
import subprocess
import sys
import tarfile
from array import array

from tunelathe.files import files_under
from tunelathe.store.store import open_storage


def everything_in(*places):
    """The content of each file in some folders and buckets, by its address."""
    found = {}
    for storage in (open_storage(str(place)) for place in places):
        names = [name.lstrip("/") for name in storage.walk("")] + [each.name for each in storage.unfinished()]
        found |= {f"{storage.url}/{name}": storage.read(name) or b"" for name in names}
    return found


def spellings(text, model=None):
    """A text's bytes, and those of its token ids as Arrow and JSON have them."""
    found = [text.encode()]
    if model:
        from tokenizers import Tokenizer

        ids = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text, add_special_tokens=False).ids
        inner = ids[1:]  # the first may be joined to a space
        assert len(inner) >= 4
        found += [array("i", inner).tobytes(), *(gap.join(map(str, inner)).encode() for gap in (",", ", "))]
    return found


def holders(wanted, *places):
    return sorted(name for name, content in everything_in(*places).items() if any(each in content for each in wanted))


def copy_store(folder, url):
    storage = open_storage(url)
    for name, path in files_under(folder).items():
        storage.write(name, path.read_bytes())


def unpacked_store(archive, folder):
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    return folder / "store"


def killed_forget(moment, *arguments):
    """Run `forget --yes` until it has made so many changes. Returns whether it was killed before its end."""
    command = [sys.executable, "-m", __name__, str(moment), "forget", "--yes", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode in (0, -signal.SIGKILL), done.stderr
    return bool(done.returncode)


if __name__ == "__main__":
    from tunelathe.cli.main import main
    from tunelathe.store.storage import LocalStorage

    left = [int(sys.argv.pop(1))]

    def fatal(real):
        def watched(self, *arguments):
            value = real(self, *arguments)
            if "leases/" not in str(arguments[0]):
                left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)
            return value

        return watched

    for owner in {LocalStorage, type(open_storage(os.environ["TUNELATHE_STORE"]))}:
        for name in ("write", "create", "delete", "upload", "_finish"):  # the last leaves a half-made file
            if hasattr(owner, name):
                setattr(owner, name, fatal(getattr(owner, name)))
    main()
