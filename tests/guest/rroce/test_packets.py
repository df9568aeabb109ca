# SPDX-License-Identifier: GPL-2.0
"""rroce's packets as tshark and scapy see them, and what it makes of a scripted peer's."""

import json
import struct
import subprocess
from collections import Counter

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether
from scapy.utils import rdpcap

from testlib import verbs
from testlib.node import each, wait_until

# As in tests/guest/rroce/verbs.
FIRST_PSN = 0xFFFFF0
QUEUE_KEY = 0x1111
PEER_PAIR = 100

SEND_MIDDLE, WRITE_FIRST, WRITE_ONLY, READ, ACKNOWLEDGE = 0x01, 0x06, 0x0A, 0x0C, 0x11
FETCH_ADD, ATOMIC_WRITE, DATAGRAM = 0x14, 0x1D, 0x64
ACK, GAP, INVALID, ACCESS = 0x1F, 0x60, 0x61, 0x62

SEND_FRAMES = """python3 -S -c '
import _socket, sys
link = _socket.socket(_socket.AF_PACKET, _socket.SOCK_RAW)
link.bind(("eth0", 0))
for line in sys.stdin:
    link.send(bytes.fromhex(line))'"""


def has_right_icrc(frame):
    blank = frame.copy()
    del blank[BTH].icrc
    return bytes(blank)[-4:] == frame.original[-4:]


@pytest.mark.soak
def test_tshark_and_scapy_accept_a_capture(nodes, tmp_path):
    near, far = nodes
    each(nodes, lambda n: n.run(f"ip address add 2001:db8::{n.number}/64 dev eth0 nodad"))
    each(nodes, lambda node: node.modprobe("rdma_rroce", extensions=0))
    verbs.add_devices(nodes, ["rroce", "rroce"])
    with verbs.capture(far, tmp_path / "all.pcap") as path:
        verbs.exchange(far, near)
        verbs.rping(far, near, "2001:db8::2", count=3)

    frames = rdpcap(str(path))
    assert len(frames) > 1000 and {frame.type for frame in frames} == {0x0800, 0x86DD}
    assert [frame.summary() for frame in frames if not has_right_icrc(frame)] == []

    fields = ["infiniband.bth.opcode", "_ws.expert.message", "_ws.col.info"]
    # It guesses at protocols inside the payload, which here is a pattern.
    guesses = "eth_over_ib mellanox_eoib fc_infiniband sdp_infiniband smcr_infiniband lnet_ib"
    guesses += " smb_direct_infiniband rpcrdma_infiniband iser_infiniband nvme_rdma"
    command = [
        *("tshark", "-r", path, "-o", "ip.check_checksum:TRUE", "-T", "fields"),
        # RoCEv2 asks for that, since the ICRC covers the packet.
        *("-o", "udp.ignore_ipv6_zero_checksum:TRUE"),
        *(f"-e{field}" for field in fields),
        *(f"--disable-heuristic={name}" for name in guesses.split()),
    ]
    rows = [line.split("\t") for line in subprocess.check_output(command, text=True).splitlines()]
    assert len(rows) == len(frames)
    assert [row for row in rows if row[1] or not row[0]] == []
    reliable, unreliable = {*range(0x15), 0x16, 0x1C, 0x1D}, set(range(0x20, 0x2C))
    assert {int(row[0]) for row in rows} == reliable | unreliable | {0x64, 0x65}
    assert any("ConnectRequest" in row[2] for row in rows)


class Target:
    """Queue pairs on the first node, for the second to send frames to."""

    def __init__(self, nodes, pairs):
        self.node, self.peer = nodes
        self.node.add_verbs_device(driver="rroce")
        arguments = f"{verbs.gid_index(self.node)} ::ffff:{self.peer.address()} {pairs}"
        self.node.run("rm -f /tmp/target")
        self._job = self.node.background(f"{verbs.program('target')} {arguments} >/tmp/target")
        ready = "grep ']}' /tmp/target"
        vars(self).update(json.loads(wait_until(lambda: self.node.run(ready, check=False).stdout)))
        self._mac = self.node.read("/sys/class/net/eth0/address")

    def frame(self, transport, source=None):
        ip = IP(src=source or self.peer.address(), dst=self.node.address(), flags="DF")
        udp = UDP(sport=0xC000, dport=4791, chksum=0)
        return bytes(Ether(src="02:00:00:00:00:02", dst=self._mac) / ip / udp / transport)

    def send(self, frames):
        """Returns by how much each counter grew."""
        before = Counter(verbs.counters(self.node))
        self.peer.run(SEND_FRAMES, stdin="\n".join(frame.hex() for frame in frames))

        def grown():
            counted = Counter(verbs.counters(self.node)) - before
            return counted["rcvd_pkts"] == len(frames) and counted

        return wait_until(grown, what="the frames to arrive")

    def changed_bytes(self):
        self.node.run("pkill -x target")
        self._job.wait()
        return [int(line) for line in self.node.read("/tmp/target").splitlines()[1:]]


