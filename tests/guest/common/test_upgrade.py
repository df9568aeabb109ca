# SPDX-License-Identifier: GPL-2.0
"""A rolling upgrade: a node on the previous release beside one on this."""

import pytest

from testlib import fabric, lnet, lst, perf, progress, release
from testlib.node import PROVIDER, wait_until

pytestmark = pytest.mark.soak

OLD_PROVIDER = {"rdma_rroce"} if PROVIDER == "rroce" else set()


def test_perf_between_releases_and_through_reloads(nodes, released):
    new, old = nodes
    release.install(old, released)
    perf.serve(nodes)
    assert release.loaded_from(old, released) == {"rgni", "rgni_perf"} | OLD_PROVIDER
    assert release.loaded_from(new, released) == set()

    def exchange():
        for node, peer in nodes, reversed(nodes):
            operations = "smsg", "put", "get", "atomic"
            runs = [perf.command(peer, f"--op {op} --count 20") for op in operations]
            perf.assert_clean(perf.batch(node, runs))

    exchange()
    # A downgrade, and then an upgrade, each under the other node's traffic.
    for node, peer, folder in (new, old, released), (old, new, None):
        before = fabric.total(fabric.counters(peer), "puts")
        load = perf.Runs(peer, [perf.command(node, "--op put --seconds 600 --keep-going")])
        wait_until(lambda p=peer, n=before: fabric.total(fabric.counters(p), "puts") > n + 5, 60)
        release.install(node, folder)
        node.run("rmmod rgni_perf rgni && rgni-perf serve eth0")
        assert ("rgni" in release.loaded_from(node, released)) == bool(folder)
        load.interrupt()
        assert not any(load.wait()[0]["faults"].values())
        exchange()


@pytest.mark.lustre
@pytest.mark.parametrize("old", ["client", "server"])
def test_lnet_between_releases(nodes, released, old):
    new, old = nodes if old == "server" else reversed(nodes)
    release.install(old, released)
    client, server = lnet.up(nodes, "gip", options={"peer_credits": 24})
    assert release.loaded_from(old, released) == {"rgni", "kgnilnd"} | OLD_PROVIDER
    assert release.loaded_from(new, released) == set()
    assert old.read("/sys/module/kgnilnd/parameters/peer_credits") == "24"
    assert lnet.ping(nodes[0], server)
    with lst.session(nodes, client, server) as session:
        session.start(lst.brw("write", "1M"), lst.brw("read", "4k"), both_ways=True)
        for node in nodes:
            progress.wait_for_puts(nodes[0], [server], 20)
            fabric.control(node, "reset")
        progress.wait_for_puts(nodes[0], [server], 20)
        session.stop()
        assert session.errors().total == 0
