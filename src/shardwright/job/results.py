"""The results that `train`, `fit`, `evaluate` and `verify` return."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TrainResult:
    """The state of a run at the end of a training job.

    Attributes:
        run_dir: The run directory.
        step: The last completed step, including the steps of earlier jobs.
        finished: Whether `step` is `train.steps`.
        interrupted: Whether a signal ended the job early.
        loss: The training loss of the last step, or None if this job ran no step.
        valid_loss: The latest validation loss that this job measured, or None.
    """

    run_dir: Path
    step: int
    finished: bool
    interrupted: bool = False
    loss: float | None = None
    valid_loss: float | None = None


@dataclass(frozen=True)
class EvalResult:
    """The loss of a model on the validation data.

    Attributes:
        loss: The mean loss over all targets. For next-token prediction, it is in nats.
        perplexity: The exponential of `loss`.
        tokens: The number of targets that `loss` is the mean of.
    """

    loss: float
    perplexity: float
    tokens: int


@dataclass(frozen=True)
class VerifyResult:
    """The largest relative differences between a layout and a single process.

    Attributes:
        equal: Whether every difference is within `tolerance`.
        tolerance: The largest relative difference that counts as equal.
        weights: The difference in the weights, at the start and after each update.
        loss: The difference in the loss.
        grad_norm: The difference in the gradient norm.
        gradients: The difference in each gradient, by parameter name.
    """

    equal: bool
    tolerance: float
    weights: float
    loss: float
    grad_norm: float
    gradients: dict[str, float]
