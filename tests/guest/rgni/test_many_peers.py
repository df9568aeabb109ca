# SPDX-License-Identifier: GPL-2.0
"""One interface with 1,000 connections, and what they cost while they are idle."""

import time
from ipaddress import IPv4Address

import pytest

from testlib import fabric, memory
from testlib.api import number
from testlib.node import each, wait_until

# A device has at most 256 GIDs.
EACH, CROWDS = 250, 4
PEERS = EACH * CROWDS
KEEPALIVE_SECONDS, IDLE_SECONDS = 15, 60


def costs(node):
    threads = "$(pgrep rgni | sed 's|.*|/proc/&/status|')"
    text = node.run(
        f"""cat /sys/class/net/eth0/statistics/tx_packets
        awk '/^voluntary/ {{ n += $2 }} END {{ print n }}' {threads}
        awk '/^cpu / {{ print ($4 + $7 + $8) * 10 }}' /proc/stat"""
    ).stdout
    measured = dict(zip(["packets", "wakes", "kernel_ms"], map(int, text.split()), strict=True))
    return fabric.counters(node)["crowd0"] | measured | {"seconds": time.monotonic()}


@pytest.mark.soak
@pytest.mark.cluster(nodes=1 + CROWDS)
def test_a_thousand_connections(nodes, probes):
    server, *crowds = nodes
    load = f"modprobe rgni && insmod {probes}/crowd_probe.ko"

    def gather(node):
        first = IPv4Address(f"198.18.{node.number}.1")
        additions = "\n".join(f"address add {first + n}/32 dev eth0" for n in range(EACH))
        node.run("ip -batch -", stdin=additions)
        node.add_verbs_device()
        node.run(f"{load} first={int(first):#x} count={EACH}", timeout=600)
        server.run(f"ip route add {first - 1}/24 via {node.address()}")

    def greet(round_number):
        path = "/sys/module/crowd_probe/parameters/greet"
        each(crowds, lambda node: node.write(path, number(server)))
        wanted = round_number * PEERS
        wait_until(lambda: fabric.counters(server)["crowd0"]["immediate_received"] == wanted, 120)

    server.add_verbs_device()
    server.run(f"{load} first={number(server)} queue_entries=32768")
    each(crowds, gather)
    before, began = memory.kernel_kib(server), time.monotonic()
    greet(1)
    print(f"connected in {time.monotonic() - began:.1f} s")
    time.sleep(KEEPALIVE_SECONDS)
    print(f"{(memory.kernel_kib(server) - before) / PEERS:.0f} KiB a connection")

    start = costs(server)
    time.sleep(IDLE_SECONDS)
    spent = {name: value - start[name] for name, value in costs(server).items()}
    print({name: round(value) for name, value in spent.items() if value})
    keepalives = spent["keepalives"]
    assert abs(keepalives / PEERS - spent["seconds"] / KEEPALIVE_SECONDS) <= 1
    assert spent["frames_sent"] == keepalives and spent["handshakes"] == 0
    # Ours, the device's acknowledgements of theirs, and a tenth more for those that it repeats.
    assert spent["packets"] <= 1.1 * (keepalives + spent["frames_received"])
    # For the timer and the completion of each of ours, and for each of theirs.
    assert spent["wakes"] <= 2 * keepalives + spent["frames_received"]

    greet(2)
    assert fabric.objects(server)["crowd0"]["sessions"] == PEERS
    assert fabric.counters(server)["crowd0"]["sessions_started"] == PEERS
    assert [fabric.total(fabric.counters(node), "failures") for node in nodes] == [0] * len(nodes)
