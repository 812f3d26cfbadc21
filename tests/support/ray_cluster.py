"""A real Ray cluster of one node that listens on loopback and contacts no other host."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

# Even with the dashboard and usage statistics off, Ray's API server queries cloud metadata addresses and sends one
# report. `ray start` cannot omit that server, so this program does. A ray_bootstrap_config.yaml in HOME and an empty
# report URL disable the same requests, in case a later Ray starts the server by another method.
HEAD_NODE_PROGRAM = """
import sys
from ray._private.node import Node
from ray.cluster_utils import Cluster
assert hasattr(Node, "start_api_server")
Node.start_api_server = lambda *arguments, **options: None
cluster = Cluster()
cluster.add_node(
    node_ip_address="127.0.0.1", num_cpus=2, num_gpus=0, resources={"TPU": 0}, object_store_memory=200 << 20,
    include_dashboard=False, no_monitor=True, plasma_directory=sys.argv[1],
)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@dataclass
class RayCluster:
    address: str
    #: The environment of each process that connects. Ray replaces signal handlers, so pytest's process must not.
    environment: dict[str, str]
    head_process: psutil.Process

    def run_python(self, *arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=300, **options)

    def list_busy_workers(self):
        """Return the worker processes that are running a call of `RayPool.map`."""
        workers = []
        for process in self.head_process.children(recursive=True):
            with suppress(psutil.Error):
                if "ray::_call_function" in " ".join(process.cmdline()):
                    workers.append(process)
        return workers


@pytest.fixture(scope="module")
def ray_cluster():
    # The paths of Ray's Unix sockets are limited to 107 bytes, which pytest's directories exceed.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as directory:
        Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": directory,
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_AUTH_MODE": "token",
            "RAY_TMPDIR": directory,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            # On every platform, this selects loopback. Ray otherwise finds its address with a socket to 8.8.8.8.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_memory_monitor_refresh_ms": "0",
        }
        command = [sys.executable, "-c", HEAD_NODE_PROGRAM, directory]
        with psutil.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as head:
            address = next(line.split()[1] for line in head.stdout if line.startswith("address "))
            yield RayCluster(address, environment, head)
