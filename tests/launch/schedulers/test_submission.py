"""Slurm and Kubernetes, against stub commands. `benchmarks/slurm.sh` uses a real Slurm."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest

import shardwright
from shardwright.cli.flags import get_settings_overrides
from shardwright.cli.main import _build_parser, main
from shardwright.errors import InputError
from shardwright.launch.schedulers.slurm_environment import apply_slurm_environment
from shardwright.settings.load import load_settings

SPECIAL_CHARACTERS = "-a b'c\"d $(touch ran) `touch ran` $HOME $$ %j #e \\ {f} é"
MULTILINE_TEXT = SPECIAL_CHARACTERS + "\n#PBS -q other\r\ntouch ran"
JOB_SETTINGS = {"model.source": "tiny", "data.train": "a.txt", "cluster.devices_per_host": 2}
KUBERNETES_OPTIONS = {"image": "registry.example/train:1", "claim": "runs"}


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Remove the variables of launchers, and leave only stub commands on PATH."""
    original_environment = dict(os.environ)
    for name in original_environment:
        if name.startswith(("SLURM_", "MASTER_", "RANK", "WORLD_SIZE", "CUDA_VISIBLE", "OMP_")):
            del os.environ[name]
    (tmp_path / "bin").mkdir()
    os.environ["PATH"] = str(tmp_path / "bin")
    monkeypatch.chdir(tmp_path)
    yield
    os.environ.clear()
    os.environ.update(original_environment)


def set_step_variables(
    tasks_per_node, node_count, task_count, node_index=0, local_rank=0, **variables
):
    step = {"TASKS_PER_NODE": tasks_per_node, "NUM_NODES": node_count, "NUM_TASKS": task_count}
    step |= {"ID": 0, "NODELIST": "rack[1-2]-gpu[07,09-12],spare"}
    values = {f"STEP_{name}": value for name, value in step.items()}
    values |= {"JOB_ID": 123456, "NODEID": node_index, "LOCALID": local_rank, **variables}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in values.items()})


def test_a_task_on_each_node_is_a_host():
    set_step_variables("1(x3)", 3, 3, node_index=2)
    assert apply_slurm_environment() == {"cluster.hosts": 3, "cluster.address": "rack1-gpu07:23456"}
    assert "RANK" not in os.environ
    set_step_variables("1(x3)", 3, 3, STEP_ID=1)
    assert apply_slurm_environment()["cluster.address"] != "rack1-gpu07:23456"


def test_ranks_are_numbered_by_node_under_a_cyclic_distribution():
    set_step_variables(
        "4(x2)", 2, 8, node_index=1, local_rank=2, PROCID=5, CPUS_PER_TASK=12, GPUS_ON_NODE=4
    )
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2,3"
    assert apply_slurm_environment() == apply_slurm_environment() == {}
    expected = {"RANK": "6", "WORLD_SIZE": "8", "LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "4"}
    expected |= {"MASTER_ADDR": "rack1-gpu07", "MASTER_PORT": "23456", "OMP_NUM_THREADS": "12"}
    assert expected.items() <= os.environ.items()


@pytest.mark.parametrize("context", ["batch script", "one task", "shell", "torchrun"])
def test_slurm_variables_are_ignored_outside_a_multi_task_step(context):
    os.environ.update(SLURM_JOB_ID="1", SLURM_NTASKS="8", SLURM_PROCID="0", SLURM_NODEID="0")
    if context == "one task":
        set_step_variables("1", 1, 1)
    elif context == "shell":
        set_step_variables("8", 1, 8, PTY_PORT=4000)
    elif context == "torchrun":
        set_step_variables("1(x8)", 8, 8)
        os.environ.update(RANK="9", WORLD_SIZE="64", MASTER_ADDR="first")
    original_environment = dict(os.environ)
    assert apply_slurm_environment() == {} and os.environ == original_environment


def test_a_wrapper_that_sets_only_the_rank_gets_the_local_rank():
    set_step_variables("4(x2)", 2, 8, node_index=1, local_rank=2)
    os.environ.update(RANK="6", WORLD_SIZE="8", MASTER_ADDR="first")
    assert apply_slurm_environment() == {}
    assert (os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]) == ("2", "4")


