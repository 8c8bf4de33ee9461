"""What the nodes of one training share through the store."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tunelathe.errors import TransientError
from tunelathe.store import gang
from tunelathe.store.checkpoints import StoredCheckpoints
from tunelathe.store.gang import Gang, gathering
from tunelathe.store.store import open_store
from tunelathe.work.base import Node

NODES = [Node(gang="one", rank=rank, count=3) for rank in range(3)]


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(gang, "_PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(gang, "_POLL_SECONDS", 0.02)
    return open_store()


def test_nodes_wait_for_one_that_is_queued_and_learn_the_first_one_s_address(store):
    with ThreadPoolExecutor() as threads, gathering(store, "one"):
        gangs = [Gang(store, node, "key", "run") for node in NODES]
        with gangs[0], gangs[1]:
            early = [threads.submit(gangs[rank].meet, f"host-{rank}", "start") for rank in (0, 1)]
            with pytest.raises(TimeoutError):
                early[0].result(1)
            with gangs[2]:
                assert {gangs[2].meet("host-2", "start"), *(each.result() for each in early)} == {"host-0"}


def test_a_node_gives_up_once_nobody_is_starting_the_others(store):
    with Gang(store, NODES[0], "key", "run") as first, pytest.raises(TransientError, match=r"Node 1 .* never started"):
        first.meet("host", "start")


def test_nodes_with_different_checkpoints_do_not_start(store):
    def meet(node):
        with Gang(store, node, "key", "run") as each, pytest.raises(TransientError) as raised:
            each.meet("host", f"checkpoint {node.rank // 2}")
        return str(raised.value)

    with ThreadPoolExecutor() as threads:
        assert "different checkpoints" in next(threads.map(meet, NODES))


def test_running_out_of_memory_is_remembered_within_a_run(store):
    for node in NODES[:2]:
        Gang(store, node, "key", "run").note_shrink(1)
    assert [Gang(store, NODES[2], "key", run).shrinks() for run in ("run", "another")] == [1, 0]
    StoredCheckpoints(store, "key", []).clear()
    assert not store.storage.walk("checkpoints")


def test_a_checkpoint_counts_only_when_every_node_has_stored_its_part(store, tmp_path):
    notices = []
    savers = [StoredCheckpoints(store, "key", notices, node=node) for node in NODES]
    for step in range(1, 9):
        for rank in (2, 1, 0) if step <= 4 else (1, 0):
            (folder := tmp_path / f"{step}-{rank}").mkdir()
            (folder / f"rows-{rank}").write_text(str(step))
            savers[rank].save(step, folder)

    assert StoredCheckpoints(store, "key", notices).load(tmp_path / "loaded")
    assert {path.name: path.read_text() for path in (tmp_path / "loaded").iterdir()} == {
        f"rows-{n}": "4" for n in range(3)
    }
    assert min(int(name[:12]) for name in store.storage.names("checkpoints/key")) == 3
    assert notices == []
