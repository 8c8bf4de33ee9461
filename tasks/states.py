"""Carries an error's class across Prefect, in the name of a failed state."""

from typing import Any

from prefect.client.schemas import State
from prefect.states import Failed

from tunelathe.errors import DamagedStoreError, InputError, TransientError, TunelatheError

_CLASSES: dict[str, type[TunelatheError]] = {
    "Unavailable": TransientError,
    "BadInput": InputError,
    "Damaged": DamagedStoreError,
    "Failed": TunelatheError,
}
FAILED_NAMES = tuple(_CLASSES)


def failed_state(error: TunelatheError) -> State[Any]:
    name = next(name for name, kind in _CLASSES.items() if isinstance(error, kind))
    return Failed(name=name, message=str(error))


def error_of(state: State[Any], what: str) -> TunelatheError:
    """Why a flow run that did not complete ended."""
    if state.is_crashed():
        return TransientError(f"{what} crashed: {state.message or 'its process died'}")
    if state.is_cancelled():
        return TunelatheError(f"{what} was cancelled.")
    return _CLASSES.get(state.name or "", TunelatheError)(state.message or f"{what} failed.")
