import multiprocessing
import os

import pytest

from tunelathe.errors import InputError
from tunelathe.store.registry import find_version, read_log, update
from tunelathe.store.store import open_store
from tunelathe.store.version import Version


def promote(store, digest, alias="production"):
    return update(store, "m", lambda log: log.promotion(Version(folders={"model": digest}), alias, "why"))[1]


def roll_back(store):
    return update(store, "m", lambda log: log.rollback("production", "why"))[1].version


def promote_three(url, number, barrier):
    store = open_store(url)
    barrier.wait()
    for turn in range(3):
        promote(store, f"{number}-{turn}")


def test_eight_processes_promoting_at_once_lose_nothing(store_url):
    spawn = multiprocessing.get_context("spawn")
    barrier = spawn.Barrier(8)
    processes = [spawn.Process(target=promote_three, args=(store_url, number, barrier)) for number in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()

    log = read_log(open_store(store_url), "m")
    assert [process.exitcode for process in processes] == [os.EX_OK] * 8
    assert sorted(version.digest for version in log.versions.values()) == [
        f"{n}-{t}" for n in range(8) for t in range(3)
    ]
    assert [(change.replaced, change.version) for change in log.changes] == [(n or None, n + 1) for n in range(24)]


def test_promoting_the_same_again_changes_nothing():
    store = open_store()
    assert promote(store, "a").version == 1
    assert promote(store, "a") is None
    assert promote(store, "a", "staging").version == 1
    assert len(read_log(store, "m").versions) == 1


def test_rolling_back_walks_back_through_what_the_alias_held():
    store = open_store()
    for digest in "abc":
        promote(store, digest)
    assert roll_back(store) == 2
    promote(store, "d")
    assert [roll_back(store), roll_back(store)] == [2, 1]
    with pytest.raises(InputError, match="no earlier version"):
        roll_back(store)
    assert [find_version(store, f"m@{label}")[1].digest for label in ("production", "latest", "v3", "2")] == list(
        "adcb"
    )
    with pytest.raises(InputError, match="write production, latest"):
        find_version(store, "m@prod")