def test_invalid_task_distributions_are_rejected():
    set_step_variables("3,1", 2, 4)
    with pytest.raises(InputError, match="3,1 tasks; give srun --ntasks-per-node"):
        apply_slurm_environment()
    set_step_variables("2(x2)", 2, 4, GPUS_ON_NODE=2)
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    with pytest.raises(InputError, match="--gpus-per-node in place of --gpus-per-task"):
        apply_slurm_environment()


def create_stub_command(name, body):
    path = Path("bin", name).absolute()
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return str(path)


def run_command(command, **env):
    env["PATH"] = f"{os.environ['PATH']}:{os.defpath}"
    return subprocess.run(command, env=env, capture_output=True).returncode


def read_arguments():
    return Path("arguments").read_bytes().decode().split("\0")[:-1]


def run_script(monkeypatch, trainer_body="exit 0", srun_epilogue="", settings=JOB_SETTINGS, **env):
    """Run the batch script with stubs for the trainer and srun, and return its exit status."""
    python = create_stub_command("py thon", f'printf "%s\\0" "$@" >arguments; {trainer_body}')
    monkeypatch.setattr(sys, "executable", python)
    task = '(export TASK=$BASHPID SLURM_NODEID=0; exec "$@")'
    create_stub_command("srun", f"while [[ $1 = --* ]]; do shift; done; {task}\n{srun_epilogue}")
    create_stub_command("scontrol", 'echo -n "$@" >>scontrol')
    create_stub_command("squeue", "[ -e cancelled ] || { [ -e lost ] && echo 1 || echo 2; }")
    script = shardwright.submit("slurm", settings, write_only=True).file
    Path("scontrol").touch()
    return run_command(["/bin/bash", script], SLURM_JOB_ID="7", SLURM_STEP_NUM_NODES="2", **env)


def parse_settings(arguments):
    return load_settings(
        None, get_settings_overrides(_build_parser().parse_args(arguments))
    ).given()


@pytest.mark.parametrize(
    ("signal_name", "is_posix_mode"), [("USR1", False), ("TERM", False), ("USR1", True)]
)
def test_a_signal_to_the_task_alone_reaches_the_trainer(monkeypatch, signal_name, is_posix_mode):
    if is_posix_mode:
        monkeypatch.setenv("POSIXLY_CORRECT", "1")
    trainer_body = f'trap "exit 75" USR1; sleep 1; kill -{signal_name} $TASK; sleep 1; sleep 9'
    assert run_script(monkeypatch, trainer_body) == 75
    assert Path("scontrol").read_text() == "requeue 7"


def test_a_signal_before_the_trainer_pid_is_known_reaches_the_trainer(monkeypatch):
    signal_before_read = 'read() { [ "$2" != child ] || kill -TERM $$; builtin read "$@"; }'
    Path("startup.sh").write_text(signal_before_read)
    status = run_script(monkeypatch, "exec sleep 9", BASH_ENV="startup.sh")
    assert status == 128 + signal.SIGUSR1


def test_values_reach_the_trainer_unchanged(monkeypatch, tmp_path):
    values = {
        "run.dir": f"{tmp_path}/{SPECIAL_CHARACTERS}",
        "data.train": [f"/{MULTILINE_TEXT}", "/b"],
    }
    values |= {"data.field": MULTILINE_TEXT, "optim.lr": 1 / 3e5, "train.tokens": 10**12}
    values["data.chat_template_kwargs"] = {"enable_thinking": False, "name": SPECIAL_CHARACTERS}
    run_script(monkeypatch, settings=JOB_SETTINGS | values)
    assert read_arguments()[:3] == ["-P", "-m", "shardwright"]
    assert values.items() <= parse_settings(read_arguments()[3:]).items()
    assert not list(tmp_path.rglob("ran"))
    assert not re.search(b"\n#PBS|\r", (tmp_path / SPECIAL_CHARACTERS / "slurm.sh").read_bytes())


