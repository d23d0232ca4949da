"""The time of one rank's step, by kernel.

python benchmarks/profile_step.py gpu-1b '{"train.micro_batch": 4}'
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch
from one_rank import open_engine
from workloads import WORKLOADS, write_inputs


def main(workload_name, overrides="{}", row_count="25"):
    os.environ |= {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        settings = write_inputs(WORKLOADS[workload_name], directory, 1, 4) | json.loads(overrides)
        rendezvous_url = (directory / "rendezvous").as_uri()
        with open_engine(settings, rendezvous_url) as (engine, _, run_timed_step):
            print(workload_name, engine.settings.train)
            for step in range(3):
                result, seconds = run_timed_step(step)
                print(
                    f"{seconds * 1e3:.1f} ms, {result.flops / seconds / 1e12:.4g} TFLOP/s, "
                    f"loss {result.loss:.4f}, {result.peak_memory / 2**30:.1f} GiB"
                )
            with torch.profiler.profile() as profile:
                run_timed_step(3)
    events = profile.key_averages()
    if engine.world.device.type == "cuda":
        rows = [
            (event.self_device_time_total, event.count, event.key)
            for event in events
            if event.device_type.name == "CUDA" and not event.is_user_annotation
        ]
    else:
        rows = [(event.self_cpu_time_total, event.count, event.key) for event in events]
    print(f"{sum(microseconds for microseconds, _, _ in rows) / 1e3:9.1f} ms in total")
    for microseconds, call_count, kernel in sorted(rows, reverse=True)[: int(row_count)]:
        kernel = kernel.replace("at::native::", "").replace("(anonymous namespace)::", "")
        print(f"{microseconds / 1e3:9.1f} ms {call_count:5} x {kernel[:105]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
