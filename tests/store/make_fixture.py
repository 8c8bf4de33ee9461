"""Makes the small store that every later release must open. Run it once for each new format, never over an old one.

python -m tests.store.make_fixture
"""

import getpass
import os
import platform
import shutil
import tarfile
from pathlib import Path

import tunelathe
from tests.support.models import save_tiny_model
from tests.support.projects import Project, command
from tunelathe.pipeline.deployed import publish
from tunelathe.site.model import Site
from tunelathe.store.store import FORMAT, open_store


def main():
    folder = Path("/tmp/kinds")  # its path ends up in the records
    folder.mkdir()
    os.environ["TUNELATHE_HOME"] = str(folder)
    getpass.getuser, platform.node = lambda: "operator", lambda: "example"
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "initializer_range": 0.3}
    settings = {"engines": [{"backend": "gguf"}], "benchmark": {"concurrency": 1}, "gate": {"margin": 0.3}}
    project = Project(folder, save_tiny_model(folder / "base", **sizes), **settings)
    for seed in (0, 1):
        assert project.run({"train.seed": seed})["gate"]["promoted"]
    assert command("rollback", "kinds").returncode == 0
    tunelathe.import_model(folder / "base", "base")
    publish(Site(deployments={"kinds": str(project.recipe)}), open_store())
    with tarfile.open(Path(__file__).with_name(f"format-{FORMAT}.tar.xz"), "x:xz") as archive:
        archive.add(
            folder / "store", "store", filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False)
        )
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
