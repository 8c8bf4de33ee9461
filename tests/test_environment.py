import pytest
from transformers.integrations import hub_kernels

from tunelathe.environment import configure_libraries


@pytest.mark.parametrize(("value", "fetched"), [(None, False), ("YES", True)])
def test_transformers_fetches_kernels_only_when_the_user_allows_it(value, fetched, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS")
    if value:
        monkeypatch.setenv("USE_HUB_KERNELS", value)
    configure_libraries()
    assert hub_kernels._kernels_enabled() is fetched
