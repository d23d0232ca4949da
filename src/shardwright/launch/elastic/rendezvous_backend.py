"""A backend for PyTorch's elastic rendezvous that keeps the state as JSON.

The rendezvous unpickles whatever its backend returns. This one returns only pickles that it has
just made in this process, from validated data.
"""

import pickle
from typing import Any

import torch.distributed as dist
from pydantic import AwareDatetime, BaseModel, ValidationError
from torch.distributed.elastic.rendezvous import RendezvousStateError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    RendezvousBackend,
    _NodeDesc,
    _RendezvousState,
)

_MAPPING_FIELDS = ("participants", "last_heartbeats")  # JSON has them as lists of pairs


class _StoredState(BaseModel, extra="forbid"):
    round: int
    complete: bool
    deadline: AwareDatetime | None
    closed: bool
    participants: list[tuple[_NodeDesc, int]]
    wait_list: set[_NodeDesc]
    redundancy_list: set[_NodeDesc]
    last_heartbeats: list[tuple[_NodeDesc, AwareDatetime]]


class JsonRendezvousBackend(RendezvousBackend):
    """Wraps `C10dRendezvousBackend`. An invalid stored state raises `RendezvousStateError`."""

    def __init__(self, store: dist.Store, run_id: str) -> None:
        self._backend = C10dRendezvousBackend(store, run_id)

    @property
    def name(self) -> str:
        return self._backend.name

    def get_state(self) -> tuple[bytes, Any] | None:
        if (response := self._backend.get_state()) is None:
            return None
        stored_json, token = response
        return _convert_to_pickle(stored_json), token

    def set_state(self, state: bytes, token: Any = None) -> tuple[bytes, Any, bool] | None:
        if (response := self._backend.set_state(_convert_to_json(state), token)) is None:
            return None
        stored_json, new_token, was_set = response
        return _convert_to_pickle(stored_json), new_token, was_set


def _convert_to_json(local_pickle: bytes) -> bytes:
    fields = vars(pickle.loads(local_pickle))
    pairs = {name: list(fields[name].items()) for name in _MAPPING_FIELDS}
    return _StoredState.model_validate(fields | pairs).model_dump_json().encode()


def _convert_to_pickle(stored_json: bytes) -> bytes:
    try:
        fields = dict(_StoredState.model_validate_json(stored_json))
    except ValidationError:
        raise RendezvousStateError("the rendezvous state in the store is not valid") from None
    state = _RendezvousState()
    vars(state).update(fields | {name: dict(fields[name]) for name in _MAPPING_FIELDS})
    return pickle.dumps(state)
