"""Next-token prediction: the mean cross-entropy of all targets in a step."""

from shardwright.model.batch import TokenBatch
from shardwright.model.output import ModelOutput
from shardwright.objectives.base import LossOutput
from shardwright.objectives.token import TokenObjective


class NextTokenObjective(TokenObjective):
    """The default objective of native models. It uses the fused cross-entropy."""

    uses_fused_loss = True

    def compute_loss(self, output: ModelOutput, batch: TokenBatch) -> LossOutput:
        return LossOutput(output.compute_cross_entropy())
