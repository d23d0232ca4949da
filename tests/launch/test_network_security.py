"""Authentication of a job's stores and messages, on loopback, against stores that tests start."""

import base64
import contextlib
import json
import math
import os
import pickle
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from shardwright.checkpoint.manifest import DamagedCheckpointError, Progress
from shardwright.errors import InputError, RunError
from shardwright.job import host_fingerprint
from shardwright.launch import endpoint, job_secret
from shardwright.launch.elastic.failure import Failure
from shardwright.launch.elastic.rendezvous import HostRendezvous
from shardwright.launch.rank_rendezvous import connect_to_supervisor
from shardwright.layout.hardware import get_host_memory_bytes
from shardwright.parallel import messages
from shardwright.parallel.bootstrap import summarize_hosts
from shardwright.parallel.messages import MessageCodec
from shardwright.parallel.plain_data import decode_value, encode_value
from shardwright.runtime import torch_compat
from shardwright.settings.load import load_settings
from shardwright.training.huggingface.isolation import Batching
from tests.support import harness

needs_tls = pytest.mark.skipif(not torch_compat.SUPPORTS_STORE_TLS, reason="TCPStore has no TLS")
TIMEOUT = timedelta(seconds=60)


class MarkerPayload:
    """Unpickling this creates the directory `path`."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_plain_data_keeps_values_and_types():
    settings = load_settings({"run.from": "base", "train.steps": 5, "data.train": ["a"]}, {})
    progress = Progress(step=3, loss_scale=(2.0, 1))
    progress.missed["mutated"] = 1
    value = {(1, "a"): [None, True, 2**70, math.inf, b"\0\xff", {3}], 7: Path("a"), "dict": ()}
    value["typed"] = [torch.bfloat16, Batching.PADDED]
    records = [
        settings,
        progress,
        Failure("peer", "text"),
        DamagedCheckpointError("why"),
        np.float32(0.5),
    ]
    decoded, *decoded_records = decode_value(encode_value([value, *records]))
    assert decoded == value
    assert decoded_records[0].given() == settings.given()
    assert decoded_records[1].model_dump() == progress.model_dump()
    assert list(map(repr, decoded_records[2:])) == [*map(repr, records[2:4]), "0.5"]
    with pytest.raises(TypeError, match="Tensor is not plain data"):
        encode_value([torch.zeros(1)])


def test_plain_data_carries_a_users_error_as_its_base_class():
    class DatasetError(InputError):
        pass

    decoded = decode_value(encode_value(DatasetError(OSError("no such sample"))))
    assert repr(decoded) == repr(InputError("no such sample"))


def test_plain_data_cannot_name_code(tmp_path):
    marker = tmp_path / "marker"
    type_names = ["os:mkdir", "shardwright.files:make_directory", "shardwright.files:Path"]
    type_names += ["shardwright.checkpoint.run_directory:RunDirectory", "shardwright.__main__:main"]
    payloads = [json.dumps({name: [str(marker)]}).encode() for name in type_names]
    payloads += [pickle.dumps(MarkerPayload(marker)), b"[" * 10**6, b"{}"]
    for payload in payloads:
        with pytest.raises(RunError, match="not valid plain data"):
            decode_value(payload)
    assert not marker.exists()


def receive_forged_messages(world, marker):
    """Rank 0 acts as a peer without the key. Returns the error of each receiving function."""
    forged = pickle.dumps(MarkerPayload(marker))
    forged_tensor = torch.frombuffer(bytearray(forged), dtype=torch.uint8)
    errors = {}

    def record_error(name, receive):
        if world.rank == 0:
            dist.broadcast(torch.tensor([len(forged)]), 0)
            dist.broadcast(forged_tensor, 0)
            return
        with pytest.raises(RunError) as caught:
            receive()
        errors[name] = str(caught.value)

    record_error("run_on_rank_zero", lambda: world.run_on_rank_zero(list))
    record_error("torch", lambda: dist.broadcast_object_list([None], 0))
    with MessageCodec(None).guard_object_collectives():
        record_error("torch without a key", lambda: dist.broadcast_object_list([None], 0))
    if world.rank == 0:
        messages.all_gather_bytes(MessageCodec(b"other key").encode(0), None, world.device)
    else:
        record_error("gather_objects", lambda: world.gather_objects(1))
    tensors = [None, None]
    dist.all_gather_object(tensors, torch.tensor(world.rank))
    return errors, [int(tensor) for tensor in tensors], world.gather_objects("x" * world.rank)


def test_ranks_reject_unsigned_messages(tmp_path):
    marker = tmp_path / "marker"
    results = harness.run_on_ranks(2, {"forged": (receive_forged_messages, marker)})["forged"]
    errors, signed_objects, gathered = results[1]
    assert "not valid plain data" in errors.pop("torch without a key")
    assert errors.keys() == {"run_on_rank_zero", "torch", "gather_objects"}
    assert all("not signed with this job's secret" in message for message in errors.values())
    assert (signed_objects, gathered) == ([0, 1], ["", "x"])
    assert not marker.exists()


@contextlib.contextmanager
def open_host(port, secret_path, host_count=2, host_timeout=5.0, seed="0"):
    with mock.patch.dict(os.environ), endpoint.open_endpoint(f"127.0.0.1:{port}") as host_endpoint:
        host_counts = range(host_count, host_count + 1)
        hosts = HostRendezvous(
            host_endpoint,
            host_counts,
            host_timeout,
            {"host": "test", "run.seed": seed},
            secret_path,
        )
        try:
            yield hosts
        finally:
            hosts.close()


@needs_tls
def test_only_hosts_that_read_the_secret_reach_the_store(tmp_path):
    port, secret_path = harness.find_free_port(), tmp_path / "secret"
    secret_path.write_text("of a job that was killed")
    with open_host(port, secret_path) as first_host:
        assert stat.S_IMODE(secret_path.stat().st_mode) == 0o600
        with pytest.raises(dist.DistStoreError, match="requires TLS"):
            dist.TCPStore("127.0.0.1", port, timeout=TIMEOUT)
        (tmp_path / "wrong").write_text("0" * 64)
        for other_path in (tmp_path / "wrong", tmp_path / "missing", None):
            expected_error = pytest.raises(InputError, match="or do not share that storage")
            with (
                open_host(port, other_path, host_timeout=0.2) as unauthenticated_host,
                expected_error,
            ):
                unauthenticated_host.join_next_round(lambda: False)
        expected_error = pytest.raises(InputError, match=r"the hosts differ in run\.seed")
        with open_host(port, secret_path, seed="1") as other_job, expected_error:
            other_job.join_next_round(lambda: False)
        with open_host(port, secret_path) as second_host, ThreadPoolExecutor() as pool:
            list(
                pool.map(
                    lambda hosts: hosts.join_next_round(lambda: False), (first_host, second_host)
                )
            )
            assert (first_host.host_index, second_host.host_index) == (0, 1)
            assert first_host.get_rank_store() == second_host.get_rank_store()
    assert not secret_path.exists()


@needs_tls
def test_a_key_in_the_environment_authenticates_a_job_without_storage(monkeypatch):
    port = harness.find_free_port()
    monkeypatch.setenv("TORCH_TCPSTORE_TLS_PSK", "k" * 32)
    with open_host(port, None, host_count=1) as hosts:
        hosts.join_next_round(lambda: False)
        first_key, second_key = (
            connect_to_supervisor(hosts.get_rank_store()).message_key for _ in range(2)
        )
        assert first_key and first_key == second_key
        monkeypatch.delenv("TORCH_TCPSTORE_TLS_PSK")
        with pytest.raises(dist.DistStoreError, match="requires TLS"):
            dist.TCPStore("127.0.0.1", port, timeout=TIMEOUT)


def test_a_store_without_tls_never_holds_the_message_key(monkeypatch):
    monkeypatch.setenv("TORCH_TCPSTORE_TLS_PSK", "k" * 32)
    monkeypatch.setattr(torch_compat, "SUPPORTS_STORE_TLS", False)
    with open_host(harness.find_free_port(), None, host_count=1) as hosts:
        hosts.join_next_round(lambda: False)
        rendezvous = connect_to_supervisor(hosts.get_rank_store())
        assert rendezvous.message_key is None
        assert not rendezvous.store.check(["message-key"])


def test_hosts_do_not_exchange_the_credentials_in_a_url():
    settings = load_settings({"checkpoint.url": "sftp://user:password@storage/run"}, {})
    assert host_fingerprint.fingerprint_settings(settings)["checkpoint.url"] == "sftp://storage/run"


def test_the_rendezvous_does_not_unpickle_an_unauthenticated_store(tmp_path):
    port, marker = harness.find_free_port(), tmp_path / "marker"
    with open_host(port, None, host_count=1) as hosts:
        state = base64.b64encode(pickle.dumps(MarkerPayload(marker))).decode()
        dist.TCPStore("127.0.0.1", port, timeout=TIMEOUT).set("torch.rendezvous.shardwright", state)
        with pytest.raises(RunError, match="data that no host of this job wrote"):
            hosts.join_next_round(lambda: False)
    assert not marker.exists()


def test_the_secret_is_in_the_storage_that_hosts_must_share(tmp_path, monkeypatch):
    def get_path(task, changes):
        return job_secret.get_secret_path(task, load_settings({"run.dir": tmp_path, **changes}, {}))

    assert get_path("train", {}) == tmp_path / ".job-secret"
    remote_path = get_path("train", {"checkpoint.url": "memory://secret-test/run"})
    with job_secret.create_secret(remote_path) as secret:
        assert str(remote_path) == "memory://secret-test/run/.job-secret"
        assert job_secret.read_secret(remote_path) == secret
    assert not remote_path.exists()
    assert get_path("train", {"checkpoint.every": 0}) is None
    assert get_path("probe", {}) is None
    monkeypatch.setenv("TORCH_TCPSTORE_TLS_PSK", "k" * 32)
    assert get_path("train", {}) is None


@pytest.mark.parametrize(("host", "expected"), [("localhost", "127.0.0.1"), ("127.0.0.2",) * 2])
def test_a_listener_binds_only_the_given_address(host, expected):
    with endpoint.create_listener(host, 0) as listener:
        assert listener.getsockname()[0] == expected


def test_a_host_name_is_bound_at_the_address_that_it_resolves_to():
    resolved = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("192.0.2.1", 29400))]
    with (
        mock.patch("socket.getaddrinfo", return_value=resolved),
        mock.patch("socket.create_server") as create_server,
    ):
        endpoint.create_listener("first-host", 29400)
    assert create_server.call_args.args == (("192.0.2.1", 29400),)


@pytest.mark.parametrize(
    ("host_ids", "expected"),
    [("aabb", (2, True)), ("abc", (1, True)), ("abab", (2, False)), ("abb", (2, False))],
)
def test_ranks_are_counted_by_host(host_ids, expected):
    assert summarize_hosts(list(host_ids)) == expected


# A rank with only the four variables that PyTorch requires of a launcher.
LAUNCHED_RANK_PROGRAM = """
import json, sys, psutil, torch.distributed as dist
from pathlib import Path
from shardwright.launch.worker import ProbeJob, enter_world
from shardwright.runtime.control_channel import ControlChannel
from shardwright.settings.load import load_settings

