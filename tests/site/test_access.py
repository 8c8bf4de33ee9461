import pytest

from tunelathe.errors import InputError
from tunelathe.site.access import Access

ACCESS = Access(sources=["s3://corp", "https://data.example/sets/", "hf://acme/"], code=True, trusted=["/own/rows.py"])


@pytest.mark.parametrize(
    "source", ["s3://corp/a/b.jsonl", "https://data.example/sets/x", "hf://acme/set", "/own/rows.py"]
)
def test_allowed(source):
    assert ACCESS.check(source) is None


@pytest.mark.parametrize(
    "source",
    [
        "s3://corp-secret/a",
        "s3://corp/../other/a",
        "https://data.example/sets/%2e%2e/admin",
        "https://data.example.org/sets/x",
        "hf://acme-labs/set",
        "/own/other.jsonl",
        "rows.jsonl",
    ],
)
def test_refused(source):
    with pytest.raises(InputError, match=r"allow\.sources"):
        ACCESS.check(source)


def test_an_allowed_folder_does_not_admit_links_out_of_it(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared" / "link").symlink_to(tmp_path / "private")
    access = Access(sources=[str(tmp_path / "shared")], trusted=[])
    access.check(str(tmp_path / "shared" / "rows.jsonl"))
    with pytest.raises(InputError):
        access.check(str(tmp_path / "shared" / "link"))


def test_code_needs_both_the_sites_leave_and_the_operators_recipe():
    ACCESS.check_code("/own/rows.py")
    with pytest.raises(InputError, match="arrives by API"):
        ACCESS.check_code("s3://corp/rows.py")
    with pytest.raises(InputError, match="code: true"):
        Access().check_code("rows.py")
