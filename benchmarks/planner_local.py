"""The planner's predictions, compared with real runs on two CPU ranks.

python benchmarks/planner_local.py measure calibration|validation RUNS.json [JOB_COUNT]
python benchmarks/planner_local.py score RUNS.json [--rows]

Each job runs under the planner's choice, the layouts that are likely to be fastest, ZeRO-3, and
random layouts. Each run is the real training loop on its own ranks. A shared machine's speed drifts
within seconds by more than the errors being measured. A job's runs therefore execute one step each
in round-robin order, with a probe after every second step, and each step is predicted from the
probes before and after it.
"""

import collections
import contextlib
import json
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from planner_large import build_gpt_config
from workloads import Workload, build_llama_config, build_mixtral_config, write_inputs

import shardwright
from shardwright.plan.estimate import IDLE_BYTES, USABLE_MEMORY_FRACTION
from shardwright.plan.report import format_layout
from shardwright.settings.load import load_settings

ROUND_COUNT = 7  # The first round is warm-up.
LAYOUT_COUNT = 6
# A job is a model config, the sequence length, and the number of sequences per rank.
JOBS = {
    "calibration": [
        (build_llama_config(5, 320, 864, 10, 2, 7168), 128, 4),
        (build_llama_config(3, 224, 640, 4, 2, 9216, tied=True), 768, 1),
        (build_mixtral_config(12, 2, 3, 256, 448, 4, 2, 8192), 192, 2),
        (build_gpt_config(4, 320, 8, 10000), 192, 2),
        (build_llama_config(2, 704, 1920, 8, 8, 4096), 128, 2),
        (build_llama_config(8, 128, 384, 4, 4, 2048), 192, 4),
        (build_llama_config(2, 256, 1024, 4, 2, 32000), 128, 2),
        (build_llama_config(3, 576, 1536, 6, 2, 5120, tied=True), 160, 2),
        (build_llama_config(2, 256, 768, 4, 4, 2048), 1536, 1),
        (build_mixtral_config(8, 2, 2, 384, 640, 6, 2, 4096), 128, 4),
        (build_llama_config(6, 256, 704, 8, 2, 10240, tied=True), 128, 4),
        (build_llama_config(4, 448, 1216, 8, 4, 6144), 256, 1),
        (build_gpt_config(3, 448, 7, 6000), 128, 4),
        (build_llama_config(4, 384, 1024, 6, 2, 12288), 192, 2),
        (build_llama_config(3, 320, 896, 4, 2, 4096, tied=True), 512, 1),
        (build_llama_config(2, 512, 1408, 8, 2, 16000), 96, 4),
    ],
    "validation": [
        (build_llama_config(5, 288, 800, 6, 2, 6400), 144, 4),
        (build_llama_config(3, 416, 1120, 4, 4, 7680, tied=True), 224, 2),
        (build_llama_config(2, 640, 1664, 10, 2, 3584), 112, 2),
        (build_llama_config(4, 192, 576, 6, 2, 5632, tied=True), 896, 1),
        (build_mixtral_config(6, 2, 3, 288, 512, 6, 2, 5376), 208, 2),
        (build_gpt_config(5, 288, 6, 8960), 176, 2),
        (build_llama_config(9, 160, 448, 4, 2, 3328), 272, 2),
        (build_llama_config(3, 352, 960, 8, 4, 20480, tied=True), 80, 4),
    ],
}
IDLE_JOB = (build_llama_config(1, 8, 8, 2, 2, 16), 8, 1)
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble", "dualpipe")
PARALLEL_OPTIONS = [
    *({"zero": zero} for zero in range(4)),
    {"tp": 2},
    *({"cp": 2, "cp_method": method} for method in ("ring", "ulysses")),
    *({"pp": 2, "schedule": schedule} for schedule in SCHEDULES),
]
# Imports take seconds, so ranks are forked from a process that has done only those.
FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(["shardwright.training.tasks", "torch._dynamo", "__main__"])


def write_job_inputs(job, directory, step_count=ROUND_COUNT + 1):
    settings = write_inputs(Workload(*job, 1), directory, 2, step_count)
    return settings | {"train.compile": "off", "train.precision": "fp32"}


