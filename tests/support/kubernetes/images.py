"""What each image would give a container. Its programs are those of this machine."""

import re
import string
from collections import defaultdict
from dataclasses import dataclass, field

from tests.support import needs

_POSTGRES = """
echo "$POSTGRES_PASSWORD" > /tmp/password
initdb --username "$POSTGRES_USER" --pwfile /tmp/password --auth-host scram-sha-256 --no-sync
echo 'host all all all scram-sha-256' >> "$PGDATA/pg_hba.conf"
echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
exec postgres -h '*' -k /tmp -F
"""


@dataclass
class Image:
    user: int = 0
    folder: str = "/"
    environment: dict = field(default_factory=dict)
    command: tuple = ()


def image(name, **base):
    """`base` has the variables of the image that it is built on."""
    name = name.partition(":")[0]
    if name == "postgres":
        return Image(command=("sh", "-ec", _POSTGRES))
    if name == "prefecthq/prefect":
        return Image(folder="/opt/prefect")
    dockerfile = needs.ROOT / "infra" / "docker" / f"{name.removeprefix('tunelathe-')}.Dockerfile"
    instructions = re.findall(r"^([A-Z]+) (.*)", dockerfile.read_text().replace("\\\n", ""), re.MULTILINE)
    environment = {}
    for pairs in (arguments for word, arguments in instructions if word == "ENV"):
        known = defaultdict(str, base | environment)
        for key, _, value in (pair.partition("=") for pair in pairs.split()):
            environment[key] = string.Template(value).substitute(known)
    last = dict(instructions)
    return Image(int(last.get("USER", 0)), last.get("WORKDIR", "/"), environment)
