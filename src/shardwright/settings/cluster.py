"""The settings that describe the hosts, their devices and the network."""

from typing import Literal

from shardwright.settings.fields import NonEmptyString, SettingsSection, define_optional_setting


class ClusterSettings(SettingsSection):
    """The hardware to plan for, and the hosts of a multi-host job."""

    device: NonEmptyString = define_optional_setting(
        "", "The device type to plan for, such as h100 or cpu.", "this host's"
    )
    hosts: int = define_optional_setting(
        0, "The number of hosts (nodes) to plan for or run on.", "as the ranks need", ge=1, le=2**20
    )
    address: NonEmptyString = define_optional_setting(
        "", "The rendezvous address: HOST:PORT of the first host.", "one host only"
    )
    min_hosts: int = define_optional_setting(
        0, "The minimum number of hosts with which training continues.", "more than half", ge=1
    )
    devices_per_host: int = define_optional_setting(
        0,
        "The number of devices on a host, or in one NVLink domain.",
        "8 GPUs, or this host's",
        ge=1,
        le=2**16,
    )
    memory_gib: float = define_optional_setting(
        0.0, "The device memory that a rank may use, in GiB.", "the device's", gt=0, le=1e6
    )
    host_memory_gib: float = define_optional_setting(
        0.0,
        "The main memory of a host, in GiB. It limits offloading.",
        "128 per GPU, or this host's",
        gt=0,
        le=1e6,
    )
    network: Literal["infiniband", "roce", "ethernet"] = define_optional_setting(
        "infiniband",
        "The interconnect between hosts; ethernet means TCP.",
        "typical for the device",
    )
    network_gbps: float = define_optional_setting(
        0.0,
        "The outbound bandwidth of a host over all its ports, in Gbit/s.",
        "typical for the device",
        ge=1e-3,
        le=1e7,
    )
    oversubscription: float = define_optional_setting(
        1.0,
        "The ratio of downlink to uplink bandwidth at a leaf switch of 32 hosts.",
        "1",
        ge=1,
        le=1e3,
    )
    file: NonEmptyString = define_optional_setting(
        "", "A file of measured throughput and bandwidth, as probe writes it.", "nominal values"
    )
    price: float = define_optional_setting(
        0.0, "The price of one device for an hour.", "no cost estimate", gt=0, le=1e9
    )
    mtbf_hours: float = define_optional_setting(
        50_000.0, "The mean time between failures of one device, in hours.", "50,000", ge=1, le=1e12
    )
    storage_gbps: float = define_optional_setting(
        0.0,
        "The write bandwidth of checkpoint storage, in Gbit/s.",
        "8 per host, up to 800",
        ge=1e-3,
        le=1e7,
    )
