# SPDX-License-Identifier: GPL-2.0
"""Verified traffic from rgni-perf."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from testbed.node import TIMEOUT, CommandError, Node, wait_until


@contextmanager
def server(node: Node, interface: str = "eth0") -> Iterator[None]:
    job = node.background(f"exec rgni-perf serve {interface}")
    wait_until(
        lambda: not job.running or node.succeeds("test -d /sys/module/rgni_perf"), 60, "rgni_perf"
    )
    try:
        if not job.running:
            job.wait()
        yield
    finally:
        job.kill()


def run(
    client: Node, peer: Node, op: str, *, interface: str = "eth0", seconds: int = 2, **flags: int
) -> Any:
    """Runs rgni-perf with flags such as size and depth, and returns its JSON. Errors raise."""
    command = (
        f"rgni-perf run {interface} {peer.address(interface)} --op {op} --seconds {seconds} --json"
    )
    command += "".join(f" --{name} {value}" for name, value in flags.items())
    result = json.loads(client.run(command, timeout=seconds + TIMEOUT).stdout)
    if result["errors"] or not result["ops"]:
        raise CommandError(f"{command}\n{result}")
    return result
