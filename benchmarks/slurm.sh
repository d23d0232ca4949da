#!/usr/bin/env bash
# Trains under a private Slurm cluster, with two nodes on loopback, inside new namespaces.
# Needs root, and Debian's slurm-wlm and iproute2. The checks are the functions at the end.
set -euo pipefail
usage='usage: slurm.sh NEW_DIRECTORY [limits|cancel|tasks|hosts|probe ...]'
if [ -z "${IN_NAMESPACES:-}" ]; then
    mkdir "${1:?$usage}"
    # When this script ends, so does every process in its PID namespace.
    IN_NAMESPACES=1 exec unshare --net --uts --mount --pid --mount-proc --kill-child bash "$0" "$@"
fi
cd "$1" && shift
work=$PWD

wait_until() { # COMMAND...: retries it for up to ten minutes
    for _ in $(seq 600); do "$@" && return || sleep 1; done
    echo "FAILED: timed out on $*" && exit 1
}
assert_eq() { [ "$2" = "$3" ] && echo "  $1: $2" || { echo "FAILED: $1 is $2, not $3" && exit 1; }; }

start_slurm() {
    ip link set lo up
    ip address add 10.0.0.1/32 dev lo # Slurm resolves no name on a host with only 127.0.0.1
    hostname node1
    printf "127.0.0.1 localhost\n10.0.0.1 node1 node2\n" >hosts && mount --bind hosts /etc/hosts
    mount -t tmpfs tmpfs /dev/shm
    mkdir state node1 node2
    export SLURM_CONF=$work/slurm.conf
    cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
# A requeued job waits for its credential to expire, by default for two minutes.
AuthInfo=socket=$work/munge.socket,cred_expire=10
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/%n
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MailProg=/bin/true
MinJobAge=3600
NodeName=node1 Port=6821 CPUs=2 RealMemory=4000
NodeName=node2 Port=6822 CPUs=2 RealMemory=4000
PartitionName=main Nodes=ALL Default=YES
END
    mungekey --create --keyfile "$work/munge.key"
    munged --foreground --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
        --pid-file "$work/munge.pid" --seed-file "$work/munge.seed" 2>munged.log &
    wait_until test -S munge.socket
    slurmctld -D 2>slurmctld.log &
    for node in node1 node2; do slurmd -D -N $node 2>$node.log & done
    wait_until are_nodes_idle
    sinfo --version
}
are_nodes_idle() { [ "$(sinfo -h -t idle -o %D)" = 2 ]; }

make_job() {
    seq 100000 >numbers.txt
    cat >run.toml <<END
model.source = "tiny"
data = { train = "numbers.txt", seq_len = 16, cache = "cache" }
train = { global_batch = 6, device = "cpu", precision = "fp32", compile = "off" }
END
    # Make each step sleep for STEP_SECONDS, so that it is slow but uses no CPU.
    mkdir slow && cat >slow/sitecustomize.py <<END
import importlib.machinery, os, sys, time

class SlowStepLoader(importlib.machinery.SourceFileLoader):
    @staticmethod
    def find_spec(name, path, target=None):
        if name == "shardwright.training.engine":
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            spec.loader = SlowStepLoader(name, spec.origin)
            return spec

    def exec_module(self, module):
        super().exec_module(module)
        original_run_step = module.TrainingEngine.run_step

        def run_step(*args, **kwargs):
            time.sleep(float(os.getenv("STEP_SECONDS", 0)))
            return original_run_step(*args, **kwargs)

        module.TrainingEngine.run_step = run_step

sys.meta_path.insert(0, SlowStepLoader)
if os.getenv("SLURM_NODEID") == "1":  # the nodes have one address: let node1 take the port
    time.sleep(3)
END
    export PYTHONPATH=$work/slow${PYTHONPATH:+:$PYTHONPATH} OMP_NUM_THREADS=1
}

