"""The step scheduler of local SGD.

Replicas run rounds of `sync.every` steps independently, and exchange weights by a `SyncStrategy`.
All of them stop at the same step only to validate, to save or to end.
"""

import dataclasses
import itertools
import time
import uuid

import torch
import torch.distributed as dist

from shardwright.checkpoint.manifest import WEIGHTS_SLOT
from shardwright.checkpoint.state import TrainingState, load_checkpoint
from shardwright.layout.hardware import count_cores
from shardwright.optim.loss_scaling import LossScale
from shardwright.runtime.control_channel import RESCALE_REQUEST, STOP_REQUEST
from shardwright.training import restore
from shardwright.training.callbacks.base import Metrics, TrainerState
from shardwright.training.callbacks.checkpointer import CHECKPOINT_DUE_FLAG
from shardwright.training.engine import StepResult
from shardwright.training.local_sgd.coordinator import RoundCoordinator
from shardwright.training.local_sgd.strategies import SYNC_STRATEGIES, Slots, SyncStrategy
from shardwright.training.step_scheduler import StepScheduler
from shardwright.training.trainer import Trainer

_SYNC_FLAGS = (STOP_REQUEST, RESCALE_REQUEST, CHECKPOINT_DUE_FLAG)


class LocalSgdScheduler(StepScheduler):
    """Schedules the steps when `parallel.sync` is `diloco`, `gossip` or `server`."""

    supports_rollback = False  # a replica cannot interrupt the others during a round

    def initialize_state(self, state: TrainerState, found: restore.FoundState) -> TrainingState:
        """Return this rank's tensors to save.

        The `weights` slot is the consensus, and the standard optimizer slots are those of replica
        0. Any other state of replica N is in slots that have the prefix `replica-N.`.
        """
        settings, model, optimizer = state.settings, state.engine.model, state.optimizer
        peers = state.engine.mesh.get_peer_group()
        if state.world.device.type == "cuda":  # the strategies compute on the CPU
            torch.set_num_threads(max(1, count_cores() // state.world.ranks_per_host))
        self._strategy = strategy = SYNC_STRATEGIES[settings.parallel.sync](model, settings, peers)
        shared_slots, replica_slots = strategy.get_slots()
        frozen_names = set(model.frozen_names)
        replica_slots[WEIGHTS_SLOT] = {
            shard: shard.local for shard in model.shards if shard.name not in frozen_names
        }
        if peers.rank() > 0:
            replica_slots |= optimizer.state
        replica_slots = {
            f"replica-{peers.rank()}.{slot}": tensors for slot, tensors in replica_slots.items()
        }
        self._load_slots(state, found, shared_slots, replica_slots)
        if peers.rank() > 0:
            return TrainingState(model, replica_slots)
        untrained = {shard: shard.local for shard in model.shards if not shard.is_trained}
        consensus = strategy.flat_weights.view_as_slot(strategy.consensus)
        shared_slots[WEIGHTS_SLOT] = consensus | untrained
        return TrainingState(model, shared_slots | optimizer.state | replica_slots)

    def _load_slots(
        self,
        state: TrainerState,
        found: restore.FoundState,
        shared_slots: Slots,
        replica_slots: Slots,
    ) -> None:
        """Load the strategy's state. In a branch or a resized run, replicas keep the consensus."""
        if found is None:
            return
        directory, manifest = found
        if manifest.settings.get("parallel.sync") != state.settings.parallel.sync:
            return
        peers = self._strategy.peers
        saved_count = manifest.settings["parallel.ranks"] // manifest.settings["sync.replica_ranks"]
        resumes_replicas = saved_count == peers.size() and state.job.is_resumed
        slots = shared_slots | replica_slots if resumes_replicas else shared_slots
        slots = {slot: tensors for slot, tensors in slots.items() if slot in manifest.slots}
        load_checkpoint(state.world, directory, manifest, TrainingState(state.engine.model, slots))
        if resumes_replicas and manifest.progress.replicas:
            update_count, missed_updates, loss_scale = manifest.progress.replicas[peers.rank()]
            state.optimizer.set_update_counts(update_count, missed_updates)
            if state.engine.loss_scale and loss_scale:
                state.engine.loss_scale = LossScale(*loss_scale)

    def run_steps(self, trainer: Trainer) -> None:
        _RoundRunner(trainer, self._strategy).run_rounds()


class _RoundRunner:
    """Runs one replica's work items, which `coordinator` defines, until the trainer has ended."""

    def __init__(self, trainer: Trainer, strategy: SyncStrategy) -> None:
        self._trainer = trainer
        self._strategy = strategy
        self._state = state = trainer.state
        self._replica_world = state.replica_world
        self._replica_count = strategy.peers.size()
        key_prefix = state.world.run_on_rank_zero(lambda: uuid.uuid4().hex)
        store = dist.PrefixStore(key_prefix, state.world.store)
        self._coordinator = RoundCoordinator(store, self._replica_count)
        self._initial_step = state.progress.step
        self._initial_samples = state.progress.samples
        # Only rank 0 collects results and has metrics.
        self._collected_round_count = 0
        self._last_collection_time = time.perf_counter()
        self._unwritten_metrics: list[Metrics] = []

    def run_rounds(self) -> None:
        settings, coordinator = self._state.settings, self._coordinator
        uses_server = settings.parallel.sync == "server"
        reached_round = 0
        for iteration in itertools.count():
            if uses_server:  # a fast replica takes more work items
                round_index, partition = self._replica_world.run_on_rank_zero(
                    coordinator.claim_work
                )
            else:
                round_index, partition = iteration, self._strategy.peers.rank()
            # A replica must also synchronize before the rounds in which it has no work item.
            while reached_round < round_index:
                reached_round += 1
                if self._should_sync_before(reached_round):
                    self._synchronize_before(reached_round)
                if self._trainer.has_ended:
                    self._strategy.close()
                    return
            if uses_server:
                coordinator.wait_for_round(round_index - settings.sync.staleness - 1)
            self._run_work_item(round_index, partition)
            self._collect_metrics()
            # The round's last step may still get a validation loss.
            self._write_metrics(max_step=self._get_steps(round_index)[-1] - 1)

    def _get_steps(self, round_index: int) -> range:
        """Return a round's steps. The first round of an extended run may be a partial one."""
        settings = self._state.settings
        round_length = settings.sync.every
        start = (self._initial_step // round_length + round_index) * round_length
        stop = min(start + round_length, settings.train.last_step)
        return range(max(start, self._initial_step) + 1, stop + 1)

    def _set_progress(self, step: int) -> None:
        """Move to just after `step`, because a replica may repeat or omit rounds."""
        progress, schedule = self._state.progress, self._state.batch_schedule
        sample_count = schedule.count_samples(step) - schedule.count_samples(self._initial_step)
        progress.step = step
        progress.samples = self._initial_samples + sample_count

    def _run_work_item(self, round_index: int, partition: int) -> None:
        trainer, state = self._trainer, self._state
        results = []
        for step in self._get_steps(round_index):
            self._set_progress(step - 1)
            batch_size = state.batch_schedule.get_batch_size(step)
            start = batch_size * partition // self._replica_count
            stop = batch_size * (partition + 1) // self._replica_count
            batches = state.engine.prepare_batches(
                state.job.samples["train"], state.progress.samples + start, stop - start
            )
            trainer.start_step()
            result = trainer.execute_step(batches, prefetches=False)
            results.append(result)
            if rollback := trainer.check_step(result):
                trainer.roll_back(rollback)
            if trainer.has_diverged:
                trainer.finish_run()  # raises
            if any(state.flags[name] for name in _SYNC_FLAGS):
                self._coordinator.request_sync()
            self._strategy.handle_step_end(step)
        self._replica_world.run_on_rank_zero(
            lambda: self._coordinator.report_results(round_index, partition, results)
        )

    def _should_sync_before(self, round_index: int) -> bool:
        step = self._get_steps(round_index - 1)[-1]
        if (
            step == self._state.settings.train.last_step
            or self._trainer.evaluator.is_due(step)
            or self._trainer.checkpointer.is_checkpoint_step(step)
        ):
            return True
        return self._replica_world.run_on_rank_zero(
            lambda: self._coordinator.should_sync_before(round_index)
        )

    def _synchronize_before(self, round_index: int) -> None:
        """Bring all replicas to the end of the previous round, and run the end-of-step hooks."""
        trainer, state = self._trainer, self._state
        step = self._get_steps(round_index - 1)[-1]
        self._set_progress(step)
        self._strategy.update_consensus()
        self._gather_replica_state()
        self._coordinator.finish_sync()
        self._collect_metrics()
        metrics = self._unwritten_metrics[-1] if self._unwritten_metrics else {"step": step}
        if trainer.evaluator.is_due(step):
            with self._strategy.use_consensus_weights():
                trainer.add_metrics(metrics)
        else:
            trainer.add_metrics(metrics)
        self._write_metrics(max_step=step)
        if rollback := trainer.finish_step():
            trainer.roll_back(rollback)
        state.loss = state.world.run_on_rank_zero(lambda: state.loss)
        self._last_collection_time = time.perf_counter()

    def _gather_replica_state(self) -> None:
        """Reduce the flags and non-finite step counts, and record each replica's counters."""
        state = self._state
        loss_scale = state.engine.loss_scale and dataclasses.astuple(state.engine.loss_scale)
        local_counters = state.optimizer.update_count, state.optimizer.missed_updates, loss_scale
        local_flags = self._trainer.collect_flags()
        gathered = state.world.gather_objects(
            (local_flags, state.nonfinite_step_count, local_counters)
        )
        flags_by_rank, nonfinite_step_counts, counters_by_rank = zip(*gathered, strict=True)
        state.flags = {name: any(flags[name] for flags in flags_by_rank) for name in local_flags}
        state.nonfinite_step_count = max(nonfinite_step_counts)
        state.progress.replicas = list(counters_by_rank[:: state.settings.sync.replica_ranks])

    def _collect_metrics(self) -> None:
        """On rank 0, build the metrics of completed rounds. Their steps share the time equally."""
        if self._state.world.rank != 0:
            return
        completed_steps: list[tuple[int, StepResult]] = []
        while results := self._coordinator.collect_results(self._collected_round_count):
            steps = self._get_steps(self._collected_round_count)
            completed_steps += zip(steps, results, strict=True)
            self._collected_round_count += 1
        if not completed_steps:
            return
        now = time.perf_counter()
        step_seconds = (now - self._last_collection_time) / len(completed_steps)
        self._last_collection_time = now
        for step, result in completed_steps:
            metrics = self._trainer.metrics_logger.create_metrics(step, result, step_seconds)
            self._unwritten_metrics.append(metrics)

    def _write_metrics(self, max_step: int) -> None:
        while self._unwritten_metrics and self._unwritten_metrics[0]["step"] <= max_step:
            metrics = self._unwritten_metrics.pop(0)
            self._state.loss = metrics["loss"]
            self._trainer.write_metrics(metrics)