def average_probes(probes):
    """Return the content of a cluster file with the mean times of `probes`."""
    bandwidths, latencies = zip(*(probe["local"] for probe in probes), strict=True)
    matmul_rates = [probe["matmul"]["fp32"] for probe in probes]
    return probes[0] | {
        "matmul": {"fp32": statistics.harmonic_mean(matmul_rates)},
        "bandwidth": statistics.harmonic_mean([probe["bandwidth"] for probe in probes]),
        "local": [statistics.harmonic_mean(bandwidths), statistics.mean(latencies)],
    }


def plan_job(job, layout, probes=()):
    """Return the best layout for a long run, for which the planner considers every layout."""
    with tempfile.TemporaryDirectory() as directory:
        settings = write_job_inputs(job, Path(directory), 0) | {"train.steps": 1000} | layout
        if probes:
            settings["cluster.file"] = Path(directory, "cluster.json")
            settings["cluster.file"].write_text(json.dumps(average_probes(probes)))
        return shardwright.make_plan(settings).layouts[0]


def sample_layouts(job, seed):
    """Return `LAYOUT_COUNT` distinct layouts, starting with the planner's choice."""
    config, _, sequences_per_rank = job
    rng = random.Random(seed)
    likely_options = [{"zero": 1}, {"tp": 2}]
    random_options = list(PARALLEL_OPTIONS)
    if config["model_type"] == "mixtral":
        likely_options.append({"ep": 2})
        random_options += [{"ep": 2}] * 3
    layouts = [plan_job(job, {}).settings]
    while len(layouts) < LAYOUT_COUNT:
        parallel = {"tp": 1, "cp": 1, "pp": 1, "ep": 1, "zero": 1}
        if likely_options:
            parallel |= likely_options.pop(0)
            micro_batch = sequences_per_rank * parallel["tp"]
            recompute = "none"
        else:
            has_zero_3 = any(layout["parallel.zero"] == 3 for layout in layouts)
            parallel |= rng.choice(random_options) if has_zero_3 else {"zero": 3}
            micro_batch = rng.choice([size for size in (1, 2, 4) if size <= sequences_per_rank])
            recompute = rng.choice(["none", "none", "selective", "full"])
        requested = {f"parallel.{name}": value for name, value in parallel.items()}
        requested |= {"train.micro_batch": micro_batch, "train.recompute": recompute}
        layout = plan_job(job, requested).settings
        if layout not in layouts:
            layouts.append(layout)
    return layouts


def run_rank(job, rank, rendezvous, pipe):
    """Train `job`, or probe repeatedly if it is None.

    Before each step, and after each probe, the rank sends a report and waits for a reply.
    """
    from shardwright.diagnostics import probe
    from shardwright.launch.worker import open_unsupervised_channel, run_task
    from shardwright.parallel.world import join_world
    from shardwright.runtime.memory import get_peak_memory
    from shardwright.training.engine import TrainingEngine

    run_step = TrainingEngine.run_step

    def run_step_when_resumed(engine, *arguments, **options):
        pipe.send(get_peak_memory(engine.world.device))
        pipe.recv()
        return run_step(engine, *arguments, **options)

    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    TrainingEngine.run_step = run_step_when_resumed
    probe._MEASUREMENT_SECONDS = 0.02
    if job:
        with open_unsupervised_channel(handles_stop_signals=False) as channel:
            run_task("train", job, rendezvous, channel)
    with join_world(shardwright.Settings().train, rendezvous) as world:
        while True:
            pipe.send(probe.probe_hardware(world).rates.model_dump())
            pipe.recv()


class RankPair:
    """Two rank processes that are suspended between steps, because idle ranks also use CPU time."""

    def __init__(self, exit_stack, settings=None):
        from shardwright.job.preparation import prepare_training

        directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        job = None
        if settings:
            job = prepare_training(load_settings(settings, {"run.dir": directory}))
        self.pipes = []
        self.processes = []
        for rank in range(2):
            parent_pipe, child_pipe = FORK_CONTEXT.Pipe()
            arguments = job, rank, f"file://{directory}/rendezvous", child_pipe
            process = FORK_CONTEXT.Process(target=run_rank, args=arguments)
            process.start()
            exit_stack.callback(process.kill)
            self.pipes.append(parent_pipe)
            self.processes.append(process)
            child_pipe.close()
        self._receive_and_suspend()

    def _receive_and_suspend(self):
        reports = [pipe.recv() for pipe in self.pipes]
        for process in self.processes:
            os.kill(process.pid, signal.SIGSTOP)
        return reports

    def run_once(self):
        """Run one step or probe. Return its seconds, and each rank's report."""
        start = time.perf_counter()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            os.kill(process.pid, signal.SIGCONT)
            pipe.send(None)
        reports = self._receive_and_suspend()
        return time.perf_counter() - start, reports