def test_a_wrong_request_is_answered_and_counted_and_touches_nothing(nodes, tmp_path):
    target = Target(nodes, pairs=16)
    data = b"\xff" * 8

    def reth(offset=0, key=target.key, length=8):
        return struct.pack("!QII", (target.address + offset) % 2**64, key, length)

    def atomic(offset, key):
        return reth(offset, key)[:12] + data + data

    # The opcode, the rest, what differs in the BTH, the answer, and the counter.
    cases = [
        (WRITE_ONLY, reth(16) + data, {}, ACK, None),
        (WRITE_ONLY, reth(key=target.key ^ 1) + data, {}, ACCESS, "access_violations"),
        (WRITE_ONLY, reth(key=target.read_only) + data, {}, ACCESS, "access_violations"),
        (WRITE_ONLY, reth(key=target.foreign) + data, {}, ACCESS, "access_violations"),
        (WRITE_ONLY, reth(-1) + data, {}, ACCESS, "access_violations"),
        (WRITE_ONLY, reth(target.length - 7) + data, {}, ACCESS, "access_violations"),
        (WRITE_ONLY, reth(-target.address - 4) + data, {}, ACCESS, "access_violations"),
        (WRITE_FIRST, reth(length=4097) + data * 128, {}, ACCESS, "access_violations"),
        (READ, reth(key=target.foreign), {}, ACCESS, "access_violations"),
        (FETCH_ADD, atomic(0, target.read_only), {}, ACCESS, "access_violations"),
        (FETCH_ADD, atomic(4, target.key), {}, INVALID, "invalid_request"),
        (ATOMIC_WRITE, reth() + data[:4], {}, INVALID, "invalid_request"),
        (SEND_MIDDLE, data * 128, {}, INVALID, "invalid_request"),
        (WRITE_ONLY, reth() + data, {"psn": FIRST_PSN + 9}, GAP, "out_of_seq_request"),
        (WRITE_ONLY, reth() + data, {"psn": FIRST_PSN - 9}, None, "duplicate_request"),
        (WRITE_ONLY, reth() + data, {"pkey": 0xFFFE}, None, "pkey_violations"),
    ]
    frames, answers, counters = [], {}, Counter()
    for index, (opcode, rest, fields, answer, counter) in enumerate(cases):
        header = {"dqpn": target.pairs[index], "psn": FIRST_PSN, "ackreq": 1, **fields}
        frames.append(target.frame(BTH(opcode=opcode, **header) / rest))
        answers |= {PEER_PAIR + index: answer} if answer else {}
        counters[counter] += bool(counter)

    write = BTH(opcode=WRITE_ONLY, dqpn=target.pairs[-1], psn=FIRST_PSN) / (reth() + data)
    datagram = BTH(opcode=DATAGRAM, dqpn=target.datagram)
    for frame, counter in [
        (target.frame(write)[:-5] + b"\0" + target.frame(write)[-4:], "icrc_errors"),
        (target.frame(write, source="192.0.2.99"), "misdirected_pkts"),
        (target.frame(BTH(opcode=WRITE_ONLY, dqpn=0xFFFFFF) / reth()), "misdirected_pkts"),
        (target.frame(datagram / (struct.pack("!II", QUEUE_KEY + 1, 1) + data)), "qkey_violations"),
    ]:
        frames.append(frame)
        counters[counter] += 1

    with verbs.capture(target.peer, tmp_path / "answers.pcap") as path:
        counted = target.send(frames)
    del counted["sent_batches"], counted["rcvd_gro_pkts"]
    assert counted == counters + Counter(rcvd_pkts=len(frames), sent_pkts=len(answers))
    sent = [f[BTH] for f in rdpcap(str(path)) if f[BTH].opcode == ACKNOWLEDGE]
    assert {bth.dqpn: bytes(bth.payload)[0] for bth in sent} == answers
    assert target.changed_bytes() == list(range(16, 24))


def test_every_opcode_and_truncation_is_survived(nodes):
    target = Target(nodes, pairs=1)
    shortest = [target.frame(b"\x0a" * length) for length in range(16)]
    counted = target.send(shortest)
    assert counted["malformed_pkts"] + counted["icrc_errors"] == len(shortest)
    frames = [
        target.frame(BTH(opcode=opcode, dqpn=pair, padcount=length % 4) / (b"\xff" * length))
        for opcode in range(256)
        for pair, length in [(target.pairs[0], opcode % 37), (1, 8), (target.datagram, opcode % 9)]
    ]
    counted = target.send(frames)
    # Only 3 of the 8 services exist.
    assert counted["malformed_pkts"] > len(frames) * 5 // 8 and counted["icrc_errors"] == 0
    assert target.changed_bytes() == []
