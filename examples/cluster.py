"""Runs train_lm.py on several devices, in one process or several on this machine."""

import argparse
import socket
import subprocess
import sys
import time

import jax

LOOPBACK = "127.0.0.1"


def launch(processes: int) -> int:
    """Runs this command once for each process. Returns the exit status of the first that fails, or 0."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, *sys.argv, "--worker"]
    workers = [
        subprocess.Popen([*command, str(index), str(port)], stdout=subprocess.DEVNULL if index else None)
        for index in range(processes)
    ]
    try:
        while None in (statuses := [worker.poll() for worker in workers]) and not any(statuses):
            time.sleep(0.1)
        return next(filter(None, statuses), 0)
    finally:
        for worker in workers:  # The others would wait minutes for one that has failed.
            worker.kill()


def join(options: argparse.Namespace) -> jax.sharding.Mesh:
    jax.config.update("jax_num_cpu_devices", options.devices // options.processes)
    if options.worker:
        index, port = options.worker
        address = f"{LOOPBACK}:{port}"
        jax.distributed.initialize(
            address,
            options.processes,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    if jax.device_count() < options.devices:
        raise SystemExit(f"--devices {options.devices} is more than the {jax.device_count()} that JAX has")
    return jax.make_mesh((options.devices,), ("data",), (jax.sharding.AxisType.Explicit,))
