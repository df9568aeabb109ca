# SPDX-License-Identifier: GPL-2.0
"""One interface with many connections: making them, and what they cost while they are idle."""

import time
from ipaddress import IPv4Address
from itertools import pairwise

import pytest

from testlib import fabric, memory, perf, stand_in
from testlib.api import number
from testlib.node import Node, each, wait_until

# A device has at most 256 GIDs.
EACH, CROWDS = 250, 4
PEERS = EACH * CROWDS
CALLERS = 200
KEEPALIVE_SECONDS, IDLE_SECONDS = 15, 60
PARAMETERS = "/sys/module/crowd_probe/parameters"


def costs(node):
    threads = "$(pgrep rgni | sed 's|.*|/proc/&/status|')"
    text = node.run(
        f"""cat /sys/class/net/eth0/statistics/tx_packets
        awk '/^voluntary/ {{ n += $2 }} END {{ print n }}' {threads}
        awk '/^cpu / {{ print ($4 + $7 + $8) * 10 }}' /proc/stat"""
    ).stdout
    measured = dict(zip(["packets", "wakes", "kernel_ms"], map(int, text.split()), strict=True))
    return fabric.counters(node)["crowd0"] | measured | {"seconds": time.monotonic()}


def open_one(node: Node, probes: str, options: str) -> None:
    node.add_verbs_device()
    node.run(f"modprobe rgni && insmod {probes}/crowd_probe.ko first={number(node)} {options}")


def gather(node: Node, probes: str, count: int, server: Node) -> None:
    """Makes the node stand for `count` peers of the server."""
    first = IPv4Address(f"198.18.{node.number}.1")
    additions = "\n".join(f"address add {first + n}/32 dev eth0" for n in range(count))
    node.run("ip -batch -", stdin=additions)
    node.add_verbs_device()
    load = f"modprobe rgni && insmod {probes}/crowd_probe.ko"
    node.run(f"{load} first={int(first):#x} count={count}", timeout=600)
    server.run(f"ip route add {first - 1}/24 via {node.address()}")


@pytest.mark.cluster(nodes=3)
def test_slow_verbs_do_not_stall_a_connected_peer(nodes, probes, pytestconfig):
    server, crowd, regular = nodes
    open_one(server, probes, "queue_entries=32768")
    open_one(regular, probes, "chatter=1")
    gather(crowd, probes, CALLERS, server)
    regular.write(f"{PARAMETERS}/greet", number(server))
    wait_until(lambda: fabric.counters(server)["crowd0"]["immediate_received"] > 0)

    # The server's sessions, and the regular peer's round trips.
    samples: list[tuple[int, int]] = []

    def all_are_connected() -> bool:
        sessions = fabric.counters(server)["crowd0"]["sessions_started"]
        samples.append((sessions, fabric.counters(regular)["crowd0"]["immediate_sent"]))
        return sessions > CALLERS

    fabric.arm(server, "slow_verbs", "always")
    all_are_connected()
    crowd.write(f"{PARAMETERS}/greet", number(server))
    wait_until(all_are_connected, 120)
    slept = fabric.hits(server)["slow_verbs"]
    fabric.arm(server, "slow_verbs", "off")
    regular.write(f"{PARAMETERS}/chatter", "0")
    print(samples)

    # A QP is created and changed three times, and its peer needs an AH.
    assert slept >= 5 * CALLERS
    for (sessions, trips), (later_sessions, later_trips) in pairwise(samples):
        assert later_sessions - sessions < 10 or later_trips > trips
    # A shard that waited for those verbs would connect several peers between two round trips.
    # So does one whose CPU the handshakes take: in a burst, and throughout on the debug kernel.
    if not pytestconfig.getoption("--debug-kernel"):
        (sessions, trips), (last_sessions, last_trips) = samples[1], samples[-1]
        assert last_trips - trips > last_sessions - sessions
    assert fabric.counters(regular)["crowd0"]["failures"] == 0


@pytest.mark.soak
@pytest.mark.cluster(nodes=3)
@pytest.mark.parametrize("personality", stand_in.PERSONALITIES)
def test_500_connections_outlive_their_adapter(nodes, probes, personality):
    server, *crowds = nodes

    def greet():
        each(crowds, lambda node: node.write(f"{PARAMETERS}/greet", number(server)))

    def received():
        return fabric.counters(server)["crowd0"]["immediate_received"]

    stand_in.add([server], personality)
    open_one(server, probes, "queue_entries=32768")
    each(crowds, lambda node: gather(node, probes, EACH, server))
    greet()
    wait_until(lambda: received() == 2 * EACH, 120)
    perf.serve([server, crowds[0]])
    options = "--op put --size 64k --depth 2 --seconds 3600"
    checked = perf.Runs(server, [perf.command(crowds[0], options)])
    wait_until(lambda: fabric.counters(server)["perf2"]["puts"] > 10)

    began = time.monotonic()
    with stand_in.failing(server):
        greet()
    returned = time.monotonic()
    puts = fabric.counters(server)["perf2"]["puts"]
    wait_until(lambda: fabric.counters(server)["perf2"]["puts"] > puts + 10, 60)
    flowing = time.monotonic() - returned
    wait_until(lambda: received() >= 4 * EACH, 60)
    heard = time.monotonic() - returned
    print(f"back after {returned - began:.1f} s, flowing +{flowing:.1f} s, heard +{heard:.1f} s")
    # The driver waits for us. 200 ms for each connection would take 100 s.
    assert returned - began < 20
    assert max(flowing, heard) < 5

    checked.interrupt()
    perf.assert_clean(checked.wait())
    assert received() == 4 * EACH
    assert fabric.counters(server)["crowd0"]["sessions_started"] == 2 * EACH


@pytest.mark.soak
@pytest.mark.cluster(nodes=1 + CROWDS)
def test_a_thousand_connections(nodes, probes):
    server, *crowds = nodes

    def greet(round_number):
        each(crowds, lambda node: node.write(f"{PARAMETERS}/greet", number(server)))
        wanted = round_number * PEERS
        wait_until(lambda: fabric.counters(server)["crowd0"]["immediate_received"] == wanted, 120)

    open_one(server, probes, "queue_entries=32768")
    each(crowds, lambda node: gather(node, probes, EACH, server))
    before, began = memory.kernel_kib(server), time.monotonic()
    greet(1)
    print(f"connected in {time.monotonic() - began:.1f} s")
    time.sleep(KEEPALIVE_SECONDS)
    print(f"{(memory.kernel_kib(server) - before) / PEERS:.0f} KiB a connection")

    start = costs(server)
    time.sleep(IDLE_SECONDS)
    spent = {name: value - start[name] for name, value in costs(server).items()}
    print({name: round(value) for name, value in spent.items() if value})
    # A frame that returns credits puts the next keepalive off, and so counts as one.
    keepalives = spent["frames_sent"]
    assert abs(keepalives / PEERS - spent["seconds"] / KEEPALIVE_SECONDS) <= 1
    assert spent["keepalives"] >= 0.99 * keepalives and spent["handshakes"] == 0
    # Ours, the device's acknowledgements of theirs, and a tenth more for those that it repeats.
    assert spent["packets"] <= 1.1 * (keepalives + spent["frames_received"])
    # For the timer and the completion of each of ours, and for each of theirs.
    assert spent["wakes"] <= 2 * keepalives + spent["frames_received"]

    greet(2)
    assert fabric.objects(server)["crowd0"]["sessions"] == PEERS
    assert fabric.counters(server)["crowd0"]["sessions_started"] == PEERS
    assert [fabric.total(fabric.counters(node), "failures") for node in nodes] == [0] * len(nodes)
