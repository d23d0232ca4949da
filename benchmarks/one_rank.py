"""A training engine in this process's rank, for benchmarks that measure inside a step."""

import contextlib
import time

from shardwright.job.preparation import prepare_training
from shardwright.optim.optimizer import Optimizer
from shardwright.parallel.world import join_world
from shardwright.settings.load import load_settings
from shardwright.training.engine_factory import create_decoder_engine
from shardwright.training.layout_selection import select_layout


@contextlib.contextmanager
def open_engine(requested_settings, rendezvous_url):
    """Yield the engine, its optimizer, and a function that returns a step's result and seconds."""
    job = prepare_training(load_settings(requested_settings, {}))
    with join_world(job.settings.train, rendezvous_url) as world:
        settings = select_layout(world, job, 0)
        engine = create_decoder_engine(world, settings, job.model.config)
        engine.initialize_weights()
        optimizer = Optimizer(engine.model, settings)
        samples = job.samples["train"]

        def run_timed_step(step):
            batches = engine.prepare_batches(samples, step * settings.train.global_batch)
            world.barrier()
            start = time.perf_counter()
            wait_for_result = engine.run_step(optimizer, batches, step, settings.optim.lr)
            return wait_for_result(), time.perf_counter() - start

        yield engine, optimizer, run_timed_step
