# SPDX-License-Identifier: GPL-2.0
"""rroce's batching, loss recovery, congestion control and turns, each on and off."""

import re
import time
from collections import Counter

import pytest

from testlib import incast, perftest, verbs
from testlib.node import each, wait_until

soak = pytest.mark.soak
BOTH_WAYS = pytest.mark.parametrize("on", [True, False], ids=["on", "off"])


def start(nodes, **options):
    each(nodes, lambda node: node.modprobe("rdma_rroce", **options))
    verbs.add_devices(nodes, ["rroce"] * len(nodes))
    # The core asks for a neighbour only once, so that must come before any loss.
    for peer in nodes[1:]:
        nodes[0].run(f"echo >/dev/udp/{peer.address()}/9")


@BOTH_WAYS
def test_batches(nodes, on):
    start(nodes, **({} if on else {"batch": 1}))
    verbs.exchange(*nodes)
    counted = verbs.counters(nodes[1])
    shared = counted["sent_pkts"] - counted["sent_batches"]
    assert shared > 100 if on else shared == 0
    assert verbs.counters(nodes[0])["rcvd_pkts"] == counted["sent_pkts"]
    assert verbs.counters(nodes[0])["icrc_errors"] == 0


@BOTH_WAYS
def test_a_stream_of_posts_shares_doorbells(nodes, on):
    near, far = nodes
    start(nodes, **({} if on else {"cork": 0}))
    # So that answers are slower than posts on any host, and on the debug kernel.
    far.netem("delay 150ms")
    perftest.rate(near, far, "write", 64, 500, "-t 64 -u 18")
    counted = verbs.counters(near)
    assert (counted["sent_batches"] < 450) == on, counted


@BOTH_WAYS
def test_fast_recovery(nodes, on):
    near, far = nodes
    start(nodes, fast_recovery=int(on))
    incast.shape_arrivals(far, "netem limit 10000 loss 1%")
    perftest.rate(near, far, "write", 1 << 16, 200, "-u 16")
    lost = int(re.findall(r"dropped (\d+)", far.run("tc -s qdisc show dev ifb0").stdout)[0])
    counted = verbs.counters(near)
    # A probe sends two packets, also if the peer was only slow.
    repeated = counted["retransmitted_pkts"] - 2 * counted["ack_probes"]
    assert lost > 5 and (repeated < 4 * lost) == on, counted
    assert on or counted["ack_probes"] == 0
    assert bool(verbs.counters(far)["sent_sacks"]) == on


@BOTH_WAYS
def test_marks_are_answered(nodes, on):
    near, far = nodes
    start(nodes, ecn=int(on))
    # It marks what is ECN-capable, and drops the rest.
    incast.shape_arrivals(far, "netem limit 10000 loss 2% ecn")
    perftest.rate(near, far, "write", 1 << 16, 100, "-u 16")
    sender, receiver = each(nodes, verbs.counters)
    assert bool(receiver["rcvd_ecn_marks"]) == bool(sender["rcvd_cnp"]) == on
    assert sender["rcvd_cnp"] == receiver["sent_cnp"] and receiver["icrc_errors"] == 0
    assert bool(receiver["out_of_seq_request"]) != on


@BOTH_WAYS
def test_the_window_grows_on_a_long_path(nodes, on):
    near, far = nodes
    start(nodes, **({} if on else {"window_kib": 256}))
    incast.shape_arrivals(far, "netem limit 10000 delay 400ms")
    sampler = far.background("while sleep 0.05; do tc -s qdisc show dev ifb0; done")
    perftest.rate(near, far, "write", 1 << 16, 96 if on else 16, "-t 16 -u 20")
    most = max(map(int, re.findall(r"backlog \S+ (\d+)p", sampler.kill().stdout)))
    # The first window has 128 packets, and the limit 64. Probes and ARP come on top.
    assert most > 150 if on else 0 < most <= 96


