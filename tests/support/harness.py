"""Small models and datasets, and a runner for many test cases in one group of ranks."""

import contextlib
import importlib
import json
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch

PROJECT_ROOT = Path(__file__).parents[2]
VOCAB_SIZE = 101
BASE_CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,  # large enough for non-uniform attention weights
}
# Adam and clipping would both hide a gradient that is wrong by a constant factor.
PLAIN_SGD = {"optim.name": "sgd", "optim.lr": 0.1, "optim.clip": 0, "optim.schedule": "constant"}
# Ranks are forked from a server that has preloaded the slow imports.
_FORK_CONTEXT = multiprocessing.get_context("forkserver")
_FORK_CONTEXT.set_forkserver_preload(
    [
        "shardwright.training.tasks",
        "torch._inductor.compile_fx",
        "transformers.modeling_utils",
        "pytest",
    ]
)


def make_model(directory, **changes):
    """Save a random `transformers` model, with norms and biases that are not 1 and 0."""
    from transformers import AutoConfig, AutoModelForCausalLM

    directory.mkdir(parents=True, exist_ok=True)
    config = json.dumps({**BASE_CONFIG, **changes})
    (directory / "config.json").write_text(config)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(directory))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    (directory / "config.json").write_text(config)
    return directory


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def make_data(path, lengths, seed=0):
    """Write random documents of `lengths`, each with a different fraction of targets masked."""
    generator = np.random.default_rng(seed)
    records = []
    for length in lengths:
        ids = generator.integers(VOCAB_SIZE, size=length)
        labels = np.where(generator.random(length) < generator.random() * 0.9, -100, ids)
        records.append({"input_ids": ids.tolist(), "labels": labels.tolist()})
    return write_jsonl(path, records)


def read_metrics(run_directory):
    lines = Path(run_directory, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def read_checkpoint(checkpoint):
    """Return every tensor of `checkpoint` unsharded, reading it as docs/formats.md specifies."""
    from safetensors import safe_open

    shapes = json.loads(Path(checkpoint, "manifest.json").read_text())["shapes"]
    tensors = {}
    for path in Path(checkpoint).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for key, offset in json.loads(file.metadata()["offsets"]).items():
                unfilled = torch.full(shapes[key.partition("/")[2]], torch.nan)
                insert_slice(tensors.setdefault(key, unfilled), file.get_tensor(key), offset)
    return tensors


def insert_slice(tensor, values, offset):
    """Copy `values` into `tensor` at `offset`. Values that are already there must be identical."""
    bounds = zip(offset, values.shape, strict=True)
    region = tensor[tuple(slice(start, start + size) for start, size in bounds)]
    assert region.isnan().all() or torch.equal(region, values), "replicas of a parameter differ"
    region.copy_(values)


def assemble_tensors(slices_by_rank):
    """Return unsharded tensors from the slices that `run_training` records on each rank."""
    tensors = {}
    for slices in slices_by_rank:
        for (name, _), (shape, offset, values) in slices.items():
            insert_slice(tensors.setdefault(name, torch.full(shape, torch.nan)), values, offset)
    return tensors


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in actual if not torch.equal(actual[name], expected[name])] == []


def assert_rows_distinct(weights):
    """Assert that no two rows of the matrices in `weights` start with the same eight values."""
    rows = [
        tuple(row[:8].tolist()) for weight in weights.values() if weight.ndim == 2 for row in weight
    ]
    assert len(set(rows)) == len(rows)


def build_command(*args, flags=None):
    command = [sys.executable, "-m", "shardwright", *map(str, args)]
    for name, value in (flags or {}).items():
        command += [f"--{name}", str(value)]
    return command


def run_cli(*args, flags=None, **options):
    return subprocess.run(
        build_command(*args, flags=flags), capture_output=True, text=True, **options
    )


def prepare_job(settings):
    from shardwright.job.preparation import prepare_training
    from shardwright.settings.load import load_settings

    return prepare_training(load_settings(settings, {}))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def inject_code(directory, code):
    """Return an environment in which the fork server runs `code` at start-up."""
    lines = [
        "import os, time, torch",
        "from shardwright import files",
        "from shardwright.kernels import weight_gradients",
        "from shardwright.training import engine",
        *code.splitlines(),
    ]
    header = 'import sys\nif "shardwright.launch.elastic.fork_server" in sys.orig_argv:\n'
    (directory / "sitecustomize.py").write_text(header + "".join(f"    {line}\n" for line in lines))
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(directory), *sys.path])}


