import gzip
import hashlib
import json
import os
import tarfile
import zipfile

import pytest

from tests.support.data import read, scratch, settings
from tests.support.projects import cli, write_jsonl
from tests.support.web import web_server
from tunelathe.data.fetch import files_of, gather, pin_data
from tunelathe.errors import InputError
from tunelathe.site.access import Access
from tunelathe.work.base import Context

COMMIT = "c" * 40


def line(answer):
    return json.dumps({"prompt": "p", "response": answer}).encode() + b"\n"


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "tree"
    for name in ("rows/b.jsonl", "rows/a.jsonl", "rows/.ipynb_checkpoints/a.jsonl", "rows/README.md"):
        write_jsonl(root / name, [{"prompt": "p", "response": name[5]}])
    (root / "c.jsonl.gz").write_bytes(gzip.compress(line("c")))
    with zipfile.ZipFile(root / "z.zip", "w") as bundle:
        bundle.writestr("__MACOSX/._z.jsonl", "junk")
        bundle.writestr("in/z.jsonl.gz", gzip.compress(line("z")))
    with tarfile.open(root / "t.tar.xz", "w:xz") as tar:
        tar.add(root / "rows", "rows")
    write_jsonl(root / "odd.json", [{"talk": [{"who": "me", "said": "p"}, {"who": "it", "said": "e"}]}])
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "it"}
    entry = {"file_name": "odd.json", "formatting": "sharegpt", "columns": {"messages": "talk"}, "tags": tags}
    (root / "dataset_info.json").write_text(json.dumps({"odd": entry | {"num_samples": 3}}))
    return root


@pytest.mark.parametrize("on_s3", [False, True])
def test_folders_globs_archives_and_entries(tree, on_s3, request):
    root = request.getfixturevalue("bucket") if on_s3 else tree
    if on_s3:
        client = request.getfixturevalue("s3_server").client()
        for path in filter(os.path.isfile, tree.rglob("*")):
            client.upload_file(str(path), root[5:], str(path.relative_to(tree)))
    expected = {"rows": "ab", "r*/b.*": "b", "**/*.jsonl": "ab", "c.jsonl.gz": "c", "z.zip": "z", "t.tar.xz": "ab"}
    for name, answers in (expected | {"dataset_info.json#odd": "e"}).items():
        assert "".join(texts[1] for texts in read(f"{root}/{name}").texts) == answers
    assert "README.md" in read(f"{root}/rows").notices
    assert read(f"{root}/dataset_info.json#odd").report["train_rows"] == 3


def test_files_of_names_the_info_and_its_file(tree):
    assert files_of(settings(f"{tree}/dataset_info.json#odd").train[0]) == [
        tree / "dataset_info.json",
        tree / "odd.json",
    ]


def test_archives_stay_inside_their_folder_and_limit(tmp_path, tree, monkeypatch):
    with zipfile.ZipFile(tmp_path / "out.zip", "w") as bundle:
        bundle.writestr("../out.jsonl", line("x"))
    with pytest.raises(InputError, match="outside its folder"):
        read(tmp_path / "out.zip")
    monkeypatch.setenv("TUNELATHE_MAX_UNPACKED_GB", "1e-8")
    for name in ("c.jsonl.gz", "z.zip", "t.tar.xz"):
        with pytest.raises(InputError, match="unpacks to more than"):
            read(tree / name)


def test_links_and_entries_cannot_leave_what_is_allowed(tree):
    access = Access(trusted=[], sources=[str(tree / "rows")])
    assert len(read(tree / "rows", access=access).rows) == 2
    (tree / "rows/dataset_info.json").write_text(json.dumps({"x": {"file_name": "../odd.json"}}))
    (tree / "rows/link.json").symlink_to(tree / "odd.json")
    for source in (f"{tree}/rows", f"{tree}/rows/dataset_info.json#x", "hf://corp/set"):
        with pytest.raises(InputError, match="does not let"):
            read(source, access=access)


def test_python_rows_run_only_where_allowed_and_are_pinned_by_result(tmp_path):
    script, allowed = tmp_path / "make.py", Access(code=True)
    script.write_text("def rows():\n    print('noise')\n    yield {'prompt': open('in').read(), 'response': 7}\n")
    with pytest.raises(InputError, match="is code"):
        read(script)
    (tmp_path / "in").write_text("one")
    assert read(script, access=allowed).texts == [["one", "7"]]
    pins = pin_data(settings(script), allowed, [])
    with pytest.raises(InputError, match="is code"):
        gather(pins, Context(scratch()))
    (tmp_path / "in").write_text("two")
    assert pin_data(settings(script), allowed, []).identity() != pins.identity()


def test_the_hugging_face_hub(tmp_path):
    card = "---\nconfigs:\n- config_name: en\n  data_files:\n  - {split: train, path: a.jsonl}\n"
    card += "  - {split: extra, path: b.jsonl}\ndataset_info:\n  config_name: en\n  features:\n"
    card += "  - {name: response, dtype: {class_label: {names: [good, bad]}}}\n---\n"
    files = {"README.md": card.encode(), "a.jsonl": line("007"), "b.jsonl": line("b" * 1000) * 20_000}
    listing = [{"type": "file", "path": name, "size": len(body), "oid": "0" * 40} for name, body in files.items()]

    def route(request):
        if request.headers["Authorization"] != "Bearer hf_hush":
            return 401, {}, b""
        asked = request.rfile.read(int(request.headers["Content-Length"] or 0)).decode()
        if "/paths-info/" in request.path:
            return 200, {}, json.dumps([file for file in listing if file["path"] in asked]).encode()
        info = {"id": "corp/set", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return request.path.startswith("/api/") and (
            200,
            {},
            json.dumps(listing if "/tree/" in request.path else info).encode(),
        )

    with web_server() as hub:
        hub.route, hub.headers = route, {"X-Repo-Commit": COMMIT}
        hub.files = {f"/datasets/corp/set/resolve/{COMMIT}/{name}": body for name, body in files.items()}
        environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": "hf_hush"}

        def show(*keys, **more):
            sets = [f"--set={key}" for key in ("subset=en", *keys)]
            done = cli("data", "hf://corp/set", "--json", *sets, env=os.environ | environment | more)
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)

        whole = show()
        assert [row["messages"][1]["content"] for row in whole["rows"]] == ["007"]
        assert "names the classes of 'response'" in whole["notices"][0]
        streamed = show("split=extra", "streaming=true", "max_samples=3")["rows"]
        assert [(row["source"], row["line"]) for row in streamed] == [("b.jsonl", n) for n in (1, 2, 3)]
        assert hub.sent < len(files["b.jsonl"]) / 4
        hub.requests.clear()
        assert "last known commit" in show(HF_HUB_OFFLINE="1")["notices"][0]
        assert not hub.requests


def test_modelscope(tmp_path):
    body = line("1.50")
    listed = [{"Path": "train.jsonl", "Type": "blob", "Size": len(body), "Sha256": hashlib.sha256(body).hexdigest()}]
    with web_server() as hub:
        hub.files["/api/v1/datasets/corp/set/repo/tree"] = json.dumps({"Code": 200, "Data": {"Files": listed}}).encode()
        hub.files["/api/v1/datasets/corp/set/repo"] = body
        places = {"MODELSCOPE_CACHE": str(tmp_path / "cache"), "MODELSCOPE_HOME": str(tmp_path / "ms")}
        alone = {"MODELSCOPE_ENDPOINT": hub.url, "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false"}
        done = cli("data", "ms://corp/set", "--json", env=os.environ | places | alone)
    assert json.loads(done.stdout)["rows"][0]["messages"][1]["content"] == "1.50"
