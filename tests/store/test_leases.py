import subprocess
import sys
import threading
import time

import pytest

from tunelathe.store import leases
from tunelathe.store.leases import Holder, apart_from_gc, apart_from_writers, step_lock
from tunelathe.store.store import open_store


def test_a_step_has_one_holder_at_a_time(store_url):
    inside, most = [], []

    def hold():
        with step_lock(open_store(store_url), "k", [], lambda: None):
            inside.append(1)
            time.sleep(0.05)
            most.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=hold) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert most == [1] * 4


def test_a_holder_that_died_here_is_passed_at_once():
    dead, store = subprocess.Popen([sys.executable, "-c", ""]), open_store()
    dead.wait()
    store.write("leases/step.k.1", Holder(pid=dead.pid, expires=time.time() + 1000))
    with step_lock(store, "k", [], lambda: pytest.fail("waited")):
        assert list(leases.live_holders(store)) == ["step.k.2"]


def test_a_holder_elsewhere_is_waited_for_until_its_lease_ends():
    store, ends, waits = open_store(), time.time() + 2, []
    store.write("leases/step.k.1", Holder(space="another machine", expires=ends))
    with step_lock(store, "k", [], lambda: waits.append(1)):
        assert waits
        assert time.time() >= ends


@pytest.mark.parametrize(
    ("first", "second"), [(apart_from_gc, apart_from_writers), (apart_from_writers, apart_from_gc)]
)
def test_gc_and_writers_wait_for_each_other(store_url, first, second):
    entered = threading.Event()

    def enter():
        with second(open_store(store_url)):
            entered.set()

    with first(open_store(store_url)):
        (thread := threading.Thread(target=enter)).start()
        assert not entered.wait(1)
    thread.join()
    assert entered.is_set()
