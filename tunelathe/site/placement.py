"""Chooses the pool for a step by its labels."""

from collections.abc import Iterable

from tunelathe.errors import InputError
from tunelathe.site.machine import Place, this_machine
from tunelathe.site.model import Site


def place(site: Site, labels: Iterable[str], what: str, *, gpu: str | None = None) -> Place:
    """Of the pools that have every label, the one with the fewest, which keeps special machines free.

    A step that needs no label stays in the parent flow, and so does every step of a site without pools.
    """
    needed = set(labels)
    if not (needed and site.pools):
        return Place(machine=this_machine(site.tools))
    fitting = [name for name, pool in site.pools.items() if needed <= set(pool.labels) and gpu in (None, pool.gpu)]
    if not fitting:
        same_gpu = f" and the {gpu} that builds it" if gpu else ""
        raise InputError(
            f"{what} needs a pool with the labels {', '.join(sorted(needed))}{same_gpu}, and the site has none. "
            f"Change the labels, or add such a pool. {describe_pools(site)}"
        )
    name = min(fitting, key=lambda name: len(site.pools[name].labels))
    return Place(pool=name, machine=site.pools[name].machine, labels=site.pools[name].labels)


def describe_pools(site: Site) -> str:
    pools = (f"{name} ({', '.join(pool.labels) or 'no labels'})" for name, pool in site.pools.items())
    return f"Its pools are: {'; '.join(pools)}."
