"""Simulated hosts: network namespaces on one bridge. This needs root and iproute2."""

import contextlib
import os
import subprocess


def run_ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


def get_host_address(host):
    return f"10.77.0.{host + 1}"


class Network(contextlib.ExitStack):
    """On exit, kills the processes that it started and deletes its namespaces."""

    def __init__(self, host_count, bandwidth=None):
        """`bandwidth`, such as `100mbit`, limits each host's outgoing traffic."""
        super().__init__()
        self.switch_namespace = f"sw{os.getpid()}-switch"
        self.host_namespaces = [f"sw{os.getpid()}-{host}" for host in range(host_count)]
        for namespace in (self.switch_namespace, *self.host_namespaces):
            run_ip(f"netns add {namespace}")
            self.callback(run_ip, f"netns delete {namespace}")
        run_ip(f"-n {self.switch_namespace} link add bridge0 up type bridge")
        for host, namespace in enumerate(self.host_namespaces):
            run_ip(
                f"-n {self.switch_namespace} link add port{host} up master bridge0 "
                f"type veth peer name eth0 netns {namespace}"
            )
            run_ip(f"-n {namespace} address add {get_host_address(host)}/24 dev eth0")
            for device in ("lo", "eth0"):
                run_ip(f"-n {namespace} link set {device} up")
            if bandwidth:
                run_ip(
                    f"netns exec {namespace} tc qdisc add dev eth0 "
                    f"root tbf rate {bandwidth} burst 32kb latency 50ms"
                )

    def _wrap_command(self, host, command):
        return ["ip", "netns", "exec", self.host_namespaces[host], *map(str, command)]

    def start_process(self, host, command, **options):
        process = subprocess.Popen(self._wrap_command(host, command), **options)
        self.callback(process.kill)
        return process

    def set_connected(self, host, is_connected):
        """A disconnected host's packets are dropped silently, as when a switch fails."""
        master = "master bridge0" if is_connected else "nomaster"
        run_ip(f"-n {self.switch_namespace} link set port{host} {master}")

    def read_sent_bytes(self, host):
        command = ["cat", "/sys/class/net/eth0/statistics/tx_bytes"]
        return int(subprocess.check_output(self._wrap_command(host, command)))
