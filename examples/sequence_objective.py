"""A custom objective: the log-likelihood with equal weight for every sequence.

Next-token training weights every target equally, so long documents dominate. Here each document
or conversation counts once. The objective needs no change for any layout.

python examples/sequence_objective.py TEXT_FILE
"""

import sys

import shardwright


class SequenceWeightedLikelihood(shardwright.TokenObjective):
    def count_terms(self, rows):
        target_counts = rows.sum_by_sequence(rows.targets >= 0)
        return int((target_counts > 0).sum())

    def compute_loss(self, output, batch):
        rows = batch.rows
        log_prob_sums = rows.sum_by_sequence(output.compute_log_probs(rows.targets))
        target_counts = rows.sum_by_sequence(rows.targets >= 0)
        target_counts = target_counts.to(log_prob_sums.device, non_blocking=True)
        return shardwright.LossOutput(-(log_prob_sums / target_counts.clamp(min=1)).sum())


if __name__ == "__main__":
    result = shardwright.train(
        objective=SequenceWeightedLikelihood(),
        model={"source": "tiny"},
        data={"train": sys.argv[1], "seq_len": 128, "separator": "\n\n"},
        train={"steps": 50, "global_batch": 8},
        parallel={"ranks": 2, "tp": 2},
        run={"dir": "runs/sequence-objective"},
    )
    print(f"Mean loss of a sequence: {result.loss:.3f}")
