"""What S3's faults cost, with each injected by a proxy in front of a real server."""

import asyncio
import hashlib
import json
import random
import re
import shlex
from collections import Counter
from types import SimpleNamespace

import boto3
import pytest
import s3fs
import torch

from tests.support.faulty_s3 import faulty_s3
from tests.support.projects import command
from tests.support.serving import eventually
from tests.support.training import examples_for, flat_weights, inputs_for, train
from tunelathe.errors import InputError, TransientError
from tunelathe.serve.metrics import Metrics
from tunelathe.serve.request_log import Entry, RequestLog
from tunelathe.store import multipart, s3_client
from tunelathe.store.checkpoints import StoredCheckpoints
from tunelathe.store.s3 import S3Storage
from tunelathe.store.sources import fetch_file, pin_files
from tunelathe.store.store import open_store

PART = 5 * 2**20  # the least that S3 takes
LARGE = random.Random(0).randbytes(2 * PART + 7)


@pytest.fixture
def proxy(bucket, s3_server, monkeypatch):
    """The proxy, with a clock that only pauses move. They are listed in `pauses`, and each calls `on_pause`."""

    def sleep(seconds):
        proxy.pauses.append(seconds)
        proxy.on_pause()

    with faulty_s3(s3_server) as proxy:
        proxy.pauses, proxy.on_pause = [], lambda: None
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setattr(s3_client, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: sum(proxy.pauses)))
        monkeypatch.setattr(multipart, "PART_BYTES", PART)
        for config in s3_client._CONFIGS.values():  # botocore's own repeats sleep in earnest
            monkeypatch.setitem(config, "retries", {"mode": "standard", "total_max_attempts": 1})
        yield proxy


@pytest.fixture
def renew(proxy, tmp_path, monkeypatch):
    """Moves the credentials to a file, and returns what rewrites it. The old ones then bear the token 'old'."""
    path = tmp_path / "credentials"
    lines = [f"{name.lower()} = {proxy.login[name]}\n" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    path.write_text("".join(["[default]\n", *lines, "aws_session_token = old\n"]))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return lambda: path.write_text("".join(["[default]\n", *lines]))


def large_file(tmp_path):
    (tmp_path / "large").write_bytes(LARGE)
    return tmp_path / "large"


@pytest.mark.parametrize(("status", "code"), [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")], ids=["S3", "MinIO"])
def test_credentials_that_expire_in_mid_upload_cost_no_part(proxy, renew, bucket, tmp_path, status, code):
    stored = Counter()

    def expire_at_the_last_part(request):
        part = re.search(r"partNumber=(\d)", request.path)
        if request.headers["X-Amz-Security-Token"]:
            if part and part[1] == "3":
                return request.refuse(status, code)
            request.drop_header("X-Amz-Security-Token")
        return stored.update(part.groups() if part else ())

    proxy.fault, proxy.on_pause = expire_at_the_last_part, renew
    storage = open_store(bucket).storage

    storage.upload(large_file(tmp_path), "large")

    assert (stored, len(proxy.pauses)) == ({"1": 1, "2": 1, "3": 1}, 1)
    assert storage.read("large") == LARGE


def test_expiry_is_recognised_in_an_answer_without_a_body(proxy, renew, bucket):
    proxy.fault = lambda request: request.headers["X-Amz-Security-Token"] and request.refuse(400, "ExpiredToken")
    proxy.on_pause = renew

    assert not S3Storage(bucket).exists("absent")
    assert len(proxy.pauses) == 1


@pytest.mark.parametrize("failure", ["exit 1", "stale"])
def test_a_failed_renewal_is_tried_again(proxy, renew, bucket, tmp_path, monkeypatch, failure):
    def prints(expiry):
        key, secret = proxy.login["AWS_ACCESS_KEY_ID"], proxy.login["AWS_SECRET_ACCESS_KEY"]
        login = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret, "Expiration": f"{expiry}-01-01T00:00:00Z"}
        return f"echo {shlex.quote(json.dumps(login))}"

    script = tmp_path / "login.sh"
    script.write_text(prints(2000) if failure == "stale" else failure)
    (tmp_path / "credentials").write_text(f"[default]\ncredential_process = sh {script}\n")
    proxy.on_pause = lambda: script.write_text(prints(2999))
    storage = S3Storage(bucket)

    storage.write("result", b"kept")

    assert (storage.read("result"), len(proxy.pauses)) == (b"kept", 1)


def test_expired_variables_are_named_at_once_and_left_to_the_steps_retry(proxy, bucket):
    storage = open_store(bucket).storage
    proxy.fault = lambda request: request.refuse(400, "ExpiredToken")

    with pytest.raises(TransientError, match=r"have expired\. Renew them") as caught:
        storage.write("result", b"")
    done = command("runs", "--store", bucket)

    assert not isinstance(caught.value, InputError)
    assert (done.returncode, "have expired" in done.stderr, proxy.pauses) == (2, True, [])


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "RequestTimeTooSkewed", "Set the clock"),
        (503, "SlowDown", "SlowDown"),
        (409, "ConditionalRequestConflict", "Try again"),
    ],
)
def test_what_may_pass_is_waited_for(proxy, bucket, monkeypatch, status, code, message):
    monkeypatch.setattr(s3_client, "_PAUSE_SECONDS", 30)
    proxy.fault = lambda request: request.refuse(status, code)

    with pytest.raises(TransientError, match=message) as caught:
        S3Storage(bucket).write("result", b"")

    assert (sum(proxy.pauses), isinstance(caught.value, InputError)) == (90, False)


