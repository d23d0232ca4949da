"""Disk offload: peak memory for a model larger than it, and speed without the page cache.

python benchmarks/offload.py large|uncached [DIRECTORY]
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from processes import build_train_command, read_jsonl
from workloads import WORKLOADS, write_inputs


def evict_offload_files(process, directory):
    """Flush the unlinked files that `process` has open in `directory`, and drop their cache."""
    for descriptor_path in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            target = os.readlink(descriptor_path)
            if target.startswith(str(directory)) and target.endswith("(deleted)"):
                with descriptor_path.open("rb") as file:
                    os.fdatasync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_command(label, command, uncached_directory=None):
    """Run `command`, and print its time, its largest process's peak memory, and its disk reads."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while True:
        exited_pid, status, usage = os.wait4(process.pid, os.WNOHANG)
        if exited_pid:
            break
        if uncached_directory:
            with contextlib.suppress(psutil.Error, OSError):
                for child in psutil.Process(process.pid).children(recursive=True):
                    evict_offload_files(child, uncached_directory)
        time.sleep(0.5)
    assert status == 0, label
    print(
        f"{label}: {time.perf_counter() - start:.0f} s, "
        f"peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB, "
        f"{usage.ru_inblock * 512 / 1e9:.1f} GB read from the disk",
        flush=True,
    )


def measure_training(label, settings, uncached_directory=None):
    command = build_train_command(settings | {"train.offload": "disk"})
    measure_command(label, command, uncached_directory)
    last = read_jsonl(Path(settings["run.dir"], "metrics.jsonl"))[-1]
    print(f"  last step: {last['step_seconds']:.1f} s, {last['tokens_per_second']:.0f} tokens/s")


def main(benchmark, parent_directory=None):
    with tempfile.TemporaryDirectory(dir=parent_directory) as name:
        directory = Path(name)
        if benchmark == "uncached":
            workload = WORKLOADS["deep-135m"]._replace(sequences_per_rank=4)
            measure_training("deep-135m", write_inputs(workload, directory, 2, 2), directory)
            return
        workload = WORKLOADS["gpu-1b"]._replace(seq_len=512, sequences_per_rank=1)
        settings = write_inputs(workload, directory, 1, 2) | {"train.compile": "off"}
        first_job = settings | {"train.stop_after": 1, "checkpoint.every": 1}
        measure_training("start, step, save", first_job)
        measure_training("resume, step", settings)
        export_arguments = ["export", directory / "run", directory / "out"]
        measure_command("export", [sys.executable, "-m", "shardwright", *export_arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
