#!/usr/bin/env bash
# Runs every GPU test. With `speed`, also compares each model with its fastest peer: 8 minutes.
# With `offload`, runs only the offload benchmarks. Logs are written to the directory $1.
set -u
cd "$(dirname "$0")/.."
logs=${1:?usage: gpu.sh LOG_DIRECTORY [speed|offload]}
mkdir -p "$logs"

run_comparison() { python benchmarks/compare.py "$@" 2>&1 | tee -a "$logs/speed.log"; }
if [ "${2:-}" = offload ]; then
    run_comparison gpu-8b-cut --steps 4 --only shardwright+train.offload=cpu fsdp2-offload
    run_comparison gpu-8b --steps 3 --only shardwright+train.offload=cpu+optim.moments=bf16
    exit
fi

# The groups have their own ranks and use little memory, so they share the GPU.
for group in test_kernels single mixture fused sharded split piped combined offloaded adapted async graphed unsynced resumes guarded modules; do
    OMP_NUM_THREADS=1 timeout 200 python -m pytest -q tests/test_gpu.py tests/kernels \
        -m gpu -k "$group" --tb=short \
        -p no:cacheprovider --basetemp "$(mktemp -d)" 2>&1 | sed "s/^/$group: /" >>"$logs/tests.log" &
done
wait
grep -E ': (FAILED|ERROR|[0-9]+ (passed|failed))' "$logs/tests.log"

if [ "${2:-}" = speed ]; then
    run_comparison gpu-58m --only shardwright shardwright+train.cuda_graphs=on ddp
    run_comparison gpu-1b --steps 5 --only shardwright fsdp2+liger-loss@8
    run_comparison gpu-8b-cut --steps 5 --only shardwright shardwright+fp8 fsdp2
fi
