import dataclasses
import json
import pickle
import random
import shutil
import struct
import tracemalloc

import gguf
import pytest
import torch
from safetensors.torch import load_file

from tests.support import needs
from tests.support.models import random_model
from tests.support.projects import cli, command, document
from tests.support.stages import run_stage
from tests.support.web import web_server
from tunelathe.backends.gguf.writer import write_gguf
from tunelathe.errors import InputError
from tunelathe.models.fetch import pin_model
from tunelathe.models.load import load_model
from tunelathe.models.skeleton.model import Skeleton
from tunelathe.models.skeleton.read import read_skeleton
from tunelathe.models.source import files_at
from tunelathe.recipe.model import Model
from tunelathe.work.base import Context


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """SmolLM2-135M-Instruct, with our Q8_0 file beside it."""
    folder = tmp_path_factory.mktemp("smol")
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(needs.hub_file(name))
    write_gguf(folder, folder / "model.gguf", "q8_0", Context(folder))
    return folder


@pytest.fixture(scope="module")
def tiny_files(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-gguf")
    write_gguf(tiny_model, folder / "model.gguf", "q8_0", Context(folder))
    return {
        "gguf": (folder / "model.gguf").read_bytes(),
        "safetensors": (tiny_model / "model.safetensors").read_bytes(),
    }


@pytest.mark.xdist_group("smol")
@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
def test_smollm2_is_read_from_s3_by_its_header_and_survives_json(smol, bucket, s3_server, name):
    s3_server.client().upload_file(str(smol / name), bucket.removeprefix("s3://"), name)
    file, ranges = files_at(f"{bucket}/{name}")[name], []

    def counted(start, length):
        ranges.append((start, len(content := file.read_range(start, length))))
        return content

    skeleton = read_skeleton({name: dataclasses.replace(file, read_range=counted)})

    assert skeleton.parameters == 134_515_008
    assert Skeleton.model_validate_json(skeleton.to_json()) == skeleton == read_skeleton(files_at(str(smol / name)))
    assert len(skeleton.to_json()) < 100_000
    moved = sum(length for _, length in ranges)
    tensors = {
        key: torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype), device="meta")
        for key, tensor in skeleton.tensors.items()
    }
    if name == "model.gguf":
        reader = gguf.GGUFReader(smol / name)
        assert reader.data_offset - 32 < moved <= reader.data_offset
        assert len(ranges) < 100
        assert {t.name: t.data.shape for t in reader.tensors} == {key: value.shape for key, value in tensors.items()}
        assert (skeleton.quantization, skeleton.tensors["token_embd.weight"].logical_shape) == ("Q8_0", (49152, 576))
    else:
        assert moved < 0.01 * file.size()
        real = load_file(smol / name)
        assert {key: (t.shape, t.dtype) for key, t in tensors.items()} == {
            k: (t.shape, t.dtype) for k, t in real.items()
        }


def test_shards_a_config_and_a_saved_skeleton_agree(tiny_model, tmp_path):
    random_model().save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    whole = document("inspect", tiny_model, "--save", tmp_path / "saved.json")
    for source in (tmp_path / "sharded", tiny_model / "config.json", tmp_path / "saved.json"):
        assert document("inspect", source)["tensors"] == whole["tensors"]
    assert f"parameters    {random_model().num_parameters():,}" in command("inspect", tiny_model).stdout

    next((tmp_path / "sharded").glob("model-00002*")).unlink()
    assert "lacks model-00002" in command("inspect", tmp_path / "sharded").stderr


@pytest.mark.parametrize("ranges", [True, False])
def test_the_hub_is_read_by_ranges(tiny_model, tmp_path, monkeypatch, ranges):
    commit, names = "a" * 40, [path.name for path in tiny_model.iterdir()]
    with web_server() as hub:
        listing = {"id": "o/m", "sha": commit, "siblings": [{"rfilename": name} for name in names]}
        hub.files = {f"/o/m/resolve/{commit}/{name}": (tiny_model / name).read_bytes() for name in names}
        hub.files["/api/models/o/m"], hub.headers, hub.ranges = (
            json.dumps(listing).encode(),
            {"X-Repo-Commit": commit},
            ranges,
        )
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        done = cli("inspect", "o/m", "--json")
    assert json.loads(done.stdout).get("tensors") == document("inspect", tiny_model)["tensors"], done.stderr
    assert not ranges or hub.sent < 0.05 * (tiny_model / "model.safetensors").stat().st_size


def patched(content, place, value):
    return content[:place] + struct.pack("<Q", value) + content[place + 8 :]


@pytest.mark.parametrize(
    ("kind", "spoil"),
    [
        ("safetensors", lambda content: content[:-1]),
        ("safetensors", lambda content: content[:100]),
        ("safetensors", lambda content: b""),
        ("safetensors", lambda content: patched(content, 0, 2**60)),
        ("safetensors", lambda content: content.replace(b"[320,64]", b"[999,64]")),
        ("safetensors", lambda content: b"version https://git-lfs.github.com/spec/v1\n"),
        ("gguf", lambda content: content[:-40]),
        ("gguf", lambda content: content[:1000]),
        ("gguf", lambda content: patched(content, 8, 2**60)),
        ("gguf", lambda content: patched(content, 16, 2**60)),
        ("gguf", lambda content: patched(content, 24, 2**40)),
        ("gguf", lambda content: patched(content, content.index(b"ggml.tokens") + 19, 2**40)),
    ],
)
def test_a_truncated_or_lying_header_is_refused_without_a_large_allocation(tiny_files, tmp_path, kind, spoil):
    (tmp_path / f"model.{kind}").write_bytes(spoil(tiny_files[kind]))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="is not a whole"):
            read_skeleton(files_at(str(tmp_path / f"model.{kind}")))
        assert tracemalloc.get_traced_memory()[1] < 5 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_any_changed_header_byte_gives_a_skeleton_or_a_message(tiny_files, tmp_path, kind):
    generator, path, refused = random.Random(0), tmp_path / f"model.{kind}", 0
    for _ in range(200):
        content = bytearray(tiny_files[kind])
        content[generator.randrange(9000 if kind == "gguf" else 2000)] = generator.randrange(256)
        path.write_bytes(content)
        try:
            assert read_skeleton(files_at(str(path))).to_json()
        except InputError:
            refused += 1
    assert refused > 20


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_an_old_pickled_model_loads_only_as_tensors(tiny_model, tmp_path):
    folder, model = shutil.copytree(tiny_model, tmp_path / "old"), random_model(tie_word_embeddings=True)
    model.config.save_pretrained(folder)
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")

    assert document("inspect", folder)["parameters"] == model.num_parameters()
    fetched = run_stage(pin_model(Model(source=str(folder)), []), {}, tmp_path)[0].outputs["weights"]
    ids = torch.tensor([[5, 6, 7]])
    assert not list(fetched.glob("*.bin"))
    assert torch.equal(load_model(fetched)(ids).logits, model(ids).logits)

    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Touches(tmp_path / "touched"), protocol=2))
    assert "not safe to load" in command("inspect", folder).stderr
    assert not (tmp_path / "touched").exists()
