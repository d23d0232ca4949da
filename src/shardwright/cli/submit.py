"""The `submit` command."""

import argparse
import dataclasses
import shlex
from typing import Any

from shardwright.api.submission import DEFAULT_SAVE_MINUTES, SCHEDULERS, submit
from shardwright.cli.command import EXIT_SUCCESS, add_command_parser
from shardwright.cli.flags import SETTINGS_USAGE, add_settings_arguments, get_settings_overrides
from shardwright.launch.schedulers.kubernetes import KubernetesOptions


def add_commands(subparsers: Any) -> None:
    parser = add_command_parser(subparsers, "submit", "Train under Slurm or Kubernetes.")
    scheduler_parsers = parser.add_subparsers(dest="scheduler", required=True)
    _add_slurm_parser(scheduler_parsers)
    _add_kubernetes_parser(scheduler_parsers)


def _add_scheduler_parser(
    subparsers: Any, name: str, description: str, default_output: str
) -> argparse.ArgumentParser:
    parser = add_command_parser(subparsers, name, description, f"{SETTINGS_USAGE} [options]")
    parser.add_argument("--name", help="the job name [derived from run.dir]")
    parser.add_argument("--out", metavar="FILE", help=f"[{default_output}]")
    parser.add_argument(
        "--save-minutes",
        type=float,
        metavar="X",
        help=f"the time for saving before the job is terminated [{DEFAULT_SAVE_MINUTES:g}]",
    )
    add_settings_arguments(parser)
    parser.set_defaults(handler=_run_submit)
    return parser


def _add_slurm_parser(subparsers: Any) -> None:
    parser = _add_scheduler_parser(
        subparsers, "slurm", "Write a batch script, and queue it.", "RUN_DIR/slurm.sh"
    )
    parser.add_argument(
        "--time", help="the time limit of each allocation, in sbatch's format [the partition's]"
    )
    parser.add_argument("--partition", metavar="NAME")
    parser.add_argument("--account", metavar="NAME")
    parser.add_argument(
        "--cpus", type=int, metavar="N", help="share the nodes, with N CPUs of each [whole nodes]"
    )
    parser.add_argument(
        "--sbatch", action="append", metavar="OPTION", help="another option, as --sbatch=--qos=high"
    )
    parser.add_argument("--write-only", action="store_true", help="do not queue the script")


def _add_kubernetes_parser(subparsers: Any) -> None:
    parser = _add_scheduler_parser(
        subparsers, "kubernetes", "Write a Job for kubectl apply.", "NAME.json"
    )
    parser.add_argument("--image", help="a container image that has shardwright installed")
    parser.add_argument("--claim", metavar="NAME", help="a volume claim that all pods can write to")
    parser.add_argument(
        "--mount",
        metavar="PATH",
        help=f"the claim's mount path, and the working directory [{KubernetesOptions.mount}]",
    )
    parser.add_argument(
        "--env", action="append", metavar="NAME=VALUE", help="an environment variable for each pod"
    )
    parser.add_argument(
        "--secret", action="append", metavar="NAME", help="a Secret whose keys become variables"
    )
    parser.add_argument(
        "--resource", action="append", metavar="NAME=AMOUNT", help="a pod limit, as memory=900Gi"
    )


def _run_submit(args: argparse.Namespace) -> int:
    names = [field.name for field in dataclasses.fields(SCHEDULERS[args.scheduler])]
    names += ["name", "out", "save_minutes"]
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    result = submit(args.scheduler, args.file, **options, **get_settings_overrides(args))
    if result.job_id:
        print(f"Queued job {result.job_id}. Its script is {result.file}")
    else:
        start_command = "sbatch" if args.scheduler == "slurm" else "kubectl apply -f"
        print(f"To start it: {start_command} {shlex.quote(str(result.file))}")
    print(f"The run directory is {result.run_dir}")
    return EXIT_SUCCESS
