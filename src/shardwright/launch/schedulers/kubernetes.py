"""A Kubernetes indexed Job with a pod for each host, with its Service and NetworkPolicy."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardwright.errors import InputError

_RENDEZVOUS_PORT = 29400
_QUANTITY_PATTERN = r"\d+(\.\d+)?([KMGTPE]i|[mkMGTPE])?"
# The first host is the one that has the rendezvous address, and DNS lags behind a new pod.
_WAIT_FOR_DNS_SCRIPT = (
    '[ "$JOB_COMPLETION_INDEX" != 0 ] || until getent ahostsv4 "$0" | grep -qwF "$POD_IP"; '
    'do echo "Waiting for DNS to resolve $0 to this pod"; sleep 2; done; exec "$@"'
)


@dataclass(frozen=True)
class KubernetesOptions:
    """The options of `shardwright submit kubernetes`."""

    image: str = ""
    claim: str = ""  # the name of a PersistentVolumeClaim
    mount: str = "/workspace"  # its mount path, and the working directory
    env: Sequence[str] = ()  # NAME=VALUE
    secret: Sequence[str] = ()
    resource: Sequence[str] = ()  # NAME=AMOUNT

    def render_manifest(
        self,
        flags: list[str],
        job_name: str,
        host_count: int,
        gpus_per_host: int,
        save_seconds: int,
        marker: str,
    ) -> str:
        """Return a manifest that runs `shardwright train` with `flags`.

        It is JSON, because YAML can parse a string as a number or a boolean. `save_seconds` is
        the termination grace period, and `marker` identifies the file as generated.
        """
        if not re.fullmatch(r"\S+", self.image):
            raise InputError("--image is required: name one that has shardwright installed")
        # A pod's name has up to 63 characters, including the suffix with its index.
        if not re.fullmatch(r"[a-z]([a-z0-9-]{0,53}[a-z0-9])?", job_name):
            raise InputError(
                f"--name {job_name!r}: use up to 55 of a-z, 0-9 and -, starting with a letter"
            )
        command = ["shardwright", "train"]
        if host_count > 1:
            first_host = f"{job_name}-0.{job_name}"
            command = ["sh", "-c", _WAIT_FOR_DNS_SCRIPT, first_host, *command]
            address = f"{first_host}:{_RENDEZVOUS_PORT}"
            flags = [*flags, f"--cluster.hosts={host_count}", f"--cluster.address={address}"]
        pod_spec = self._build_pod_spec(command, flags, gpus_per_host) | {
            "subdomain": job_name,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": save_seconds,
            "shareProcessNamespace": True,  # provides a PID 1 that reaps orphaned processes
        }
        labels = {"shardwright/job": job_name}
        service_spec = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": labels,
            "ports": [{"name": "rendezvous", "port": _RENDEZVOUS_PORT}],
        }
        # Gloo and NCCL listen on ephemeral ports, so the job's pods may reach all ports.
        job_pods = {"podSelector": {"matchLabels": labels}}
        policy_spec = job_pods | {"policyTypes": ["Ingress"], "ingress": [{"from": [job_pods]}]}
        metadata = {"name": job_name, "annotations": {"kubernetes.io/description": marker}}
        resources = [  # kubectl applies them in order, so no pod starts without the policy
            ("networking.k8s.io/v1", "NetworkPolicy", policy_spec),
            ("v1", "Service", service_spec),
            ("batch/v1", "Job", _build_job_spec(pod_spec, labels, host_count)),
        ]
        items = [
            {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}
            for api_version, kind, spec in resources
        ]
        return json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=2) + "\n"

    def _build_pod_spec(
        self, command: list[str], flags: list[str], gpu_count: int
    ) -> dict[str, Any]:
        volumes: list[dict[str, Any]] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
        mounts = [{"name": "shm", "mountPath": "/dev/shm"}]
        variables = {}
        if self.claim:
            volumes.append({"name": "run", "persistentVolumeClaim": {"claimName": self.claim}})
            mounts.append({"name": "run", "mountPath": self.mount})
            # Otherwise each new pod would tokenize the data again.
            variables["XDG_CACHE_HOME"] = f"{self.mount}/.cache"
        variables |= _parse_assignments("--env", self.env, "VALUE", ".*")
        limits = {"nvidia.com/gpu": str(gpu_count)} if gpu_count else {}
        limits |= _parse_assignments("--resource", self.resource, "AMOUNT", _QUANTITY_PATTERN)
        pod_ip = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        environment = [
            {"name": name, "value": _escape_variables(value)} for name, value in variables.items()
        ]
        container = {
            "name": "train",
            "image": self.image,
            "command": command,
            "args": [_escape_variables(flag) for flag in flags],
            "workingDir": self.mount,
            "env": [pod_ip, *environment],
            "envFrom": [{"secretRef": {"name": name}} for name in self.secret],
            "resources": {"limits": limits},
            "volumeMounts": mounts,
        }
        if any("rdma" in name for name in limits):  # RDMA pins more memory than the default limit
            container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
        return {"containers": [container], "volumes": volumes}


def _build_job_spec(
    pod_spec: dict[str, Any], labels: dict[str, str], host_count: int
) -> dict[str, Any]:
    # The trainer exits with 75 after an interruption, and with 2 on invalid input.
    failure_rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [75]}},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2]}},
    ]
    return {
        "completionMode": "Indexed",
        "completions": host_count,
        "parallelism": host_count,
        # Exit status 1 may be a fault of one host. If all hosts fail, new pods are tried once.
        "backoffLimit": host_count,
        "podFailurePolicy": {"rules": failure_rules},
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]},  # other hosts may have left
        "template": {"metadata": {"labels": labels}, "spec": pod_spec},
    }


def _parse_assignments(
    option: str, assignments: Sequence[str], value_metavar: str, value_pattern: str
) -> dict[str, str]:
    for assignment in assignments:
        if not re.fullmatch(rf"[\w./-]+={value_pattern}", assignment, re.DOTALL):
            raise InputError(f"{option} {assignment!r}: write it as NAME={value_metavar}")
    return dict(assignment.split("=", 1) for assignment in assignments)


def _escape_variables(text: str) -> str:
    """Kubernetes expands $(NAME), and reads $$ as $."""
    return text.replace("$", "$$")
