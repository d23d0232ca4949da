"""The cluster file that `probe` writes, and the diagnosis of its measurements."""

import statistics
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from shardwright import files
from shardwright.errors import InputError
from shardwright.layout.hardware import DEVICES

FORMAT_VERSION = 1
_SLOW_FRACTION = 0.8  # A rank or link is slow below this fraction of the median rate.

Rate = Annotated[float, Field(ge=1e-9, le=1e18)]
Count = Annotated[int, Field(ge=1, le=2**20)]


class ClusterMeasurements(BaseModel):
    """The rates that one rank reaches while all ranks are busy, in FLOP/s and bytes/s."""

    format: int = FORMAT_VERSION
    device: Annotated[str, Field(pattern=f"^({'|'.join(['cpu', *DEVICES])})$")]
    hosts: Count = 1
    devices_per_host: Count = 1
    threads: Rate = 1
    memory: Rate = 1  # in bytes
    matmul: dict[str, Rate]  # by precision: "half" or "fp32"
    bandwidth: Rate  # of memory
    # The links within a host and between hosts: the bandwidth, and the seconds per hop.
    local: tuple[Rate, Rate] | None = None
    remote: tuple[Rate, Rate] | None = None

    @classmethod
    def read(cls, path: str) -> "ClusterMeasurements":
        """Read a cluster file. Raises `InputError` if it is unreadable or invalid."""
        record = files.read_json(Path(path))
        if "format" not in record:
            raise InputError(f"{path} is not a cluster file; shardwright probe makes one")
        files.check_format(record, FORMAT_VERSION, Path(path))
        try:
            return cls.model_validate(record)
        except ValidationError as error:
            field_name = error.errors()[0]["loc"][0]
            raise InputError(f"{path} has an invalid {field_name} field") from None

    def write(self, path: Path) -> None:
        files.write_atomically(path, files.serialize_json(self.model_dump(mode="json")))

    def summary(self) -> str:
        """Return the text that the `probe` command prints."""
        lines = [f"{self.hosts} x {self.devices_per_host} x {self.device}. Minimum rates per rank:"]
        for precision, flops in self.matmul.items():
            lines.append(f"  matmul, {precision}: {flops / 1e12:.3g} TFLOP/s")
        lines.append(f"  memory: {self.bandwidth / 1e9:,.1f} GB/s")
        for scope, link in (("within a host", self.local), ("between hosts", self.remote)):
            if link:
                bandwidth, latency = link
                lines.append(
                    f"  all-gather {scope}: {bandwidth / 1e9:.3g} GB/s, {latency * 1e6:.0f} us"
                )
        return "\n".join(lines)


class ProbeResult(NamedTuple):
    """The measurements, and a warning for each slow rank or link."""

    rates: ClusterMeasurements
    problems: list[str]


def describe_slow_outliers(subject_template: str, rates: dict[str, float]) -> list[str]:
    """Return a warning for each slow entry of `rates`, whose key fills `subject_template`."""
    median_rate = statistics.median_high(rates.values())
    return [
        f"SLOW: {subject_template.format(name)} at {rate / median_rate:.0%} of the median rate."
        for name, rate in rates.items()
        if rate < _SLOW_FRACTION * median_rate
    ]


def describe_socket_fallback(nccl_log: str, rdma_devices: list[str], host: str) -> str | None:
    """Return a warning if `nccl_log` shows that NCCL uses TCP on a host with RDMA devices."""
    if rdma_devices and "Using network Socket" in nccl_log:
        return (
            f"SLOW: NCCL on {host} uses TCP sockets, though it has RDMA ({rdma_devices[0]}). Check "
            "NCCL_IB_DISABLE, NCCL_IB_HCA, and that libibverbs and /dev/infiniband exist."
        )
    return None
