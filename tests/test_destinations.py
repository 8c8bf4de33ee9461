from pathlib import Path

import pytest

from tunelathe.destinations import local_path
from tunelathe.errors import InputError


@pytest.mark.parametrize("spelt", [str, Path])
@pytest.mark.parametrize("address", ["s3://corp/out", "hf://corp/model", "HTTPS://corp.test/a.csv", "gs://corp"])
def test_an_address_is_refused_even_after_path_has_dropped_a_slash(address, spelt):
    with pytest.raises(InputError, match=f"{address.partition(':')[0]}:// is an address"):
        local_path(spelt(address))


def test_a_local_place_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert local_path("runs/12:30/out.csv") == tmp_path / "runs/12:30/out.csv"
    assert local_path("~/out") == tmp_path / "home/out"
    with pytest.raises(InputError, match="user who does not exist"):
        local_path("~nobody-at-all/out")