@contextlib.contextmanager
def open_control_channel(world, has_memory_directory=True, supervised=True):
    """Yield the control channel that a supervisor would pass to the ranks."""
    from shardwright.runtime.control_channel import ControlChannel

    with tempfile.TemporaryDirectory() as local_name:
        directory = Path(world.run_on_rank_zero(lambda: local_name) if supervised else local_name)
        (directory / "memory").mkdir(exist_ok=True)
        memory_directory = directory / "memory" if has_memory_directory else None
        yield ControlChannel(directory, memory_directory, supervised)
        world.barrier()


def _copy_slices(tensors_by_shard, prefix=""):
    return {
        (prefix + shard.name, shard.replica_index): (
            shard.shape,
            shard.offset,
            tensor.to("cpu", copy=True),
        )
        for shard, tensor in tensors_by_shard
    }


def _record_first_step(optimizer, model, loss_scale):
    gradients = _copy_slices((shard, shard.local_grad) for shard in optimizer.shards)
    for _, _, gradient in gradients.values():
        gradient /= loss_scale
    moments = {}
    for slot, tensors in optimizer.state.items():
        moments |= _copy_slices(tensors.items(), f"{slot}/")
    return {
        "initial": _copy_slices((shard, shard.local) for shard in optimizer.shards),
        "gradients": gradients,
        "moments": moments,
        "held": {
            name: (parameter.dtype, parameter.grad is not None)
            for stage in model.local_stages
            for name, parameter in stage.root.named_parameters()
        },
    }


def run_training(world, settings, channel=None, objective=None):
    """Run the real training loop on ranks that are already started.

    Returns `result` and, if a step ran, this rank's slices for `assemble_tensors`: the `initial`
    weights, `gradients` and optimizer `moments` before the first update, and the final `weights`.
    `held` has each module parameter's dtype, and whether it has a gradient.
    """
    from shardwright.job.custom_objective import set_objective
    from shardwright.optim.optimizer import Optimizer
    from shardwright.training import tasks

    records = {}
    original_step = Optimizer.step

    def step_and_record(optimizer, *args, **kwargs):
        if not records:
            model = constructor.call_args.args[1]
            records.update(_record_first_step(optimizer, model, loss_scale=args[4]))
        original_step(optimizer, *args, **kwargs)
        records["weights"] = _copy_slices((shard, shard.local) for shard in optimizer.shards)

    job = set_objective(prepare_job({"train.device": world.device.type, **settings}), objective)
    world.barrier()
    if channel:
        channel_context = contextlib.nullcontext(channel)
    else:
        channel_context = open_control_channel(world, has_memory_directory=False, supervised=False)
    with (
        mock.patch.object(
            Optimizer, "__init__", autospec=True, side_effect=Optimizer.__init__
        ) as constructor,
        mock.patch(
            "shardwright.training.callbacks.metrics_logger.measure_matmul_flops", return_value=1e11
        ),
        mock.patch.object(Optimizer, "step", step_and_record),
        channel_context as channel,
    ):
        try:
            return {"result": tasks.train(world, job, channel)} | records
        finally:  # after an error, a real rank would exit and so end its background save
            for thread in threading.enumerate():
                if thread.name == "save":
                    thread.join()


def train_as_one_unit(world, settings):
    """Train with the real threshold for small models, which `_run_rank` otherwise sets to 0."""
    with mock.patch("shardwright.layout.rules.SMALL_MODEL_PARAMETERS", 1 << 23):
        return run_training(world, settings)


def run_evaluation(world, settings):
    from shardwright.job.preparation import prepare_evaluation
    from shardwright.settings.load import load_settings
    from shardwright.training import tasks

    return tasks.evaluate(world, prepare_evaluation(load_settings(settings, {})))


def compute_logits(settings, reference_model):
    """Return the logits of one sequence from the native decoder and from `reference_model`."""
    from shardwright.checkpoint.hub_import import load_weights
    from shardwright.model.batch import TokenBatch, TokenRows
    from shardwright.model.native.decoder import build_unsharded_decoder
    from shardwright.parallel.shard import Shard

    job = prepare_job(settings)
    config = job.model.config
    cpu = torch.device("cpu")
    model = build_unsharded_decoder(config, job.settings).to_empty(device=cpu)
    shards = [
        Shard(name, tensor, tensor.shape, (0,) * tensor.ndim)
        for name, tensor in model.state_dict().items()
    ]
    shapes = {shard.name: tuple(shard.shape) for shard in shards}
    load_weights(job.weight_files, config, shapes, shards, {})

    hidden_states = []
    model.norm.register_forward_hook(lambda module, inputs, output: hidden_states.append(output))
    ids = torch.arange(3, 80, 2)[None]
    rows = TokenRows(ids, ids, torch.arange(ids.numel())[None], torch.tensor([ids.numel()]))
    with torch.no_grad():
        model(ids, TokenBatch(rows, config, model.hooks, cpu))
        logits = hidden_states[0] @ model.vocabulary_embeddings[-1].weight.T
        if soft_cap := config.logit_soft_cap:
            logits = soft_cap * (logits / soft_cap).tanh()
        return logits, reference_model(ids).logits[0]