job = ProbeJob(load_settings({"run.dir": sys.argv[1], "train.device": "cpu"}, {}))
with enter_world(job, "env://", ControlChannel(Path(sys.argv[1])), "train") as world:
    connections = psutil.Process().net_connections()
    report = {"listening": [item.laddr.ip for item in connections if item.status == "LISTEN"]}
    try:
        dist.TCPStore("127.0.0.1", world.store.port)
    except dist.DistStoreError as error:
        report["client_error"] = str(error)
    report |= {"memory_bytes": world.hardware.memory_bytes, "ranks_per_host": world.ranks_per_host}
    print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def launched_ranks(tmp_path_factory):
    command = [sys.executable, "-c", LAUNCHED_RANK_PROGRAM, tmp_path_factory.mktemp("run")]
    variables = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(harness.find_free_port()),
    }
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in "01":
            env = os.environ | variables | {"RANK": rank}
            processes.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE))
            stack.callback(processes[-1].kill)
        return [json.loads(process.communicate()[0]) for process in processes]


def test_ranks_without_local_world_size_share_the_memory_of_their_host(launched_ranks):
    for report in launched_ranks:
        assert report["memory_bytes"] == get_host_memory_bytes() // 2
        assert report["ranks_per_host"] == 2


def test_ranks_of_a_launcher_listen_only_on_loopback(launched_ranks):
    assert {ip for report in launched_ranks for ip in report["listening"]} == {"127.0.0.1"}


@needs_tls
def test_the_store_of_a_launchers_ranks_is_authenticated(launched_ranks):
    assert all("requires TLS" in report["client_error"] for report in launched_ranks)