@pytest.mark.parametrize(
    ("status", "code"), [(400, "InvalidRequest"), (400, "KMS.DisabledException"), (405, "MethodNotAllowed"), (501, "X")]
)
def test_a_permanent_error_is_not_waited_for(proxy, bucket, status, code):
    proxy.fault = lambda request: request.refuse(status, code)

    with pytest.raises(InputError, match=rf"{code}: Injected\). Check") as caught:
        S3Storage(bucket).write("result", b"")

    assert (proxy.pauses, isinstance(caught.value, TransientError)) == ([], False)


@pytest.mark.parametrize("size", [PART, len(LARGE)], ids=["one part", "three parts"])
def test_a_reset_download_continues_where_it_was(proxy, bucket, tmp_path, size):
    storage, starts = S3Storage(bucket), []
    storage.write("large", LARGE[:size])

    def reset_twice_in_the_first_part(request):
        if request.command == "GET":
            starts.append(int(re.search(r"\d+", request.headers["Range"] or "0")[0]))
            if starts[-1] < PART and sum(start < PART for start in starts) <= 2:
                request.cut_after(2**20)

    proxy.fault = reset_twice_in_the_first_part
    storage.download("large", tmp_path / "copy")

    assert (tmp_path / "copy").read_bytes() == LARGE[:size]
    first, second, third, *others = sorted(starts)
    assert 0 == first < second < third <= 2 * 2**20
    assert others == list(range(PART, size, PART))