@pytest.mark.parametrize(
    ("trainer_body", "srun_epilogue", "expected_status", "is_requeued"),
    [
        ("exit 75", "", 75, True),
        ("exit 0", "", 0, False),
        ("exit 1", "", 1, False),
        ("exit 2", "", 2, False),
        # Slurm may signal every process of a step, even as the trainer ends.
        ("trap '' USR1; kill -USR1 $TASK $PPID; exit 75", "", 75, True),
        ("exit 75", "kill -TERM $PPID", 75, False),  # scancel
        ("exit 75", "exit 137", 75, True),  # another node was lost earlier
        ("exit 0", "exit 137", 0, False),
        ("touch lost; exit 1", "", 1, True),  # the training needed the lost node
        ("touch lost cancelled; exit 1", "", 1, False),
        ("kill -KILL $TASK", "", 137, False),
        ("kill -KILL $$", "", 137, False),
    ],
)
def test_the_script_requeues_only_resumable_jobs(
    monkeypatch, trainer_body, srun_epilogue, expected_status, is_requeued
):
    assert run_script(monkeypatch, trainer_body, srun_epilogue) == expected_status
    assert Path("scontrol").read_text() == ("requeue 7" if is_requeued else "")


def render_directives(**options):
    script = shardwright.submit("slurm", JOB_SETTINGS, write_only=True, **options).file
    return re.findall("^#SBATCH (.*)", script.read_text(), re.MULTILINE)


def test_options_become_sbatch_directives(tmp_path):
    directives = render_directives(
        run={"dir": '50%j "a"'},
        cluster={"hosts": 4},
        time="1-12",
        account="a#b",
        sbatch=["--comment=it's $(x)", "--mem=9G"],
    )
    expected = {"--nodes=4", "--gres=gpu:2", "--time=1-12", '--account="a#b"', "--exclusive"}
    expected |= {"--signal=USR1@300", "--requeue", "--no-kill", "--open-mode=append"}
    assert expected | {rf'--output="{tmp_path}/50%%j \"a\"/logs/slurm.log"'} <= set(directives)
    # They come last, so that they take precedence.
    assert directives[-2:] == ['--comment="it\'s $(x)"', "--mem=9G"]
    directives = render_directives(run={"dir": r"a\%j"}, train={"device": "cpu"}, cpus=8)
    assert rf'--output="{tmp_path}/a\\\\%j/logs/slurm.log"' in directives
    assert "--cpus-per-task=8" in directives
    assert not {"--exclusive", "--gres=gpu:2"} & set(directives)


def test_the_command_queues_the_script(capsys):
    command = ["submit", "slurm", "--model.source=tiny", "--data.train=a", "--train.device=cpu"]
    assert main(command) == 2 and "sbatch was not found" in capsys.readouterr().err
    create_stub_command("sbatch", "echo 'invalid partition' >&2; exit 1")
    assert main(command) == 2 and "invalid partition" in capsys.readouterr().err
    create_stub_command("sbatch", '[ -s "$2" ] && echo "42;cluster"')
    assert main(command) == 0 and "Queued job 42." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("scheduler", "change", "message"),
    [
        ("pbs", {}, "not one of slurm, kubernetes"),
        ("slurm", {"optim.lrr": 1}, "did you mean optim.lr"),
        ("slurm", {"data.train": None}, "data.train is required"),
        ("slurm", {"cluster.devices_per_host": None}, "set cluster.devices_per_host"),
        ("slurm", {"parallel.ranks": 5}, "which is 2 x 2"),
        ("slurm", {"parallel.tp": 4}, "Nearest valid"),
        ("slurm", {"parallel.pp": 8, "cluster.hosts": 4}, "layers"),
        ("slurm", {"optim.lr": 1e-4, "optim.min_lr": 1e-3}, "is above optim.lr"),
        ("slurm", {"model.freeze": []}, "cannot be passed"),
        ("slurm", {"time": "soon"}, "give minutes"),
        ("slurm", {"time": "5:30"}, "no time to train"),
        ("slurm", {"save_minutes": float("nan")}, "must be above 0"),
        ("slurm", {"partition": "a\ntouch ran"}, "line break"),
        ("slurm", {"sbatch": ["--qos high"]}, "--option=value"),
        ("kubernetes", {"image": ""}, "--image is required"),
        ("kubernetes", {"name": "My_run"}, "a-z, 0-9"),
        ("kubernetes", {"claim": ""}, "lost with the pod"),
        ("kubernetes", {"run.dir": "../elsewhere"}, "lost with the pod"),
        ("kubernetes", {"checkpoint.url": "/tmp/saved"}, "lost with the pod"),
        ("kubernetes", {"cluster.min_hosts": 2}, "above cluster.hosts = 1"),
        ("kubernetes", {"resource": ["memory=9GB"]}, "NAME=AMOUNT"),
        ("kubernetes", {"env": ["NCCL_DEBUG"]}, "NAME=VALUE"),
    ],
)
def test_invalid_input_is_rejected_before_anything_is_written(scheduler, change, message):
    with pytest.raises(InputError, match=message):
        shardwright.submit(
            scheduler,
            **JOB_SETTINGS | (KUBERNETES_OPTIONS if scheduler == "kubernetes" else {}) | change,
        )
    assert os.listdir() == ["bin"]


