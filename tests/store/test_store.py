import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tunelathe.errors import DamagedStoreError, InputError, UnreachableError
from tunelathe.files import files_under, sha256
from tunelathe.process import free_port
from tunelathe.store import blobs as blobs_module
from tunelathe.store import multipart, s3, s3_client
from tunelathe.store.blobs import blob_name
from tunelathe.store.store import Manifest, open_store

FILES = {"a.txt": b"first", "deep/er/b.bin": bytes(range(256)) * 9, "empty": b"", "odd [1]*?.txt": b"first"}


def folder_of(path, files=FILES):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def contents(folder):
    return {name: path.read_bytes() for name, path in files_under(folder).items()}


def manifest(number=0):
    return Manifest(key="k", identity={}, outputs={}, metrics={"number": number}, tools={}, created="", seconds=0)


@pytest.fixture
def other_worker(store_url, tmp_path, monkeypatch):
    """Opens the same store with an empty cache."""

    def opened():
        monkeypatch.setenv("TUNELATHE_HOME", str(tmp_path / "other"))
        return open_store(store_url)

    return opened


def test_a_folder_comes_back_as_it_went_in(store_url, tmp_path, other_worker):
    files = FILES | {"large": b"x" * (40 * 2**20)}
    digest = open_store(store_url).blobs.put_folder(folder_of(tmp_path / "in", files))
    assert contents(other_worker().blobs.get_folder(digest, tmp_path / "out")) == files


def test_a_digest_depends_on_names_and_bytes_alone(store_url, tmp_path):
    blobs = open_store(store_url).blobs
    digest = blobs.put_folder(folder_of(tmp_path / "one", {"a": b"1"}))
    listing = f'{{"files":{{"a":{{"sha256":"{sha256(b"1")}","size":1}}}}}}'
    assert digest == sha256(listing.encode())
    assert digest != blobs.put_folder(folder_of(tmp_path / "two", {"b": b"1"}))


def test_a_changed_blob_is_refused_until_it_is_stored_again(store_url, tmp_path, other_worker):
    store = open_store(store_url)
    digest = store.blobs.put_folder(folder_of(tmp_path / "in"))
    content = FILES["deep/er/b.bin"]  # which only one file has, or else a second reader might find it gone
    store.storage.write(blob_name(sha256(content)), content[::-1])

    with pytest.raises(DamagedStoreError, match="does not match its SHA-256"):
        other_worker().blobs.get_folder(digest, tmp_path / "out")

    store.blobs.put_folder(folder_of(tmp_path / "again"))
    assert contents(other_worker().blobs.get_folder(digest, tmp_path / "mended")) == FILES


def test_large_weights_are_hashed_once_until_they_change_or_an_hour_passes(tmp_path, monkeypatch):
    hashed, file_sha256 = [], blobs_module.file_sha256
    monkeypatch.setattr(blobs_module, "file_sha256", lambda path: hashed.append(path) or file_sha256(path))
    blobs = open_store(tmp_path / "store").blobs
    digest = blobs.put_folder(folder_of(tmp_path / "in", {"large": b"x" * (40 * 2**20)}))
    for name in "abc":
        large = blobs.get_folder(digest, tmp_path / name) / "large"
    assert len(hashed) == 1

    with monkeypatch.context() as patch:
        patch.setattr(blobs_module, "_TRUSTED_SECONDS", 0)
        blobs.get_folder(digest, tmp_path / "later")
    assert len(hashed) == 2

    large.chmod(0o644)
    with large.open("r+b") as link:
        link.write(b"y")
    with pytest.raises(DamagedStoreError, match="does not match its SHA-256"):
        blobs.get_folder(digest, tmp_path / "damaged")


def test_a_damaged_cache_is_mended_from_the_bucket(bucket, tmp_path, home):
    blobs = open_store(bucket).blobs
    digest = blobs.put_folder(folder_of(tmp_path / "in"))
    cached = home / "cache" / blob_name(sha256(b"first"))
    cached.unlink()
    cached.write_bytes(b"firsT")
    assert contents(blobs.get_folder(digest, tmp_path / "out")) == FILES