class CaseResults(dict):
    """Each rank's result, by case. Reading a case that failed raises that case's own error."""

    def __init__(self):
        super().__init__()
        self.errors = {}

    def __missing__(self, case):
        raise AssertionError(f"case {case} did not finish:\n{self.errors[case]}")


def run_on_ranks(rank_count, cases, device="cpu", timeout_seconds=540):
    """Run each of `cases`, a `(function, *arguments)`, as `function(world, *arguments)`.

    After a case fails, the later ones run on new ranks. The timeout covers all cases.
    """
    results = CaseResults()
    deadline = time.monotonic() + timeout_seconds
    remaining = dict(cases)
    while remaining:
        error = _run_until_failure(rank_count, remaining, device, deadline, results)
        remaining = {case: call for case, call in remaining.items() if case not in results}
        if remaining:
            failed_case = next(iter(remaining))
            results.errors[failed_case] = error
            del remaining[failed_case]
        if time.monotonic() > deadline:
            results.errors |= dict.fromkeys(remaining, f"not started within {timeout_seconds} s")
            break
    return results


def _run_until_failure(rank_count, cases, device, deadline, results):
    """Add the finished cases to `results`, and return the reason why the ranks stopped."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        processes = []
        calls = [
            (function.__module__, function.__name__, arguments)
            for function, *arguments in cases.values()
        ]
        (directory / "cases").write_bytes(pickle.dumps((device, calls)))
        for rank in range(rank_count):
            env = {
                **os.environ,
                "RANK": str(rank),
                "WORLD_SIZE": str(rank_count),
                "OMP_NUM_THREADS": "1",
            }
            env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
            env["LOCAL_RANK"] = "0"  # otherwise NCCL binds each rank's groups to another GPU
            env["NCCL_HOSTID"] = f"rank-{rank}"  # lets several ranks share one GPU
            env["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
            processes.append(_FORK_CONTEXT.Process(target=_run_rank, args=(directory, env)))
            processes[-1].start()
        try:
            while True:
                exit_codes = [process.exitcode for process in processes]
                if None not in exit_codes or any(exit_codes) or time.monotonic() > deadline:
                    break
                time.sleep(0.05)
        finally:
            for process in processes:
                process.kill()
                process.join()
        for index, case in enumerate(cases):
            paths = [directory / f"{index}-{rank}" for rank in range(rank_count)]
            if all(path.exists() for path in paths):
                results[case] = [pickle.loads(path.read_bytes()) for path in paths]
        # The first error is the cause; the other ranks then only report a lost connection.
        error_paths = sorted(directory.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
        tracebacks = "\n".join(path.read_text() for path in error_paths)
        return tracebacks or (f"exit codes {exit_codes}" if any(exit_codes) else "timed out")


def _run_rank(directory, env):
    os.environ.update(env)
    torch.set_num_threads(1)
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("error", category=category, module="shardwright")
    from shardwright.layout import rules
    from shardwright.parallel.world import join_world
    from shardwright.settings.schema import TrainSettings

    rules.SMALL_MODEL_PARAMETERS = 0
    device, calls = pickle.loads((directory / "cases").read_bytes())
    with join_world(
        TrainSettings(device=device, timeout=240), (directory / "rendezvous").as_uri()
    ) as world:
        for index, (module, function, arguments) in enumerate(calls):
            try:
                torch.compiler.reset()
                result = getattr(importlib.import_module(module), function)(world, *arguments)
                partial_path = directory / f"partial-{world.rank}"
                partial_path.write_bytes(pickle.dumps(result))
            except BaseException:
                message = f"rank {world.rank}: {traceback.format_exc()}"
                (directory / f"error-{world.rank}").write_text(message)
                os._exit(1)
            partial_path.rename(directory / f"{index}-{world.rank}")
            world.barrier()
        os._exit(0)  # an orderly exit takes seconds, and the CLI tests cover it
