"""What Prefect Cloud limits and a server of one's own does not: how often it is asked, and how much it is sent."""

import math

from prefect.settings import get_current_settings


def is_cloud() -> bool:
    return get_current_settings().connected_to_cloud


def poll_seconds() -> float:
    """How long to wait before asking Prefect again. Cloud's smallest plan allows a whole account 250 calls a minute."""
    return 10 if is_cloud() else 1


def largest_artifact_bytes() -> float:
    """The most JSON that an artifact's data may take. Cloud refuses a request of over 5 MB."""
    return 4_000_000 if is_cloud() else math.inf