def test_only_generated_files_are_overwritten():
    Path("run.toml").write_text("user content")
    with pytest.raises(InputError, match="submit did not write it"):
        shardwright.submit("kubernetes", JOB_SETTINGS, out="run.toml", **KUBERNETES_OPTIONS)
    first, second = (
        shardwright.submit("kubernetes", JOB_SETTINGS, **KUBERNETES_OPTIONS).file for _ in range(2)
    )
    assert first == second and Path("run.toml").read_text() == "user content"


def expand_variables(text):
    """Expand `text` as Kubernetes does, in a container where every variable is set."""
    return re.sub(r"\$\$|\$\(.*?\)", lambda match: "$" if match[0] == "$$" else "VALUE", text)


def test_the_kubernetes_manifest_is_valid_and_starts_the_trainer():
    command = ["submit", "kubernetes", "--image=train:1", "--claim=runs", "--name=big"]
    command += [f"--env=NOTE={MULTILINE_TEXT}", "--secret=keys", "--resource=rdma/hca=1"]
    command += ["--model.source=/models/only-in-the-pod", f"--data.train={MULTILINE_TEXT}"]
    assert main([*command, "--parallel.ranks=32", "--cluster.devices-per-host=8"]) == 0
    policy, service, job = json.loads(Path("big.json").read_text())["items"]
    for version in ("1.31", kubernetes_validate.utils.latest_version()):
        for item in (policy, service, job):
            kubernetes_validate.validate(item, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):  # the validator is strict
        kubernetes_validate.validate(job | {"spec": job["spec"] | {"x": 1}}, "1.31", strict=True)

    template = job["spec"]["template"]
    (container,) = template["spec"]["containers"]
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == 4
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    job_pods = {"podSelector": {"matchLabels": template["metadata"]["labels"]}}
    assert policy["kind"] == "NetworkPolicy"
    assert policy["spec"] == job_pods | {
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [job_pods]}],
    }
    assert service["metadata"]["name"] == template["spec"]["subdomain"] == "big"
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8", "rdma/hca": "1"}
    variables = {entry["name"]: entry.get("value", "") for entry in container["env"]}
    assert expand_variables(variables["NOTE"]) == MULTILINE_TEXT

    # The first pod, while DNS still has the address of the one that it replaces.
    create_stub_command(
        "getent", 'if [ -e slept ]; then echo 10.0.0.1 "$2"; else echo 10.0.0.17 "$2"; fi'
    )
    create_stub_command("sleep", "touch slept")
    create_stub_command("shardwright", '[ -e slept ] && printf "%s\\0" "$@" >arguments')
    command = [expand_variables(argument) for argument in container["command"] + container["args"]]
    assert run_command(command, JOB_COMPLETION_INDEX="0", POD_IP="10.0.0.1") == 0
    settings = parse_settings(read_arguments())
    assert (settings["cluster.hosts"], settings["cluster.address"]) == (4, "big-0.big:29400")
    assert settings["data.train"] == [MULTILINE_TEXT] and "parallel.ranks" not in settings
    assert settings["run.dir"].startswith("/workspace/runs/only-in-the-pod-")
