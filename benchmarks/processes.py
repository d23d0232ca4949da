"""Starting the processes that benchmarks measure, and reading their output."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path


def format_flags(settings):
    return [f"--{key}={value}" for key, value in settings.items()]


def build_train_command(settings):
    return [sys.executable, "-m", "shardwright", "train", *format_flags(settings)]


def build_torchrun_command(rank_count, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node", rank_count, "--master-addr", "127.0.0.1", "--master-port", port]
    return [sys.executable, "-m", "torch.distributed.run", *map(str, [*options, *arguments])]


def run_command(command, extra_env=None):
    """Return the output of `command`, run with one thread. Raises RuntimeError if it fails."""
    env = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        **(extra_env or {}),
    }
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"  # DeepSpeed needs ninja
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env)
    if process.returncode:
        error_lines = [line for line in process.stderr.splitlines() if "rror: " in line]
        raise RuntimeError((error_lines[0] if error_lines else process.stderr)[:200])
    return process.stdout


def install_worker_hook(directory, module_name, function_name, *arguments):
    """Return environment variables with which every fork server calls a benchmark's function.

    The ranks are forked from that server, so they inherit whatever the function patches.
    """
    (directory / "sitecustomize.py").write_text(
        "import sys\n"
        'if "shardwright.launch.elastic.fork_server" in sys.orig_argv:\n'
        f"    import {module_name}\n"
        f"    {module_name}.{function_name}(*{arguments!r})\n"
    )
    return {"PYTHONPATH": os.pathsep.join([str(directory), str(Path(__file__).parent), *sys.path])}


def read_jsonl(path):
    """Return the complete lines of `path`, which may be missing or still being written."""
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
