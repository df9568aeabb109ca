# SPDX-License-Identifier: GPL-2.0
"""Settings that depend on each other, and numbers as people type them."""

import re
import time

import pytest

from testlib import fabric, kgnilnd, lnet, lst, perf, progress
from testlib.node import each, wait_until
from testlib.probe import Buffer, Probe

NO_DISCOVERY = {"lnet_peer_discovery_disabled": 1}


def assert_nothing_lost(nodes):
    for counts in each(nodes, kgnilnd.stats):
        # No session has ended. lst's console also has one with itself.
        assert counts["sessions_started"] == counts["sessions"] > 0
        assert counts["failures"] == 0


@pytest.mark.lustre
def test_a_long_ack_timeout_gives_way_to_timeout(nodes, probes):
    """It would wait 137 s before it sent a lost packet again."""
    near = nodes[0]
    near.netem()
    options = {"timeout": 3600, "ack_timeout": 25}
    _, peer = lnet.up(nodes, "gni", options=options, lnet_options=NO_DISCOVERY)
    near.run(f"insmod {probes}/call_probe.ko")
    assert lnet.ping(near, peer)
    near.wait_for_log("call_probe: .* ack_timeout=25")

    each(nodes, lambda node: kgnilnd.tune(node, timeout=15))
    assert lnet.ping(near, peer)
    near.netem("loss 100%")
    ping = near.background(f"lnetctl ping --timeout 30 {peer}")
    time.sleep(4)
    assert ping.running
    near.netem()
    ping.wait(30)
    assert_nothing_lost(nodes)
    near.wait_for_log("ack_timeout=25 counts as 17, with timeout=15")
    near.wait_for_log("call_probe: .* ack_timeout=17")


@pytest.mark.lustre
def test_a_short_ack_timeout_gives_way_to_retry_count(nodes, probes):
    """Each QP would fail before its first packet had been acknowledged."""
    nodes[1].netem("delay 30ms")
    options = {"timeout": 10, "ack_timeout": 1, "retry_count": 0}
    nids = lnet.up(nodes, "gni", options=options, lnet_options=NO_DISCOVERY)
    near, far = (Probe(node, probes, nid) for node, nid in zip(nodes, nids, strict=True))
    assert near.put(far, Buffer(1 << 20), Buffer(1 << 20)) == 1 << 20
    assert_nothing_lost(nodes)
    near.node.wait_for_log("ack_timeout=1 counts as 16, with timeout=10 and retry_count=0")


@pytest.mark.lustre
def test_the_overrides_of_lnetctl_meet_the_parameters(nodes):
    node = nodes[0]
    options = {"credits": 256, "peer_credits": 512, "peer_health": 0, "timeout": 0}
    lnet.up([node], "gip", options=options)
    lnet.add_net(node, "gip1", flags="--credits 1024")
    lnet.add_net(node, "gip2", flags="--credits 8 --peer-credits 9 --peer-timeout 30")
    shown = [kgnilnd.interfaces(node, net)[0]["tunables"] for net in ("gip", "gip1", "gip2")]
    assert [(it["credits"], it["peer_credits"], it["peer_timeout"]) for it in shown] == [
        (256, 256, 0),
        (1024, 512, 0),
        (8, 8, 30),
    ]

    node.run("echo down 192.0.2.9 >/proc/sys/kgnilnd/peer_state")
    node.run("lnetctl set transaction_timeout 61")
    suggested = lnet.lnetctl(node, "global show")["global"]["lnd_timeout"]

    def in_force():
        return set(re.findall(r"timeout_ms=(\d+)", node.read("/proc/kgnilnd/peer")))

    wait_until(lambda: in_force() == {f"{suggested}000"}, 5, "LNet's new time-out")


