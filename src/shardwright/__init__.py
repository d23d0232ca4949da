"""Shardwright trains language models on any number of ranks, with the result of one device."""

import importlib
from typing import TYPE_CHECKING, Any

from shardwright.api.commands import evaluate, export, train, verify
from shardwright.api.custom_training import Session, fit, gather, load, start
from shardwright.api.planning import make_plan
from shardwright.api.preparation import PrepareResult, prepare
from shardwright.api.probing import probe
from shardwright.api.reporting import report
from shardwright.api.submission import SubmitResult, submit
from shardwright.errors import InputError, RunError
from shardwright.job.results import EvalResult, TrainResult, VerifyResult
from shardwright.settings.schema import Settings

if TYPE_CHECKING:
    from shardwright.objectives.base import LossOutput
    from shardwright.objectives.token import TokenObjective

# These import torch, so they are imported on first use.
_LAZY_NAMES = {
    "LossOutput": "shardwright.objectives.base",
    "TokenObjective": "shardwright.objectives.token",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_NAMES[name]), name)


__all__ = [
    "EvalResult",
    "InputError",
    "LossOutput",
    "PrepareResult",
    "RunError",
    "Session",
    "Settings",
    "SubmitResult",
    "TokenObjective",
    "TrainResult",
    "VerifyResult",
    "evaluate",
    "export",
    "fit",
    "gather",
    "load",
    "make_plan",
    "prepare",
    "probe",
    "report",
    "start",
    "submit",
    "train",
    "verify",
]
