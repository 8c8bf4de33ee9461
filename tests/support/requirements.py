"""Python as it would be with only some packages installed."""

import importlib.metadata
import re
import sys

from packaging.utils import canonicalize_name

from tests.support.needs import ROOT

_SITE = """
import sys

sys.modules.update(dict.fromkeys({absent}))
"""


def only_those_of(requirements, folder):
    """The variables under which a process, and each that it starts, can import only a requirements file's packages."""
    listed = {"tunelathe", *re.findall(r"^[\w.-]+", requirements.read_text(), re.MULTILINE)}
    packages = importlib.metadata.packages_distributions().items()
    absent = {module for module, names in packages if listed.isdisjoint(map(canonicalize_name, names))}
    absent -= sys.stdlib_module_names
    assert {"torch", "transformers", "prefect", "pyarrow"} <= absent
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(_SITE.format(absent=sorted(absent)))
    return {"PYTHONPATH": f"{folder}:{ROOT}"}
