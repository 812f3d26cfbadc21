import socket
import sys

import psutil
import pytest

from energon_mm.core.errors import ConfigError
from energon_mm.data.ray_pool import open_ray_pool

PROGRAM = """
import os, signal, sys
from pathlib import Path
from energon_mm.core.errors import ConfigError, DataError
from energon_mm.data.ray_pool import open_ray_pool
marker, stdout = Path(sys.argv[2]), sys.stdout
def square(number):
    if number == -1:
        raise ConfigError("number is -1")
    if number == -2 or (number == 3 and not marker.exists()):
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return number * number
try:
    with open_ray_pool(sys.argv[1]) as pool:
        print(pool.worker_count, list(pool.map(square, range(6))), file=stdout)
        try:
            list(pool.map(square, [-1, 1, 2]))
        except ConfigError as error:
            print(repr(error), file=stdout)
        list(pool.map(square, [-2]))
except (ConfigError, DataError) as error:
    print(repr(error))
"""


@pytest.mark.slow
def test_results_are_ordered_killed_calls_are_retried_and_errors_keep_their_type(ray_cluster, tmp_path):
    result = ray_cluster.run_python("-c", PROGRAM, ray_cluster.address, tmp_path / "killed")
    assert result.stdout.splitlines() == [
        "2 [0, 1, 4, 9, 16, 25]",
        "ConfigError('number is -1')",
        "DataError('a Ray worker was killed in each of 4 attempts; if memory ran out, lower --workers')",
    ], result.stderr


@pytest.mark.slow
def test_a_closed_port_is_reported(ray_cluster):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"
        assert f"cannot connect to --ray-address {address}" in ray_cluster.run_python("-c", PROGRAM, address, "").stdout


@pytest.mark.slow
def test_the_test_cluster_uses_only_loopback_and_has_no_api_server(ray_cluster):
    hosts, commands = set(), []
    for process in ray_cluster.head_process.children(recursive=True):
        try:
            commands += process.cmdline()
            hosts |= {end.ip for entry in process.net_connections() for end in (entry.laddr, entry.raddr) if end}
        except psutil.NoSuchProcess:
            continue
    assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not any(argument.endswith("dashboard.py") for argument in commands)


def test_a_missing_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match=r"install energon-mm\[ray\]"), open_ray_pool("auto"):
        pass