def run_round_robin(job, runs):
    """Measure `runs`, and return the probes that were taken between their steps.

    Each run gains "peak" in bytes, and "steps" as pairs of seconds and the previous probe's index.
    """
    with contextlib.ExitStack() as exit_stack:
        directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        settings = write_job_inputs(job, directory)
        active_runs = [(run, RankPair(exit_stack, settings | run["layout"])) for run in runs]
        probe_ranks = RankPair(exit_stack)
        probes = []

        def record_probe():
            _, reports = probe_ranks.run_once()
            probes.append(reports[0])

        for _, ranks in active_runs:
            ranks.run_once()
        for index, (run, ranks) in enumerate(active_runs * (ROUND_COUNT - 1)):
            if index % 2 == 0:
                record_probe()
            seconds, peak_bytes = ranks.run_once()
            run.setdefault("steps", []).append((seconds, len(probes) - 1))
            run["peak"] = max(peak_bytes)
        record_probe()
        return probes


def measure_jobs(suite, path, job_count=None):
    """Append to the file at `path` the jobs of `suite` that it lacks, or `job_count` of them."""
    path = Path(path)
    if not path.exists():
        idle_run = {"layout": {}}
        run_round_robin(IDLE_JOB, [idle_run])
        path.write_text(json.dumps({"idle": idle_run["peak"], "jobs": []}))
    record = json.loads(path.read_text())
    remaining_jobs = list(enumerate(JOBS[suite]))[len(record["jobs"]) :]
    if job_count is not None:
        remaining_jobs = remaining_jobs[: int(job_count)]
    for index, job in remaining_jobs:
        runs = [{"layout": layout} for layout in sample_layouts(job, f"{suite} {index}")]
        record["jobs"].append((job, runs, run_round_robin(job, runs)))
        path.write_text(json.dumps(record))


def score_predictions(path, show_rows=False):
    record = json.loads(Path(path).read_text())
    errors_by_name = collections.defaultdict(list)
    false_fit_count = 0
    for job, runs, probes in record["jobs"]:
        median_seconds = [statistics.median(seconds for seconds, _ in run["steps"]) for run in runs]
        for run, run_seconds in zip(runs, median_seconds, strict=True):
            layout = run["layout"]
            step_ratios = [
                plan_job(job, layout, probes[index : index + 2]).step_seconds / seconds
                for seconds, index in run["steps"]
            ]
            time_error = statistics.median(step_ratios) - 1
            prediction = plan_job(job, layout, probes)
            measured_bytes = run["peak"] - record["idle"]
            predicted_bytes = prediction.peak_memory_bytes - IDLE_BYTES["cpu"]
            memory_error = predicted_bytes / measured_bytes - 1
            errors_by_name["time"].append(time_error)
            overall_time_error = prediction.step_seconds / run_seconds - 1
            errors_by_name["time, by all of a job's probes"].append(overall_time_error)
            errors_by_name["memory"].append(memory_error)
            min_fitting_bytes = predicted_bytes / USABLE_MEMORY_FRACTION["cpu"]
            if measured_bytes > min_fitting_bytes:
                false_fit_count += 1
            if show_rows:
                print(
                    f"  {run_seconds:5.2f} s {time_error:+6.1%} {measured_bytes / 2**20:5.0f} MiB",
                    f"{memory_error:+6.1%} {format_layout(shardwright.Settings().replace(layout))}",
                )
        regret = median_seconds[0] / min(median_seconds) - 1
        print(f"chosen layout over the fastest of {len(runs)}: {regret:.1%}")
    for name, errors in errors_by_name.items():
        print(
            f"{name}, {len(errors)} runs: median error {statistics.median(map(abs, errors)):.1%},",
            f"bias {statistics.median(errors):+.1%},",
            f"from {min(errors):+.1%} to {max(errors):+.1%}",
        )
    print(f"predicted to fit but did not: {false_fit_count}")


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    {"measure": measure_jobs, "score": score_predictions}[command](*arguments)
