"""infra/iam-policy.json on MinIO: it is enough for every command, and each of its actions is needed."""

import contextlib
import json

import boto3
import pytest

from tests.support import needs
from tests.support.projects import document, flip_a_byte, rows, steps
from tunelathe.errors import InputError
from tunelathe.store import multipart
from tunelathe.store.blobs import blob_name
from tunelathe.store.sources import fetch_file, pin_files
from tunelathe.store.store import open_store

POLICY = (needs.ROOT / "infra" / "iam-policy.json").read_text()
GRANTS = [(each["Sid"], action) for each in json.loads(POLICY)["Statement"] for action in each["Action"]]
STORE, DATA = "s3://my-store-bucket/tunelathe", "s3://my-data-bucket/data"
pytestmark = pytest.mark.xdist_group("iam")
ROWS = "".join(json.dumps(row) + "\n" for row in rows(range(10, 14))).encode()


@pytest.fixture(scope="module")
def owner(s3_server):
    """A client that may do anything, once it has made the policy's buckets."""
    if not s3_server.checks_credentials:
        pytest.skip("moto enforces no policy")
    client = s3_server.client()
    for name in ("my-store-bucket", "my-data-bucket"):
        with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
            client.create_bucket(Bucket=name)
    for key in ("data/set/train.jsonl", "private/train.jsonl"):
        client.put_object(Bucket="my-data-bucket", Key=key, Body=ROWS)
    yield client
    # MinIO would list these in other tests' buckets too.
    for upload in client.list_multipart_uploads(Bucket="my-store-bucket").get("Uploads", []):
        client.abort_multipart_upload(Bucket="my-store-bucket", Key=upload["Key"], UploadId=upload["UploadId"])


@pytest.fixture(scope="module")
def tokens(s3_server):
    key, secret, url = (
        s3_server.environment[f"AWS_{n}"] for n in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "ENDPOINT_URL")
    )
    return boto3.client("sts", "us-east-1", endpoint_url=url, aws_access_key_id=key, aws_secret_access_key=secret)


@pytest.fixture
def log_in(owner, tokens, s3_server, monkeypatch):
    """Sets the AWS_* variables to a user who has only the given policy."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)

    def with_policy(policy):
        login = tokens.assume_role(RoleArn="arn:minio:iam:::role/any", RoleSessionName="test", Policy=policy)
        for name, key in (("ACCESS_KEY_ID", "AccessKeyId"), ("SECRET_ACCESS_KEY", "SecretAccessKey")):
            monkeypatch.setenv(f"AWS_{name}", login["Credentials"][key])
        monkeypatch.setenv("AWS_SESSION_TOKEN", login["Credentials"]["SessionToken"])

    return with_policy


def without(sid, action):
    policy = json.loads(POLICY)
    next(each for each in policy["Statement"] if each["Sid"] == sid)["Action"].remove(action)
    return json.dumps(policy | {"Statement": [each for each in policy["Statement"] if each["Action"]]})


def use_every_action(owner, tmp_path):
    """Reads a folder of data, stores it, and collects an abandoned upload."""
    owner.create_multipart_upload(Bucket="my-store-bucket", Key="tunelathe/blobs/ab/abandoned")
    (file,) = pin_files(f"{DATA}/set", list).values()
    fetch_file(file, tmp_path / "rows")
    storage = open_store(STORE).storage
    storage.upload(tmp_path / "rows", "blobs/ab/rows")
    for upload in storage.unfinished():
        upload.discard()


def test_the_policy_is_enough_to_run_promote_verify_and_collect(log_in, owner, project, local_runner, monkeypatch):
    log_in(POLICY)
    monkeypatch.setenv("TUNELATHE_STORE", STORE)
    owner.create_multipart_upload(Bucket="my-store-bucket", Key="tunelathe/blobs/ab/abandoned")

    result = project.run({"train.epochs": 1, "data.train": f"{DATA}/set", "data.eval": None, "data.holdout": 0})
    document("promote", result["run"])
    store = open_store()
    flip_a_byte(store, blob_name(steps(result)["tokens"]["outputs"]["train"]))
    repaired = document("verify", "--repair")
    collected = document("gc", "--keep", 0, "--yes")

    assert repaired["ok"] and repaired["damaged"]
    assert {"abandoned uploads", "damaged files"} <= {item["kind"] for item in collected["items"]}
    assert document("verify")["ok"]
    assert store.storage.names("registry/kinds")


def test_the_policy_allows_large_files_and_globs_and_nothing_beside_its_prefixes(log_in, owner, tmp_path):
    log_in(POLICY)
    use_every_action(owner, tmp_path)
    (tmp_path / "large").write_bytes(bytes(multipart.PART_BYTES + 1))
    storage = open_store(STORE).storage

    storage.upload(tmp_path / "large", "large")

    assert storage.stat("large")[1] == multipart.PART_BYTES + 1
    assert [file.location for file in pin_files(f"{DATA}/s*/*.jsonl", list).values()] == [f"{DATA}/set/train.jsonl"]
    with pytest.raises(InputError, match="that these credentials may read"):
        pin_files("s3://my-data-bucket/private/train.jsonl", list)
    for elsewhere in ("s3://my-store-bucket/other", DATA):
        with pytest.raises(InputError, match="refused access"):
            open_store(elsewhere).storage.check_writable()


@pytest.mark.parametrize(("sid", "action"), GRANTS)
def test_each_action_is_needed_and_its_absence_is_named(log_in, owner, tmp_path, sid, action):
    log_in(without(sid, action))
    with pytest.raises(InputError, match=rf"{action}\b"):
        use_every_action(owner, tmp_path)


def test_one_object_is_read_without_permission_to_list(log_in, tmp_path):
    log_in(without("SourceListing", "s3:ListBucket"))

    fetch_file(pin_files(f"{DATA}/set/train.jsonl", list)["train.jsonl"], tmp_path / "rows")

    assert (tmp_path / "rows").read_bytes() == ROWS
    with pytest.raises(InputError, match=r"nothing at .*mistyped.* Check the address"):
        pin_files(f"{DATA}/set/mistyped.jsonl", list)
