"""The command as a process tree: its signals, failures and output."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import shardwright
from tests.support import harness

FAULT_TEMPLATE = """
def run_with_fault(*args, original={target}):
    if os.environ["RANK"] == "{rank}" and os.path.exists("{run_directory}/checkpoints/step-1"):
        {action}
    return original(*args)
{target} = run_with_fault
"""


@pytest.fixture
def flags(inputs, tmp_path):
    layout = {
        "parallel.ranks": 2,
        "parallel.zero": 3,
        **{f"parallel.{degree}": 1 for degree in ("tp", "cp", "pp")},
        "train.device": "cpu",
        "train.micro_batch": 1,
    }
    return {**inputs, **layout, "run.dir": tmp_path / "run", "optim.schedule": "constant"}


def inject_fault(tmp_path, rank, target, action):
    """Return an environment in which `rank` runs `action` before `target`, after step 1."""
    code = FAULT_TEMPLATE.format(
        rank=rank, target=target, action=action, run_directory=tmp_path / "run"
    )
    return harness.inject_code(tmp_path, code)


@contextlib.contextmanager
def start_long_job(flags, env=None):
    """Yield the launcher and its ranks after the first step, and then check that nothing leaks."""
    command = harness.build_command(
        "train", flags={**flags, "train.steps": 100000, "optim.warmup_steps": 0}
    )
    launcher = subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    try:
        assert any(line.startswith("step ") for line in launcher.stdout), launcher.stderr.read()
        children = psutil.Process(launcher.pid).children()
        (fork_server,) = (child for child in children if child.children())
        ranks = sorted(fork_server.children(), key=lambda rank: (rank.create_time(), rank.pid))
        # Each other child is the cleanup process of a temporary directory.
        directories = [Path(child.cmdline()[-1]) for child in children if child != fork_server]
        assert all(directory.is_dir() for directory in directories)
        yield launcher, ranks
        deadline = time.monotonic() + 60
        while leaked := [*filter(is_alive, children + ranks), *filter(Path.exists, directories)]:
            assert time.monotonic() < deadline, f"leaked: {leaked}"
            time.sleep(0.1)
    finally:
        launcher.kill()
        launcher.communicate()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_checkpoints_identical(first_run, second_run, step):
    harness.assert_identical(
        harness.read_checkpoint(first_run / f"checkpoints/step-{step}"),
        harness.read_checkpoint(second_run / f"checkpoints/step-{step}"),
    )


def test_train_resume_eval_and_export(flags, tmp_path):
    del flags["run.dir"]
    flags["data.valid"] = flags["data.train"]
    temporary_directory = tmp_path / "a b#%41"
    temporary_directory.mkdir()
    env = {**os.environ, "TMPDIR": str(temporary_directory)}
    process = harness.run_cli("train", "--train.stop-after=2", flags=flags, cwd=tmp_path, env=env)
    assert (process.returncode, process.stderr) == (0, "")
    assert "step 2/3  loss" in process.stdout
    assert "\x1b" not in process.stdout
    (run_directory,) = (tmp_path / "runs").iterdir()
    assert "Resuming after step 2" in harness.run_cli("train", flags=flags, cwd=tmp_path).stdout
    assert "already finished" in harness.run_cli("train", run_directory / "settings.toml").stdout

    records = harness.read_metrics(run_directory)
    assert [record["step"] for record in records] == [1, 2, 3]
    keys = "tokens loss grad_norm lr step_seconds tokens_per_second mfu peak_memory_bytes"
    assert all(record[key] > 0 for record in records for key in keys.split())
    assert "step 3/3" in (run_directory / "logs/train.log").read_text()

    process = harness.run_cli(
        "eval", "--json", "--run.dir", run_directory, "--train.precision=fp32"
    )
    scores = json.loads(process.stdout)
    assert scores.keys() == {"loss", "perplexity", "tokens"}
    assert scores["loss"] == pytest.approx(records[-1]["valid_loss"], abs=1e-5)
    process = harness.run_cli("export", run_directory, tmp_path / "out", "--dtype", "float32")
    assert process.returncode == 0
    export_scores = shardwright.evaluate(flags, model={"source": tmp_path / "out"})
    assert export_scores.loss == pytest.approx(scores["loss"], abs=1e-5)
    assert export_scores.tokens == scores["tokens"]


def test_two_torchrun_hosts_match_supervised_ranks(flags, tmp_path):
    flags["parallel.ranks"] = flags["parallel.shard"] = 4
    assert shardwright.train(flags).finished
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={harness.find_free_port()}"]
    command = harness.build_command("train", flags={**flags, "run.dir": tmp_path / "torchrun"})
    hosts = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={host_index}", *command[1:]],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        )
        for host_index in range(2)
    ]
    assert [host.wait() for host in hosts] == [0, 0]
    assert_checkpoints_identical(tmp_path / "run", tmp_path / "torchrun", step=3)


@pytest.mark.parametrize("recipient", ["rank", "launcher"])
def test_a_signal_saves_and_exits_75(flags, tmp_path, recipient):
    with start_long_job(flags) as (launcher, ranks):
        for process in (psutil.Process(launcher.pid), *ranks):
            listening_addresses = {
                connection.laddr.ip
                for connection in process.net_connections()
                if connection.status == psutil.CONN_LISTEN
            }
            assert listening_addresses <= {"127.0.0.1", "::1"}
        assert "in use by another job" in harness.run_cli("train", flags=flags).stderr
        if recipient == "rank":
            ranks[1].terminate()
        else:
            launcher.send_signal(signal.SIGINT)
        assert launcher.wait() == 75
    step = len(harness.read_metrics(flags["run.dir"]))
    assert os.listdir(flags["run.dir"] / "checkpoints") == [f"step-{step}"]
    if recipient == "rank":
        for name in ("run", "uninterrupted"):
            changes = {"train.steps": step + 2, "optim.warmup_steps": 0, "run.dir": tmp_path / name}
            shardwright.train({**flags, **changes})
        assert_checkpoints_identical(tmp_path / "run", tmp_path / "uninterrupted", step + 2)


def test_a_killed_rank_is_named(flags):
    with start_long_job({**flags, "recovery.restarts": 0}) as (launcher, ranks):
        ranks[1].kill()
        assert launcher.wait() == 1
        assert "rank 1 was killed by SIGKILL" in launcher.stderr.read()


def test_a_killed_local_sgd_replica_does_not_end_the_run(flags):
    local_sgd = {"parallel.sync": "server", "sync.every": 2, "checkpoint.every": 2}
    with start_long_job({**flags, **local_sgd}) as (launcher, ranks):
        ranks[1].kill()
        assert any(line.startswith("Continuing after step") for line in launcher.stdout)
        launcher.terminate()
        assert launcher.wait() == 75
    steps = [record["step"] for record in harness.read_metrics(flags["run.dir"])]
    assert steps == list(range(1, len(steps) + 1))
    assert (flags["run.dir"] / f"checkpoints/step-{steps[-1]}").exists()


@pytest.mark.parametrize(
    "layout",
    [{}, {"parallel.zero": 0, "parallel.tp": 2}, {"parallel.zero": 0, "parallel.pp": 2}],
    ids=["zero-3", "tp", "pp"],
)
def test_a_hung_rank_is_named_with_its_stack(flags, tmp_path, layout):
    env = inject_fault(tmp_path, 1, "weight_gradients.add_product", "time.sleep(1000)")
    changes = {"train.timeout": 3, "recovery.restarts": 0, "checkpoint.every": 1}
    with start_long_job({**flags, **layout, **changes}, env) as (launcher, _):
        assert launcher.wait() == 1
        expected = r"(?s)error: rank 1 stopped responding, at:.* in run_with_fault$"
        assert re.search(expected, launcher.stderr.read())


def test_recovery_from_every_kind_of_fault_is_bit_identical(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(harness.PROJECT_ROOT / "benchmarks")
    import chaos

    is_identical, injected_kinds, events = chaos.run_with_faults(tmp_path, len(chaos.FAULT_KINDS))
    assert is_identical
    assert sorted(injected_kinds) == sorted(chaos.FAULT_KINDS)
    messages = "\n".join(event["message"] for event in events)
    for cause in ("killed by SIGKILL", "stopped by a signal, at:", "No space left", "corrupt copy"):
        assert cause in messages
    assert list(tmp_path.glob("run/checkpoints/damaged-*"))


def test_ranks_do_not_outlive_their_launcher(flags):
    with start_long_job(flags) as (launcher, _):
        launcher.kill()


def test_a_stopped_fork_server_does_not_block_termination(flags):
    with start_long_job(flags) as (launcher, ranks):
        ranks[0].parent().suspend()
        launcher.terminate()
        assert launcher.wait(120) == 75


@pytest.mark.parametrize("killed_process", ["fork server", "supervisor"])
def test_stopped_processes_do_not_outlive_their_parent(flags, killed_process):
    with start_long_job({**flags, "recovery.restarts": 0}) as (launcher, ranks):
        fork_server = ranks[0].parent()
        fork_server.suspend()
        ranks[1].suspend()
        if killed_process == "fork server":
            fork_server.kill()
            assert launcher.wait(120) == 1
        else:
            launcher.kill()
            assert launcher.wait(120) == -signal.SIGKILL


def test_a_rank_reports_its_out_of_memory_error(flags, tmp_path):
    action = "raise torch.OutOfMemoryError('out of memory in backward')"
    env = inject_fault(tmp_path, 1, "weight_gradients.add_product", action)
    changes = {"checkpoint.every": 1, "train.steps": 99}
    process = harness.run_cli("train", flags={**flags, **changes}, env=env)
    assert process.returncode == 1
    assert "error: rank 1 failed" in process.stderr
    assert "out of memory in backward\nThe planner expected" in process.stderr
    assert "train.recompute = full" in process.stderr
    assert "Traceback" not in process.stderr
    assert "out of memory" in (tmp_path / "run/logs/train.log").read_text()


def test_a_full_disk_keeps_the_older_checkpoint(flags, tmp_path):
    action = "if 'checkpoints' in args[0].parts: raise OSError(28, 'No space left on device')"
    env = inject_fault(tmp_path, 1, "files.sync_to_disk", action)
    changes = {"checkpoint.every": 1, "checkpoint.keep": 1}
    process = harness.run_cli("train", flags={**flags, **changes}, env=env)
    assert process.returncode == 1
    assert "rank-00001.safetensors: [Errno 28] No space left" in process.stderr
    assert "the same error twice" in process.stderr
    assert [path.name for path in tmp_path.glob("run/checkpoints/step-*")] == ["step-1"]


def test_a_multiprocessing_lock_in_a_rank_is_not_reported_as_leaked(flags, tmp_path):
    """The compiler's progress bar creates such a lock."""
    action = "import multiprocessing; files.lock = multiprocessing.RLock()"
    env = inject_fault(tmp_path, 0, "files.sync_to_disk", action)
    changes = {"checkpoint.every": 1, "train.steps": 2}
    completed = harness.run_cli("train", flags={**flags, **changes}, env=env)
    assert (completed.returncode, completed.stderr) == (0, "")


def test_a_slow_save_is_not_a_timeout(flags, tmp_path):
    action = "if args[0].suffix == '.safetensors': time.sleep(5)"
    env = inject_fault(tmp_path, 0, "files.sync_to_disk", action)
    changes = {"checkpoint.every": 1, "train.steps": 2, "train.timeout": 3}
    assert harness.run_cli("train", flags={**flags, **changes}, env=env).returncode == 0


def test_terminal_output_without_a_compiler(flags):
    controller, terminal = pty.openpty()
    env = {**os.environ, "CXX": "no-such-compiler", "TERM": "xterm", "COLUMNS": "120"}
    command = harness.build_command("train", flags={**flags, "train.compile": "on"})
    process = subprocess.Popen(command, stdout=terminal, stderr=terminal, env=env)
    os.close(terminal)
    output = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(controller, 4096):
            output += chunk
    assert process.wait() == 0
    assert output.decode().count("No C++ compiler was found") == 1
    assert all(text in output.decode() for text in ("━", "tokens/s", "MFU", "GiB", "left"))