LEAST = {"credits": 1, "peer_credits": 1, "concurrent_sends": 1, "mbox_credits": 2}
LEAST |= {"max_immediate": 0, "nwildcard": 1, "fma_cq_size": 1024, "loops": 1, "sched_threads": 1}
LEAST |= {"retry_count": 0, "rnr_retry_count": 0, "ack_timeout": 1, "max_reconnect_interval": 1}
MOST = {"credits": 65535, "peer_credits": 65535, "concurrent_sends": 256, "mbox_credits": 1024}
MOST |= {"max_immediate": 65536, "nwildcard": 4096, "loops": 256, "sched_threads": 8}
MOST |= {"retry_count": 7, "ack_timeout": 31, "min_reconnect_interval": 3600, "checksum": 3}
CRAMPED = MOST | {"fma_cq_size": 1024, "reverse_rdma": 3, "max_reconnect_interval": 1}


@pytest.mark.lustre
@pytest.mark.soak
@pytest.mark.parametrize(
    "options",
    [(LEAST, LEAST), (LEAST, MOST), (CRAMPED, CRAMPED)],
    ids=["least", "least-most", "most-in-a-small-queue"],
)
def test_the_ends_of_the_ranges_lose_nothing(nodes, options):
    # At the usual priority, the traffic would starve the test's commands.
    chosen = {node: it | {"sched_nice": 0} for node, it in zip(nodes, options, strict=True)}
    client, server = each(nodes, lambda node: lnet.up([node], options=chosen[node])[0])
    each(nodes, lambda node: node.modprobe("lnet_selftest", rpc_timeout=600))
    with lst.session(nodes, client, server) as session:
        session.start(lst.brw("write", "128k"), lst.brw("read", "4k"), both_ways=True)
        for node in nodes:
            progress.wait_for_puts(nodes[0], [server], 50)
            kgnilnd.control(node, "stack_reset", 1)
        progress.wait_for_puts(nodes[0], [server], 50)
        session.stop()
        assert session.errors().total == 0
    assert_nothing_lost(nodes)


def test_ten_is_ten_everywhere(nodes, lustre):
    node = nodes[0]
    node.modprobe("rgni", quiesce_limit="010")
    node.modprobe("rgni_perf", timeout="010")
    node.modprobe("rdma_rroce", batch="010")
    loaded = ["rgni/quiesce_limit", "rgni_perf/timeout", "rdma_rroce/batch"]
    if lustre:
        node.modprobe("kgnilnd", timeout="010")
        loaded.append("kgnilnd/timeout")
    paths = [f"/sys/module/{it.replace('/', '/parameters/')}" for it in loaded]
    assert node.run(f"cat {' '.join(paths)}").stdout.split() == ["10"] * len(paths)

    files = paths[1:] + ["/proc/sys/kgnilnd/rdmaq_override"] * lustre
    script = f"""set -e
        for ten in 010 0xA ' 10 \\r'; do
            for file in {" ".join(files)}; do
                echo 9 >$file; printf %b "$ten\\n" >$file; cat $file
            done
            printf %b "SEND Skip $ten\\n" >{fabric.FAULTS}
            grep -oP '^send .* skip=\\K\\d+' {fabric.FAULTS}
            printf %b "Quiesce $ten\\n" >{fabric.CONTROL}
        done"""
    assert node.run(script).stdout.split() == ["10"] * 3 * (len(files) + 1)
    # Eleven is above the limit, and an octal nine would not be.
    assert not node.succeeds(f"echo quiesce 011 >{fabric.CONTROL}")


@pytest.mark.soak
def test_the_tools_read_ten_alike(nodes):
    near, far = nodes
    far.run("ip -4 address flush dev eth0 && ip address add 192.0.2.10/24 dev eth0")
    perf.serve(nodes)
    peer = "192.0.2.010"
    output = near.run(
        f"""set -e
        rgni-perf run eth0 {peer} --op ' PUT' --size 0xAk --count 010
        rgni ping {peer} --timeout 0x10; rgni peers {peer}; rgni quiesce 0xa"""
    ).stdout
    assert "put of 10240 bytes, depth 8: 10 ops" in output
    assert "192.0.2.10 answered" in output and "192.0.2.10 on perf" in output
    assert "at most 10 s" in output