def test_a_source_that_is_replaced_in_mid_download_is_never_spliced(proxy, bucket, s3_server, tmp_path):
    S3Storage(bucket).write("rows", LARGE[:PART])
    (pinned,), gets = pin_files(f"{bucket}/rows", list).values(), []

    def replace_after_a_reset(request):
        if request.command == "GET":
            gets.append(request)
            if len(gets) == 1:
                request.cut_after(2**20)
            elif len(gets) == 2:
                s3_server.client().put_object(Bucket=bucket.removeprefix("s3://"), Key="rows", Body=LARGE[-PART:])

    proxy.fault = replace_after_a_reset
    with pytest.raises(InputError, match="changed after the run began"):
        fetch_file(pinned, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == LARGE[-PART:]


def test_a_completion_whose_answer_is_lost_still_stores_the_file(proxy, bucket, tmp_path):
    def lose_the_answer(request):
        if request.command == "POST" and "uploadId" in request.path and not proxy.pauses:
            request.forward()
            request.refuse(502, "BadGateway")

    proxy.fault, storage = lose_the_answer, S3Storage(bucket)
    storage.upload(large_file(tmp_path), "large")

    assert (storage.read("large") == LARGE, len(proxy.pauses)) == (True, 1)


def test_a_checkpoint_that_cannot_be_stored_costs_no_training(proxy, bucket, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_client, "_PAUSE_SECONDS", 90)
    inputs, settings = inputs_for(tmp_path, tiny_model, examples_for("sft")), {"batch_size": 1, "max_steps": 5}
    store, notices = open_store(bucket), []
    proxy.fault = lambda request: "/000000000002-" in request.path and request.refuse(500, "InternalError")
    context = {"checkpoints": StoredCheckpoints(store, "key", notices), "notices": notices}

    _, folder = train(inputs, context, checkpoint_steps=2, **settings)

    (notice,) = notices
    assert re.match("The checkpoint of step 2 could not be stored.*InternalError", notice)
    assert {int(name[:12]) for name in store.storage.names("checkpoints/key")} == {4}
    assert torch.equal(flat_weights(folder), flat_weights(train(inputs, **settings)[1]))


@pytest.mark.parametrize(("verb", "server"), [("run", "ignores"), ("import", "ignores"), ("import", "rejects")])
def test_a_server_without_conditional_writes_is_refused_before_any_work(
    proxy, bucket, project, tiny_model, verb, server
):
    def fault(request):
        if request.headers["If-None-Match"]:
            request.drop_header("If-None-Match") if server == "ignores" else request.refuse(501, "NotImplemented")

    proxy.fault = fault

    done = command(verb, *([project.recipe] if verb == "run" else [tiny_model, "base"]), "--store", bucket)

    assert done.returncode == 2
    assert re.search(r"does not honour conditional writes \(If-None-Match\).*Upgrade the server", done.stderr)
    assert "Google Cloud Storage cannot be a store" in done.stderr
    assert all("/leases/" in path for method, path, _ in proxy.requests if method in ("PUT", "POST"))
    assert (S3Storage(bucket).objects("", deep=True), proxy.pauses) == ({}, [])


def test_a_gc_that_removes_the_probe_does_not_condemn_the_server(proxy, bucket, s3_server):
    puts = []

    def collect_once(request):
        puts.extend([request.path] * (request.command == "PUT"))
        if request.command == "PUT" and len(puts) == 2:
            _, name, key = request.path.split("/", 2)
            s3_server.client().delete_object(Bucket=name, Key=key)

    proxy.fault = collect_once
    S3Storage(bucket).check_writable()
    assert len(puts) == 3


def test_the_files_of_a_source_share_one_client(bucket, tmp_path, monkeypatch):
    storage, made, make = S3Storage(bucket), [], s3fs.S3FileSystem
    files = {f"{number}.jsonl": b"x" * number for number in range(5)}
    for name, content in files.items():
        storage.write(f"data/{name}", content)
    pinned = pin_files(f"{bucket}/data", list)
    monkeypatch.setattr(s3fs, "S3FileSystem", lambda **options: made.append(options) or make(**options))

    for name, file in pinned.items():
        fetch_file(file, tmp_path / name)

    assert ({name: (tmp_path / name).read_bytes() for name in files}, made) == (files, [])


@pytest.mark.parametrize(
    "refusal",
    [
        (400, "XAmzContentSHA256Mismatch"),
        (403, "SignatureDoesNotMatch"),
        (400, "InvalidArgument", "Unsupported header 'x-amz-sdk-checksum-algorithm' received for this API call."),
    ],
    ids=lambda refusal: refusal[1],
)
def test_a_server_that_knows_no_checksums_gets_signed_bodies_instead(proxy, bucket, tmp_path, refusal):
    is_signed = []

    def refuse_checksums(request):
        if request.headers["x-amz-sdk-checksum-algorithm"]:
            request.refuse(*refusal)
        elif request.command == "PUT":
            is_signed.append(request.headers["X-Amz-Content-SHA256"] == hashlib.sha256(request.body).hexdigest())

    proxy.fault = refuse_checksums
    storage = S3Storage(bucket)

    storage.upload(large_file(tmp_path), "large")

    assert storage.read("large") == LARGE
    assert (set(is_signed), proxy.pauses) == ({True}, [])


def test_a_signature_that_is_wrong_without_a_checksum_too_blames_the_keys(proxy, bucket):
    proxy.fault = lambda request: request.refuse(403, "SignatureDoesNotMatch")

    with pytest.raises(InputError, match="Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY"):
        S3Storage(bucket).write("result", b"")

    assert proxy.pauses == []


def test_an_error_names_the_server_that_a_profile_chose(proxy, bucket, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(f"[default]\nendpoint_url = {proxy.url}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert boto3.Session().client("s3").meta.endpoint_url == proxy.url  # before anything is sent
    proxy.fault = lambda request: request.refuse(403, "AccessDenied")

    with pytest.raises(InputError, match=rf"^127\.0\.0\.1:{proxy.server_port} refused access"):
        S3Storage(bucket).read("result")


def test_a_request_log_writes_no_name_twice(proxy, bucket, monkeypatch):
    """A bucket with versioning would keep and bill each write."""
    monkeypatch.setattr("tunelathe.serve.request_log.FLUSH_SECONDS", 0.01)

    def written():
        return [path for method, path, _ in proxy.requests if method == "PUT"]

    with RequestLog(bucket, Metrics()) as log:
        for _ in range(3):
            before = len(written())
            entry = Entry(log, Metrics(), "chatcmpl", "model", {})
            asyncio.run(entry.write({}))
            log.add_feedback({"id": entry.id})
            eventually(lambda before=before: len(written()) == before + 2)

    assert len(written()) == len(set(written())) == 7
