# SPDX-License-Identifier: GPL-2.0
"""The tracepoints, and the Wireshark dissector."""

import re

from scapy.utils import rdpcap, wrpcap

from testlib import fabric, perf, verbs
from testlib.dissector import dissect, tshark
from testlib.node import each, wait_until

TRACING = "/sys/kernel/tracing"
ENDS = "local=192.0.2.1 peer=192.0.2.2"


def test_tracepoints(nodes):
    client, server = nodes
    each(nodes, lambda node: node.add_verbs_device(driver="rroce"))
    each(nodes, lambda node: node.run("rgni-perf serve eth0"))
    client.run(f"echo >{TRACING}/trace")
    perf.run(client, server, "smsg", count=5, seconds=60)
    assert "rgni_" not in client.run(f"grep -v '^#' {TRACING}/trace", check=False).stdout

    client.run(f"printf '%s\\n' 'rgni:*' 'rroce:*' >{TRACING}/set_event")
    fabric.arm(server, "receive")
    perf.run(client, server, "smsg", count=5, seconds=60)
    for line in "quiesce 50", "resume", "reset":
        fabric.control(client, line)
        wait_until(lambda: fabric.states(client) <= {"up", "quiesced"})
    client.netem("loss 20%")
    perf.run(client, server, "put", count=10, size=65536, seconds=60)
    trace = client.read(f"{TRACING}/trace")
    for pattern in [
        rf"rgni_credits: {ENDS} credits=\d+ window=[1-9]\d* queued=\d+$",
        rf"rgni_connection: {ENDS} link lost: .*\n(.*\n)*.*rgni_connection: {ENDS} link back",
        rf"rgni_retransmit: {ENDS} frames=[1-9]\d* transfers=\d+$",
        r"rgni_quiesce: local=192.0.2.1 service=\w+ milliseconds=\d{5}\n(.*\n)*.* milliseconds=0$",
        r"rgni_reset: local=192.0.2.1 service=\w+ shard=0 destroyed\n(.*\n)*.* shard=0 rebuilt$",
        r"rroce_recovery: qp=\d+ retransmitted_pkts$",
    ]:
        assert re.search(pattern, trace, re.MULTILINE), pattern


def test_the_dissector(nodes, tmp_path):
    client, server = nodes
    each(nodes, lambda node: node.add_verbs_device(driver="rroce"))
    each(nodes, lambda node: node.run("rgni-perf serve eth0"))
    runs = ["smsg --size 13", "smsg --size 8000", "put --size 9000", "atomic --cell xor:u32"]
    with verbs.capture(server, tmp_path / "all.pcap") as path:
        commands = [perf.command(server, f"--op {options} --count 3") for options in runs]
        perf.assert_clean(perf.batch(client, commands))
        client.run(f"rgni info {server.address()} --timeout 20")
    (session,) = fabric.records(client, "peers", "peer")

    names = ["record.kind", "record.length", "record.operation", "record.type", "malformed"]
    names += ["handshake.kind", "hello.incarnation", "vitals.incarnation", "counters.sessions"]
    rows = dissect(path, *(f"rgni.{name}" for name in names))

    def seen(name):
        return {value for row in rows for value in row[f"rgni.{name}"].split(",") if value}

    assert seen("handshake.kind") == {"1", "2", "3"} and not seen("malformed")
    assert seen("record.kind") == set(map(str, range(1, 9)))
    assert {"13", "8000", "9000"} <= seen("record.length")
    assert "5" in seen("record.operation") and "1" in seen("record.type")
    assert {session["incarnation"]} == seen("vitals.incarnation") < seen("hello.incarnation")
    assert seen("counters.sessions") == {"1"}
    assert re.search("handshake request.*info GetResp", tshark(path), re.DOTALL)

    # Every third byte of the first payloads, spoiled in turn. The headers take 54 bytes.
    frames = [bytes(frame) for frame in rdpcap(str(path)) if len(frame) < 400][:40]
    spoiled = [f[:at] + b"\xff" + f[at + 1 :] for f in frames for at in range(54, len(f), 3)]
    wrpcap(str(tmp_path / "spoiled.pcap"), spoiled, linktype=1)
    assert any(
        row["rgni.malformed"] for row in dissect(tmp_path / "spoiled.pcap", "rgni.malformed")
    )