@soak
@pytest.mark.cluster(nodes=4)
def test_three_senders_slow_down_before_anything_is_lost(nodes):
    start(nodes)
    for _, counted in incast.run(nodes[0], nodes[1:], seconds=4):
        assert counted["rcvd_cnp"] and counted["sent_pkts"] > 100
        assert counted["rcvd_seq_err"] == counted["ack_timeouts"] == 0


@pytest.mark.parametrize(
    ("pairs", "backlog_kib"), [(32, 256), (32, 0), pytest.param(1000, 1024, marks=soak)]
)
def test_pairs_take_turns_on_a_slow_link(nodes, pytestconfig, pairs, backlog_kib):
    near, far = nodes
    start(nodes, backlog_kib=backlog_kib)
    # The link must be slower than the guest.
    mbit, timeout = (6, 21) if pytestconfig.getoption("--debug-kernel") else (100, 17)
    near.run(f"tc qdisc add dev eth0 root tbf rate {mbit}mbit burst 70000 limit 20m")
    perftest.rate(near, far, "write", 1 << 15, 5, f"-q {pairs} -t 5 -u {timeout}")
    counted = verbs.counters(near)
    assert bool(counted["send_deferred"]) == bool(backlog_kib)
    assert counted["send_busy"] == counted["send_err"] == counted["retry_exceeded_err"] == 0


@soak
@pytest.mark.cluster(nodes=4)
@pytest.mark.parametrize("marks", [True, False], ids=["marks", "drops"])
def test_no_sender_and_no_tcp_flow_is_starved(nodes, marks):
    start(nodes)
    receiver, *senders = nodes
    shares = [share for share, _ in incast.run(receiver, senders, seconds=8, marks=marks)]
    assert min(shares) > sum(shares) / 8, shares
    each(senders[1:], lambda node: node.run("killall ib_send_bw"))
    assert incast.tcp_share(receiver, senders[1], seconds=8) > sum(shares) / 8


@soak
def test_an_idle_pair_takes_no_more_memory_than_on_rxe(nodes):
    used = {}
    for driver in "rroce", "rxe":
        with pytest.MonkeyPatch.context() as patch:
            for node in nodes:
                patch.setattr(node, "provider", driver)
                node.reset()
                node.add_verbs_device()
            used[driver] = perftest.idle_kib(*nodes)
    assert used["rroce"] <= used["rxe"], used


def softirq_work(node):
    """How often the softirq ran that has rroce's timers and deferred work."""
    return sum(map(int, node.run("grep TASKLET /proc/softirqs").stdout.split()[1:]))


@soak(debug=True)
@pytest.mark.parametrize("cpus", [1, pytest.param(2, marks=pytest.mark.cluster(cpus=2))])
def test_a_busy_device_leaves_room_and_an_idle_one_is_still(nodes, cpus):
    node = nodes[0]
    start([node])
    # On its own port, where no link holds it back.
    program = perftest.command(node, "ib_write_bw -N -b -q 8 -s 1M -n 1000000 -u 20")
    node.run(f"{program} &>/dev/null & until {verbs.TCP_LISTENER}; do sleep 0.1; done")
    node.run(f"{program} localhost &>/dev/null &")
    wait_until(lambda: verbs.counters(node)["rcvd_pkts"] > 5000, 120)
    before = Counter(verbs.counters(node))
    node.run(f"{verbs.program('scribble')} {verbs.gid_index(node)} {4 * cpus}", timeout=300)
    assert (Counter(verbs.counters(node)) - before)["rcvd_pkts"] > 5000

    # Its queue pairs stay connected, and finish what was posted.
    node.run("killall -STOP ib_write_bw")

    def is_still():
        before = softirq_work(node)
        time.sleep(2)
        return softirq_work(node) == before

    wait_until(is_still, 300, "the device to be still")
    assert node.run("rdma resource show qp").stdout.count("type RC state RTS") == 16
