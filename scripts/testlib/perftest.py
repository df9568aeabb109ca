# SPDX-License-Identifier: GPL-2.0
"""perftest's programs, and the figures that they print."""

import re
import time
from dataclasses import dataclass

from testlib import verbs
from testlib.node import CommandError, Node, wait_until

KERNEL_KIB = "awk '/^(Slab|VmallocUsed):/ { sum += $2 } END { print sum }' /proc/meminfo"


@dataclass(frozen=True)
class Rate:
    mib: float
    messages: float


@dataclass(frozen=True)
class Latency:
    """In microseconds."""

    median: float
    percentile_99: float


def command(node: Node, program: str) -> str:
    """iWARP has no other way to connect than the connection manager."""
    if node.provider == "siw":
        return f"{program} -F -R"
    return f"{program} -F -x {verbs.gid_index(node)}"


def _figures(client: Node, server: Node, program: str) -> list[float]:
    ready = verbs.CM_LISTENER if server.provider == "siw" else verbs.TCP_LISTENER
    # A loss on eth0 must not hold up the programs' own exchange.
    address = server.address("eth0" if server.provider == "siw" else "eth1")
    connect = f"{command(client, program)} {address}"
    output = verbs.meet(server, command(server, program), client, connect, ready)
    if found := re.search(r"^ \d+ +\d+ .*", output, re.MULTILINE):
        return list(map(float, found[0].split()[2:]))
    raise CommandError(f"{program} gave no figures:\n{output}")


def rate(
    client: Node, server: Node, operation: str, size: int, count: int, flags: str = ""
) -> Rate:
    _, mib, millions = _figures(
        client, server, f"ib_{operation}_bw -N -s {size} -n {count} {flags}"
    )
    return Rate(mib, millions * 1e6)


def timed_rate(
    client: Node, server: Node, operation: str, size: int, seconds: int, margin: int
) -> Rate:
    """The traffic also runs for `margin` seconds before the sample, and after it.

    perftest spins, which at the usual priority would take half of its guest from ksoftirqd.
    """
    program = f"chrt --idle 0 ib_{operation}_bw -s {size} -D {seconds + 2 * margin} -f {margin}"
    _, mib, millions = _figures(client, server, program)
    return Rate(mib, millions * 1e6)


def latency(client: Node, server: Node, operation: str, size: int, count: int) -> Latency:
    figures = _figures(client, server, f"ib_{operation}_lat -s {size} -n {count}")
    return Latency(figures[2], figures[5])


def idle_kib(client: Node, server: Node, pairs: int = 200) -> float:
    """The sender's kernel memory for each RC QP that has had its send queue full, and is idle."""

    def used(count: int) -> int:
        program = f"ib_write_bw -N -s 64 -q {count} -n 10000000 -u 20"
        job = server.background(command(server, program))
        server.run(f"until {verbs.TCP_LISTENER}; do sleep 0.1; done")
        device = f"{client.provider}0"
        before = verbs.counters(client, device)["rcvd_pkts"]
        sender = client.background(f"{command(client, program)} {server.address('eth1')}")
        wait_until(lambda: verbs.counters(client, device)["rcvd_pkts"] > before + 20 * count, 120)
        client.urgently("killall -STOP ib_write_bw")

        def is_still() -> bool:
            sent = verbs.counters(client, device)["sent_pkts"]
            time.sleep(2)
            return verbs.counters(client, device)["sent_pkts"] == sent

        wait_until(is_still, 120)
        kib = int(client.run(f"echo 2 >/proc/sys/vm/drop_caches; {KERNEL_KIB}").stdout)
        for node, program_job in (client, sender), (server, job):
            node.run("killall -q --wait -KILL ib_write_bw", check=False)
            program_job.kill()
        return kib

    few = used(1)
    return (used(1 + pairs) - few) / pairs
