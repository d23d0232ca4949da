"""Time every command and its Python function, on a small input and on one ten times larger.

python benchmarks/commands.py TEXT_FILE TOKENIZER
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import build_train_command, format_flags
from workloads import WORKLOADS, write_inputs

from shardwright.architectures.presets import PRESETS

FUNCTION_NAMES = {"eval": "evaluate", "plan": "make_plan"}


def time_python(*arguments, expected_status=0):
    """Return the seconds, and the peak MiB of the largest process."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, wait_status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(wait_status) == expected_status, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def time_command(command_name, arguments, settings, expected_status=0):
    cli_arguments = ["-m", "shardwright", command_name, *arguments, *format_flags(settings)]
    return time_python(*cli_arguments, expected_status=expected_status)


def time_function(command_name, arguments, settings):
    options = {"write_only": True} if "--write-only" in arguments else {}
    positional = [str(argument) for argument in arguments if not str(argument).startswith("--")]
    if settings:
        positional.append({key: str(value) for key, value in settings.items()})
    call = f"{FUNCTION_NAMES.get(command_name, command_name)}(*{positional!r}, **{options!r})"
    return time_python("-c", f"import shardwright; shardwright.{call}")


def write_scaled_inputs(directory, text, scale):
    length = scale * 5 * 10**6
    text = (text * (1 + length // len(text)))[:length]
    lines = (json.dumps({"text": text[start : start + 1000]}) for start in range(0, length, 1000))
    (directory / "train.jsonl").write_text("\n".join(lines))
    (directory / "train.txt").write_text(text)
    (directory / "valid.txt").write_text(text[: scale * 10**4])
    (directory / "long").mkdir()
    with (directory / "long/metrics.jsonl").open("w") as file:
        for step in range(1, scale * 10**5 + 1):
            metrics = dict.fromkeys(("loss", "grad_norm", "lr", "step_seconds"), 1 + 1 / step)
            print(json.dumps({"step": step, **metrics}), file=file)
    config = PRESETS["tiny"] | {"vocab_size": 49152, "num_hidden_layers": 4 * scale}
    if scale > 1:
        config |= {"hidden_size": 384, "intermediate_size": 768}
    (directory / "config.json").write_text(json.dumps(config))


def build_cases(directory, tokenizer, scale):
    """Return a command, its arguments and its settings for each table row. They run in order."""
    tiny = {
        "model.source": "tiny",
        "data.tokenizer": tokenizer,
        "data.seq_len": 128,
        "data.cache": directory / "cache",
        "data.train": directory / "train.jsonl",
    }
    one_step = tiny | {"train.steps": 1, "train.global_batch": 2}
    new_text = one_step | {"data.train": directory / "train.txt", "run.dir": directory / "new"}
    scaled = one_step | {"model.source": directory}
    cluster = {
        "model.source": "8b",
        "data.train": directory / "train.txt",
        "cluster.device": "h100",
        "cluster.hosts": 4 * scale,
        "cluster.devices_per_host": 8,
        "train.global_batch": 256 * scale,
        "run.dir": directory / "queued",
    }
    return {
        "`prepare`, 5 MB of JSONL": ("prepare", [], tiny),
        "`train` a step, 5 MB of new text": ("train", [], new_text),
        "`train` a step, 7M parameters": ("train", [], scaled | {"run.dir": directory / "run"}),
        "`verify`, 7M parameters": ("verify", [], scaled),
        "`export`, 7M parameters": ("export", [directory / "run", directory / "out"], {}),
        "`eval`, 10 kB": ("eval", [], tiny | {"data.valid": directory / "valid.txt"}),
        "`plan`, 8B on 32 GPUs": ("plan", [], cluster),
        "`submit`, 4 hosts": ("submit", ["slurm", "--write-only"], cluster),
        "`report`, 100,000 steps": ("report", [directory / "long"], {}),
    }


def time_first_steps(directory):
    """Print the time from the command to the end of dense-58m's first step, with warm caches."""
    settings = write_inputs(WORKLOADS["dense-58m"], directory, 2, 2)
    for run_name in ("cold", "warm"):
        command = build_train_command(settings | {"run.dir": directory / run_name})
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            end_times = [
                time.perf_counter() - start for line in process.stdout if line.startswith("step ")
            ]
    first_end, second_end = end_times[:2]
    print(
        f"dense-58m: step 1 ends after {first_end:.1f} s, "
        f"and step 2 takes {second_end - first_end:.1f} s"
    )


def main(text_path, tokenizer):
    text = Path(text_path).read_text()
    rows = {}
    for time_case in (time_command, time_function):
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as name:
                write_scaled_inputs(Path(name), text, scale)
                for label, case in build_cases(Path(name), tokenizer, scale).items():
                    rows.setdefault(label, []).append(time_case(*case))
    print("| seconds | command | x 10 | Python | x 10 | peak MiB |\n|---|--:|--:|--:|--:|--:|")
    for label, measurements in rows.items():
        durations, peak_sizes = zip(*measurements, strict=True)
        cells = [label, *(f"{seconds:.1f}" for seconds in durations), f"{max(peak_sizes):,.0f}"]
        print(f"| {' | '.join(cells)} |")
    seconds, _ = time_command("train", ["--help"], {})
    print(f"--help: {seconds:.2f} s")
    seconds, _ = time_command("train", ["--train.step", 1], {}, expected_status=2)
    print(f"a misspelled setting: {seconds:.2f} s")
    with tempfile.TemporaryDirectory() as name:
        seconds, _ = time_command("probe", ["--out", Path(name, "cluster.json")], {})
        print(f"probe: {seconds:.1f} s")
        time_first_steps(Path(name))


if __name__ == "__main__":
    main(*sys.argv[1:])
