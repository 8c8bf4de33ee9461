"""Asking for a version of a run that has no tuned model."""

import pytest

from tunelathe.errors import InputError
from tunelathe.pipeline.records import RunRecord
from tunelathe.registry.versions import version_of


@pytest.mark.parametrize(
    ("status", "cause"), [("running", "is still running"), ("failed", "ended before it had a tuned model")]
)
def test_the_error_tells_a_running_run_from_an_ended_one(status, cause):
    with pytest.raises(InputError, match=cause):
        version_of(RunRecord(run="1", name="tickets", status=status))