submit_job() { # RUN_DIR [options]
    run=$1
    job=$(STEP_SECONDS=1 shardwright submit slurm run.toml --run.dir "$@" | grep -oP 'job \K\d+')
}
get_job_field() { scontrol show job "$job" | grep -oP " $1=\K\S+"; }
has_job_ended() { [ -z "$(squeue -h -j "$job")" ]; }
has_reached_step() { [ -e "$run/metrics.jsonl" ] && [ "$(wc -l <"$run/metrics.jsonl")" -ge "$1" ]; }
compare_with_reference() { # STEPS TOLERANCE
    shardwright train run.toml --run.dir "reference-$1" --train.steps "$1" --parallel.ranks 1 >>out
    python - "$run" "$@" <<'END'
import json, sys
run, steps, tolerance = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
actual, reference = ([*map(json.loads, open(f"{path}/metrics.jsonl"))] for path in (run, f"reference-{steps}"))
assert [line["step"] for line in actual] == [*range(1, steps + 1)], "FAILED: not each step once"
max_error = max(abs(line["loss"] - expected["loss"]) for line, expected in zip(actual, reference))
assert max_error <= tolerance, f"FAILED: losses differ by {max_error}"
print(f"  each of {steps} steps once; losses within {max_error:.0e} of an uninterrupted run's")
END
}

check_limits() { # One node, through two or more time limits, in a directory whose name needs quoting.
    submit_job "50%j \"of\" it's #1 \$(touch ran)" --train.steps 180 --parallel.ranks 1 \
        --time 2 --save-minutes 0.5
    wait_until has_job_ended
    assert_eq state "$(get_job_field JobState)" COMPLETED
    assert_eq requeues "$(grep -c 'back in the queue' "$run/logs/slurm.log")" "$(get_job_field Restarts)"
    assert_eq "two or more" "$([ "$(get_job_field Restarts)" -ge 2 ] && echo yes)" yes
    assert_eq "commands run from the name" "$(find . -name ran | wc -l)" 0
    compare_with_reference 180 0
}

check_cancel() { # scancel saves, and does not requeue.
    submit_job cancelled --train.steps 180 --parallel.ranks 1
    wait_until has_reached_step 3
    scancel "$job"
    wait_until has_job_ended
    assert_eq state "$(get_job_field JobState)" CANCELLED
    assert_eq requeues "$(get_job_field Restarts)" 0
    assert_eq checkpoints "$(ls cancelled/checkpoints)" "step-$(wc -l <cancelled/metrics.jsonl)"
}

check_tasks() { # A task for each rank.
    for options in "-n 2" "-N 2 -n 4 --distribution cyclic"; do
        run=tasks${options// /}
        srun $options shardwright train run.toml --run.dir "$run" --train.steps 5 >>out
        echo "  srun $options: $(grep -x 'ranks = .*' "$run/settings.toml")"
        compare_with_reference 5 1e-5
    done
}

check_hosts() { # Two nodes: a requeue, then the loss of the second.
    submit_job two-nodes --train.steps 25 --cluster.hosts 2 --cluster.devices-per-host 1 \
        --cluster.min-hosts 1
    wait_until has_reached_step 3
    scancel --signal USR1 "$job"
    wait_until has_reached_step 12
    assert_eq ranks "$(grep -x 'ranks = .*' "$run/settings.toml")" "ranks = 2"
    scontrol update NodeName=node2 State=DOWN Reason=test
    wait_until has_job_ended
    assert_eq state "$(get_job_field JobState)" COMPLETED
    assert_eq requeues "$(get_job_field Restarts)" 1
    compare_with_reference 25 1e-5
    scontrol update NodeName=node2 State=RESUME
}

check_probe() { # As in the manual, with a task on each node.
    srun -N 2 --ntasks-per-node 1 shardwright probe --cluster.devices-per-host 1 >>out
    assert_eq hosts "$(python -c 'import json; print(json.load(open("cluster.json"))["hosts"])')" 2
}

start_slurm
make_job
for check in ${*:-limits cancel tasks hosts probe}; do
    echo "$check" && SECONDS=0
    "check_$check"
    echo "  passed in $SECONDS s"
done
