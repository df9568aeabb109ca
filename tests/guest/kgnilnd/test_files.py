# SPDX-License-Identifier: GPL-2.0
"""The files in /proc/sys/kgnilnd and /proc/kgnilnd."""

import re

import pytest

from testlib import kgnilnd, lnet
from testlib.cluster import TOP

pytestmark = pytest.mark.lustre

BAD_WRITES = {
    "sys/kgnilnd/thread_pause": ["2", "-1", "yes", ""],
    "sys/kgnilnd/hw_quiesce": ["0", "100000", "5s"],
    "sys/kgnilnd/stack_reset": ["0", "now"],
    "sys/kgnilnd/rdmaq_override": ["-1", "4294967296", "1 2"],
    "sys/kgnilnd/peer_state": ["down", "gone 2", "down 2 3", "down 256", "down 10.0.0.2"],
    "kgnilnd/peer_conns": ["1.2.3", "x" * 100],
}


def test_files(nodes):
    node = nodes[0]
    _, peer = lnet.up(nodes, "gni", lnet_options={"lnet_peer_discovery_disabled": 1})
    assert lnet.ping(node, peer)
    assert f'version = "{node.read("/proc/sys/kgnilnd/version")}"' in (
        (TOP / "Cargo.toml").read_text()
    )

    controls = "grep -r '' /proc/sys/kgnilnd"
    before = node.run(controls).stdout
    writes = [f"echo '{text}' >/proc/{name}" for name, bad in BAD_WRITES.items() for text in bad]
    errors = node.run("; ".join(writes), check=False).stderr
    assert errors.count("Invalid argument") == len(writes)
    assert node.run(controls).stdout == before

    def sessions(name):
        return re.findall(r"address=(\S+) state=(\S+)", node.read(f"/proc/kgnilnd/{name}"))

    connected = [("192.0.2.2", "connected")]
    assert sessions("peer") == sessions("conn") == connected
    for chosen, shown in [("2", connected), ("3", []), ("192.0.2.2", connected)]:
        node.write("/proc/kgnilnd/peer_conns", chosen)
        assert sessions("peer_conns") == shown

    kgnilnd.control(node, "peer_state", "down 2")
    assert (sessions("peer"), sessions("conn")) == ([("192.0.2.2", "marked-down")], [])
    assert not lnet.ping(node, peer)
    kgnilnd.control(node, "peer_state", "up 192.0.2.2")
    assert node.read("/proc/sys/kgnilnd/peer_state") == "up 192.0.2.2"
    assert lnet.ping(node, peer)

    assert kgnilnd.stats(node)["immediate_sent"] > 0
    kgnilnd.clear_stats(node)
    assert kgnilnd.stats(node)["immediate_sent"] == 0
    kgnilnd.control(node, "stack_reset", 1)
    assert lnet.ping(node, peer)
    assert kgnilnd.stats(node)["sessions_resumed"] == 1

    kgnilnd.control(node, "hw_quiesce", 50)
    assert node.read("/proc/sys/kgnilnd/hw_quiesce") == "50"
    kgnilnd.control(node, "thread_pause", 0)
    assert lnet.ping(node, peer)
    kgnilnd.control(node, "thread_pause", 1)
    assert node.read("/proc/sys/kgnilnd/thread_pause") == "1"
    ping = kgnilnd.waiting_ping(node, peer)
    node.run("lnetctl net del --net gni", timeout=20)
    assert ping.wait(20, check=False).returncode != 0
