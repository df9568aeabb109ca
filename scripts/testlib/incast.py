# SPDX-License-Identifier: GPL-2.0
"""Several senders on rroce into one receiver, whose link is slow."""

import json
import time
from collections import Counter
from collections.abc import Sequence

from testlib import perftest, verbs
from testlib.node import Node, each, wait_until

MEGABITS = 40
PACKET_BITS = 4096 * 8
IPERF_SERVER = "iperf3 -s -1 -D; until ss -ltn | grep -q :5201; do sleep 0.1; done"


def shape_arrivals(node: Node, qdisc: str, *, gro: bool = False) -> None:
    """Puts a qdisc where a switch would be: without `gro`, it sees rroce's single packets."""
    if not gro:
        node.stop_gro()
    node.run(
        f"""set -e
        modprobe ifb numifbs=1
        ip link set ifb0 mtu 9000 up
        tc qdisc add dev ifb0 root handle 1: {qdisc}
        tc qdisc add dev eth0 ingress
        tc filter add dev eth0 ingress matchall action mirred egress redirect dev ifb0"""
    )


def stop_shaping(node: Node) -> None:
    node.run("tc qdisc delete dev eth0 ingress && rmmod ifb")


def slow_down(receiver: Node, *, marks: bool) -> None:
    """A queue that marks packets, or one of 20 ms that drops what does not fit."""
    queue = "latency 1s" if marks else "latency 20ms"
    shape_arrivals(receiver, f"tbf rate {MEGABITS}mbit burst 32k {queue}")
    if marks:
        red = "red limit 2m min 40k max 160k avpkt 4200 burst 20 probability 0.2 ecn"
        receiver.run(f"tc qdisc add dev ifb0 parent 1:1 {red} bandwidth {MEGABITS}mbit")


def tcp_share(receiver: Node, sender: Node, seconds: int) -> float:
    """What a TCP flow gets of the link."""
    receiver.run(IPERF_SERVER)
    report = json.loads(sender.run(f"iperf3 -J -O 1 -t {seconds} -c {receiver.address()}").stdout)
    return float(report["end"]["sum_received"]["bits_per_second"]) / (MEGABITS * 1e6)


def start(receiver: Node, senders: Sequence[Node]) -> None:
    for sender in senders:
        # With events, which ib_write_bw lacks, no guest spins.
        program = f"ib_send_bw -e -N -u 18 -n 10000000 -p {verbs.TCP_PORT + sender.number}"
        listens = f"ss -ltn | grep -q :{verbs.TCP_PORT + sender.number}"
        serve = perftest.command(receiver, program)
        receiver.run(f"{serve} &>/dev/null & until {listens}; do sleep 0.2; done")
        sender.run(f"{perftest.command(sender, program)} {receiver.address('eth1')} &>/dev/null &")
    each(senders, lambda node: wait_until(lambda: verbs.counters(node)["sent_pkts"] > 500, 60))


def shares(senders: Sequence[Node], seconds: int) -> list[tuple[float, Counter[str]]]:
    """For each sender, its new payload as a share of the link, and how its counters grew."""

    def watch(sender: Node) -> tuple[float, Counter[str]]:
        before, start = Counter(verbs.counters(sender)), time.monotonic()
        time.sleep(seconds)
        grown = Counter(verbs.counters(sender)) - before
        bits = (grown["sent_pkts"] - grown["retransmitted_pkts"]) * PACKET_BITS
        return bits / (time.monotonic() - start) / (MEGABITS * 1e6), grown

    return each(senders, watch)


def run(
    receiver: Node, senders: Sequence[Node], seconds: int, *, marks: bool = True
) -> list[tuple[float, Counter[str]]]:
    """The `shares` of senders that start together."""
    slow_down(receiver, marks=marks)
    start(receiver, senders)
    return shares(senders, seconds)
