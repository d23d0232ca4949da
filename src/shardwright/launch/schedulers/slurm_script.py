"""A Slurm batch script that saves before each time limit and requeues the job."""

import math
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwright.errors import InputError

_SCRIPT_TEMPLATE = """\
#!/bin/bash
# {marker}
{directives}

# scancel sends SIGTERM to this shell too. The time limit warning goes only to the job step.
cancelled=
trap 'cancelled=yes' TERM

# srun returns the highest exit status, which may be from a node that the job continued without.
# So the first node, where this script runs too, writes its own exit status to a file.
# Slurm may signal only the task's shell, which forwards the signal to the trainer.
# The trainer's PID and status come through a pipe: `wait` can lose a status when a signal arrives.
# If lost nodes end the training, this script may be lost with them, so a task requeues the job.
status_file=$(mktemp)
task='
    set +o posix  # otherwise a signal would interrupt `read`
    child= signalled=
    trap "signalled=yes; kill -USR1 \\$child 2>/dev/null" TERM USR1 HUP INT
    exec 3>&1
    exec 4< <(trap : TERM USR1 HUP INT; (echo $BASHPID; exec "$@" >&3 3>&-); echo $?)
    read -r child <&4
    [ -z "$signalled" ] || kill -USR1 $child  # it may have arrived before the PID was known
    read -r status <&4 || status=1
    [ "$SLURM_NODEID" != 0 ] || echo $status >"$0"
    if [ $status = 1 ] && nodes=$(squeue -h -j "$SLURM_JOB_ID" -t running -o %D); then
        [[ -z $nodes || $nodes -ge $SLURM_STEP_NUM_NODES ]] || scontrol requeue "$SLURM_JOB_ID"
    fi
    exit $status'

srun {step_options} \\
    /bin/bash -c "$task" "$status_file" {command}
status=$?
[ ! -s "$status_file" ] || status=$(<"$status_file")
rm -f "$status_file"

if [ $status = 75 ] && [ -z "$cancelled" ]; then
    echo "Saved but unfinished: job $SLURM_JOB_ID goes back in the queue."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""


@dataclass(frozen=True)
class SlurmOptions:
    """The options of `shardwright submit slurm`."""

    time: str = ""
    partition: str = ""
    account: str = ""
    cpus: int | None = None  # per node; if None, the job allocates whole nodes
    sbatch: Sequence[str] = ()  # further options, which take precedence
    write_only: bool = False

    def render_script(
        self,
        flags: list[str],
        job_name: str,
        host_count: int,
        gpus_per_host: int,
        save_seconds: int,
        log_path: Path,
        marker: str,
    ) -> str:
        """Return a script that runs `shardwright train` with `flags`, with one task per node.

        The job is signalled `save_seconds` before its time limit. `marker` is a comment that
        identifies the file as generated.
        """
        self._check_options(save_seconds)
        # In a file name, % starts a pattern, unless a backslash anywhere turns patterns off.
        special_character = "\\" if "\\" in str(log_path) else "%"
        output = str(log_path).replace(special_character, 2 * special_character)
        cpu_options = [f"--cpus-per-task={self.cpus}"] if self.cpus else []
        options = [f"--job-name={job_name}", f"--nodes={host_count}", "--ntasks-per-node=1"]
        if gpus_per_host:
            options.append(f"--gres=gpu:{gpus_per_host}")
        options += cpu_options or ["--exclusive", "--mem=0"]
        optional_values = {"time": self.time, "partition": self.partition, "account": self.account}
        options += [f"--{name}={value}" for name, value in optional_values.items() if value]
        options += [f"--output={output}", "--open-mode=append", f"--signal=USR1@{save_seconds}"]
        options += ["--requeue", "--no-kill", *self.sbatch]
        # Whatever the site's defaults, the exit of one task must not terminate the others.
        step_options = ["--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL"]
        train_command = f"{_quote_argument(sys.executable)} -P -m shardwright train"
        return _SCRIPT_TEMPLATE.format(
            marker=marker,
            directives="\n".join(map(_format_directive, options)),
            step_options=" ".join([*step_options, *cpu_options]),
            command=" \\\n    ".join([train_command, *map(_quote_argument, flags)]),
        )

    def _check_options(self, save_seconds: int) -> None:
        # Slurm may send the warning a minute early. A job that got it at once would never train.
        if 0 < _parse_time_limit_minutes(self.time) * 60 <= save_seconds + 60:
            raise InputError(
                f"--time {self.time} leaves no time to train: it must be over a minute more than "
                f"--save-minutes {save_seconds / 60:g}"
            )
        if self.cpus is not None and self.cpus < 1:
            raise InputError("--cpus must be at least 1")
        for option in self.sbatch:
            if not re.match(r"--[a-z][a-z-]*(=|\Z)", option):
                raise InputError(f"--sbatch {option!r}: write it as --sbatch=--option=value")


def submit_script(script_path: Path) -> str:
    """Submit the script with sbatch, and return the job ID."""
    command = ["sbatch", "--parsable", str(script_path)]
    try:
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise InputError(f"sbatch was not found; submit {script_path} on a login node") from None
    if process.returncode != 0:
        raise InputError(f"sbatch rejected {script_path}: {process.stderr.strip()}")
    sys.stderr.write(process.stderr)
    last_line = process.stdout.strip().rpartition("\n")[2]  # a site may print a banner first
    return last_line.partition(";")[0]


def _parse_time_limit_minutes(time_limit: str) -> int:
    """Slurm's formats are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. A result of 0 is no limit."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time_limit or "0")
    if not match:
        raise InputError(f"--time {time_limit!r}: give minutes, HH:MM:SS or DAYS-HH:MM:SS")
    days, clock_time = match.groups()
    values = [int(value) for value in clock_time.split(":")]
    unit_seconds = (3600, 60, 1) if days or len(values) == 3 else (60, 1)
    seconds = sum(value * unit for value, unit in zip(values, unit_seconds, strict=False))
    return int(days or 0) * 24 * 60 + math.ceil(seconds / 60)


def _format_directive(option: str) -> str:
    """Quote `option` for sbatch, which parses these lines itself and does not expand $."""
    if "\n" in option or "\r" in option:
        raise InputError(f"{option!r}: an sbatch option cannot contain a line break")
    name, _, value = option.partition("=")
    if re.search(r"""[\s\\"'#]""", value):
        option = name + '="' + re.sub(r'[\\"]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {option}"


def _quote_argument(text: str) -> str:
    """Quote `text` on a single line, because sbatch parses a #PBS line even inside quotes."""
    return shlex.quote(text).replace("\n", r"'$'\n''").replace("\r", r"'$'\r''")
