import pytest

from tunelathe import hardware
from tunelathe.errors import InputError
from tunelathe.pipeline.execute import Request
from tunelathe.pipeline.handover import hand_over, take_over
from tunelathe.recipe.train import Train
from tunelathe.site.access import Access
from tunelathe.site.machine import Machine
from tunelathe.store.store import open_store
from tunelathe.work.kinds import Finetune


def request(**machine):
    access = Access(sources=["s3://corp/"], code=True, trusted=["rows.py"])
    work, inputs = Finetune(train=Train(epochs=3)), {"train": "0" * 64}
    return Request(work, inputs, True, Machine(**machine), access, {"report": "1" * 64}, "a-run")


@pytest.mark.parametrize(("declared", "fits"), [("A100", True), ("nvidia a100", True), ("A10", False), ("H100", False)])
def test_a_worker_takes_only_steps_keyed_for_its_gpu(declared, fits, monkeypatch):
    monkeypatch.setattr(hardware, "gpu", lambda: "NVIDIA A100-SXM4-80GB")
    store = open_store()
    digest = hand_over(request(gpu=declared), store)
    if fits:
        assert take_over(digest, store) == request(gpu=declared)
    else:
        with pytest.raises(InputError, match="its worker has NVIDIA A100"):
            take_over(digest, store)


def test_a_worker_of_another_release_refuses(monkeypatch):
    store = open_store()
    digest = hand_over(request(), store)
    monkeypatch.setattr(Finetune, "version", Finetune.version + 1)
    with pytest.raises(InputError, match="another release"):
        take_over(digest, store)


@pytest.mark.parametrize("digest", ["0" * 64, "../runs/x"])
def test_only_stored_requests_run(digest):
    with pytest.raises(InputError, match="no such request"):
        take_over(digest, open_store())
