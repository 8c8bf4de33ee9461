"""What each image would give a container. Its programs are those of this machine."""

import re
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


def image(name):
    name = name.partition(":")[0]
    if name == "postgres":
        return Image(command=("sh", "-ec", _POSTGRES))
    if name == "prefecthq/prefect":
        return Image(folder="/opt/prefect")
    dockerfile = needs.ROOT / "infra" / "docker" / f"{name.removeprefix('tunelathe-')}.Dockerfile"
    last = dict(re.findall(r"^([A-Z]+) (.*)", dockerfile.read_text().replace("\\\n", ""), re.MULTILINE))
    environment = dict(pair.split("=") for pair in last["ENV"].split())
    return Image(int(last.get("USER", 0)), last.get("WORKDIR", "/"), environment)