def test_every_racer_adopts_the_winning_manifest(store_url):
    with ThreadPoolExecutor(8) as pool:
        adopted = list(pool.map(lambda number: open_store(store_url).commit(manifest(number)), range(8)))
    assert adopted == [open_store(store_url).manifest("k")] * 8


def test_another_workers_write_is_seen_at_once(store_url):
    mine, theirs = open_store(store_url), open_store(store_url)
    assert (mine.storage.names("steps"), mine.manifest("k")) == ([], None)
    theirs.commit(manifest())
    assert (mine.storage.names("steps"), mine.manifest("k")) == (["k.json"], manifest())


def test_newer_and_damaged_records_are_never_misread(store_url):
    store = open_store(store_url)
    store.storage.write("steps/k.json", json.dumps(manifest().model_dump() | {"format": 2}).encode())
    with pytest.raises(InputError, match="Upgrade tunelathe"):
        store.manifest("k")
    store.storage.write("steps/k.json", b'{"format": 1, "key')
    with pytest.raises(DamagedStoreError, match=r"steps/k\.json"):
        store.manifest("k")


def test_a_missing_bucket_is_named(bucket):
    with pytest.raises(InputError, match="'no-such-bucket' does not exist"):
        open_store("s3://no-such-bucket/store")


def test_wrong_credentials_are_named_but_not_shown(bucket, s3_server, monkeypatch):
    if not s3_server.checks_credentials:
        pytest.skip("moto accepts any credentials")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(InputError, match="AWS_SECRET_ACCESS_KEY") as caught:
        open_store(bucket)
    assert "not-the-secret" not in str(caught.value)


def test_an_unreachable_store_never_looks_empty(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setitem(s3_client._CONFIGS, "patient", s3_client._CONFIGS["quick"])
    monkeypatch.setattr(s3_client, "_OUTAGE_SECONDS", 0)
    storage = s3.S3Storage(bucket)
    for call in (storage.read, storage.exists, storage.names):
        with pytest.raises(UnreachableError):
            call("steps")


def test_a_store_of_a_newer_format_is_refused_before_anything_is_read(store_url):
    open_store(store_url).storage.write("tunelathe.json", b'{"format": 2}')
    with pytest.raises(InputError, match=r"store format 2.*Upgrade tunelathe"):
        open_store(store_url)


def test_a_changed_figure_in_a_record_is_noticed(store_url):
    store = open_store(store_url)
    store.commit(manifest(1234))
    store.storage.write(
        "steps/k.json", store.storage.read("steps/k.json").replace(b'"number": 1234', b'"number": 1235')
    )
    with pytest.raises(DamagedStoreError):
        store.manifest("k")


def test_a_blob_that_is_already_there_is_not_moved_again(bucket, tmp_path, monkeypatch):
    store = open_store(bucket)
    digest = store.blobs.put_folder(folder_of(tmp_path / "in"))
    for name in ("upload", "download"):
        monkeypatch.setattr(store.storage, name, lambda *_: pytest.fail("moved again"))

    assert store.blobs.put_folder(folder_of(tmp_path / "again")) == digest
    assert contents(store.blobs.get_folder(digest, tmp_path / "out")) == FILES


def test_a_file_sent_in_parts_arrives_whole(bucket, tmp_path):
    storage, content = open_store(bucket).storage, random.Random(0).randbytes(2 * multipart.PART_BYTES + 7)
    (tmp_path / "large").write_bytes(content)

    storage.upload(tmp_path / "large", "large")

    assert sha256(storage.read("large")) == sha256(content)
    assert storage.unfinished() == []


def test_an_upload_with_a_failed_part_is_abandoned_and_never_completed(tmp_path, monkeypatch):
    monkeypatch.setattr(multipart, "PART_BYTES", 2)
    (tmp_path / "large").write_bytes(b"abcde")
    operations = []

    def request(operation, **parameters):
        operations.append(operation)
        if parameters.get("Body") == b"cd":
            raise ConnectionError
        return {"UploadId": "u", "ETag": "e"}

    with pytest.raises(ConnectionError):
        multipart.upload_in_parts(request, tmp_path / "large")
    assert operations[-1] == "abort_multipart_upload"
    assert "complete_multipart_upload" not in operations
