# SPDX-License-Identifier: GPL-2.0
"""What two rroce ends agree on, what other peers get, and paths that drop a kind of frame."""

import re
import struct
import zlib
from collections import Counter

import pytest
from scapy.utils import RawPcapReader

from testlib import incast, perf, perftest, release, verbs
from testlib.dissector import dissect
from testlib.node import each, wait_until

soak = pytest.mark.soak
BULK = [f"--op {op} --size 300k --count 8" for op in ("put", "get")]


def start(nodes, drivers=("rroce", "rroce"), **options):
    each(nodes, lambda node: node.set_module_options("rdma_rroce", **options))
    verbs.add_devices(nodes, drivers)


def checked_bulk(near, far):
    each([near, far], lambda node: node.run("rgni-perf serve eth0"))
    perf.assert_clean(perf.batch(near, [perf.command(far, run) for run in BULK]))


def drop_arrivals(node, match):
    node.stop_gro()
    chain = f"type filter hook prerouting priority 0; udp dport 4791 {match} drop"
    node.run(f"nft 'table inet hole {{ chain in {{ {chain}; }}; }}'")


def fall_back_and_return(near, far, match, counter):
    """Checked traffic goes on while the path drops what `counter` counts, and after that."""

    def counted(name):
        return verbs.counters(near)[name]

    each([near, far], lambda node: node.run("rgni-perf serve eth0"))
    load = perf.Runs(near, [perf.command(far, "--op put --size 100k --seconds 600")])
    wait_until(lambda: counted(counter) > 200)
    drop_arrivals(far, match)
    try:
        wait_until(lambda: counted("path_fallbacks"))
        before = Counter(verbs.counters(near))
        wait_until(lambda: counted("sent_pkts") > before["sent_pkts"] + 3000)
        assert counted("retransmitted_pkts") < before["retransmitted_pkts"] + 1000
    finally:
        far.run("nft delete table inet hole")
    before = counted(counter)
    wait_until(lambda: counted(counter) > before + 2000, 90)
    load.interrupt()
    assert not any(load.wait()[0]["faults"].values())
    assert counted("retry_exceeded_err") == 0


@pytest.mark.parametrize(
    ("ours", "theirs"), [(7, 7), *(pytest.param(7, one, marks=soak) for one in (0, 1, 2, 4))]
)
def test_only_what_both_ends_want_is_used(nodes, ours, theirs):
    near, far = nodes
    for node, extensions in (near, ours), (far, theirs):
        node.modprobe("rdma_rroce", extensions=extensions)
    verbs.add_devices(nodes, ["rroce", "rroce"])
    each(nodes, lambda node: node.run("ip link set eth0 mtu 1500"))
    perftest.rate(near, far, "write", 1 << 16, 200, "-t 2")
    counted = verbs.counters(near)
    assert counted["extended_qps"] == bool(theirs)
    assert (counted["sent_pkts"] < 200 * 56) == bool(theirs & 1)
    assert bool(counted["sent_extended_pkts"]) == bool(theirs)
    verbs.exchange(*nodes)
    for counted in each(nodes, verbs.counters):
        assert counted["icrc_errors"] == counted["malformed_pkts"] == 0


@soak
@pytest.mark.parametrize("extensions", [2, 5])
def test_a_reply_carries_the_ack(nodes, pytestconfig, extensions):
    if pytestconfig.getoption("--debug-kernel"):
        pytest.skip("a reply takes longer there than an ACK may wait")
    start(nodes, extensions=extensions)
    perftest.latency(*nodes, "send", 2, 1500)
    assert bool(sum(it["acks_in_replies"] for it in each(nodes, verbs.counters))) == (
        extensions == 2
    )


def plain_peer_gets_an_offer_and_nothing_else(near, far, path):
    with verbs.capture(near, path):
        checked_bulk(near, far)
    rows = dissect(path, "rroce.offer.status", "rroce.record.opcode", protocol="rroce")
    # The offer, and Linux's "unsupported".
    assert {tuple(row.values()) for row in rows} == {("0x0000", ""), ("0x000c", "")}
    counted = verbs.counters(near)
    assert counted["extended_qps"] == counted["sent_extended_pkts"] == 0


def test_rxe_gets_plain_roce(nodes, tmp_path):
    start(nodes, ["rroce", "rxe"])
    plain_peer_gets_an_offer_and_nothing_else(*nodes, tmp_path / "all.pcap")


@soak
def test_the_previous_release_gets_plain_roce(nodes, released, tmp_path):
    release.install(nodes[1], released)
    verbs.add_devices(nodes, ["rroce", "rroce"])
    plain_peer_gets_an_offer_and_nothing_else(*nodes, tmp_path / "all.pcap")
    assert "rdma_rroce" in release.loaded_from(nodes[1], released)
    assert verbs.counters(nodes[1])["malformed_pkts"] == 0


@soak(debug=True)
def test_a_path_that_starts_to_drop_full_frames_loses_no_data(nodes):
    each(nodes, lambda node: node.run("ip link set eth0 mtu 1500"))
    start(nodes, extensions=1)
    fall_back_and_return(*nodes, "meta length > 1200", "sent_extended_pkts")


@soak(debug=True)
def test_the_dissector_shows_each_extension(nodes, tmp_path):
    near, far = nodes
    start(nodes)
    near.run(f"echo >/dev/udp/{far.address()}/9")
    incast.shape_arrivals(far, "netem limit 10000 loss 2%")
    with verbs.capture(far, tmp_path / "all.pcap") as path:
        perftest.rate(near, far, "write", 1 << 16, 60, "-t 4")
    incast.stop_shaping(far)
    fields = ["offer.extensions", "record.opcode", "record.offset", "sack.start", "probe.size"]
    rows = dissect(path, *(f"rroce.{it}" for it in [*fields, "malformed"]), protocol="rroce")
    extensions, opcodes, offsets, starts, sizes, malformed = (
        {value for row in rows for value in row[field].split(",") if value} for field in rows[0]
    )
    assert extensions == {"0x07"} and not malformed
    assert opcodes >= {"0x06", "0x07", "0x08", "0xc1", "0xc2", "0xc3"}
    assert len(offsets) > 10 and starts and "4168" in sizes


@soak(debug=True)
@pytest.mark.parametrize("option", ["gro", "direct"])
def test_the_receive_path_works_without(nodes, option):
    start(nodes, **{option: 0})
    checked_bulk(*nodes)
    assert bool(verbs.counters(nodes[1])["rcvd_gro_pkts"]) == (option != "gro")


def has_right_icrc(frame):
    """By the standard's definition and zlib's CRC."""
    packet = bytearray(frame[14:-4])
    ipv6 = packet[0] >> 4 == 6
    packet[0] |= 0x0F if ipv6 else 0
    for at in (1, 2, 3, 7, 46, 47, 52) if ipv6 else (1, 8, 10, 11, 26, 27, 32):
        packet[at] = 0xFF
    return struct.pack("<I", zlib.crc32(b"\xff" * 8 + packet)) == frame[-4:]


def udp_checksum(frame):
    return frame[60:62] if frame[14] >> 4 == 6 else frame[40:42]


@pytest.mark.cluster(offloads=True)
class TestWithOffloads:
    @pytest.fixture
    def ends(self, nodes):
        if "tx-udp-segmentation: off [fixed]" in nodes[0].run("ethtool -k eth0").stdout:
            pytest.skip("the host's taps do not segment UDP before Linux 6.2")
        # The stock kernel's driver leaves it off.
        settings = "ethtool -K eth0 tx-udp-segmentation on && ip link set eth0 mtu 1500"
        each(nodes, lambda node: node.run(settings))
        return nodes

    @pytest.mark.parametrize(("peer", "uso"), [("rroce", 1), pytest.param("rxe", 2, marks=soak)])
    def test_each_segment_has_its_icrc(self, ends, tmp_path, peer, uso):
        near, far = ends
        each(ends, lambda n: n.run(f"ip address add 2001:db8::{n.number}/64 dev eth0 nodad"))
        start(ends, ["rroce", peer], uso=uso)
        with verbs.capture(far, tmp_path / "all.pcap", f"udp and ether src {mac(near)}") as path:
            for address in far.address(), "2001:db8::2":
                verbs.rping(far, near, address, count=30)
        frames = [frame for frame, _ in RawPcapReader(str(path))]
        segments = Counter(frame[14] >> 4 for frame in frames if any(udp_checksum(frame)))
        assert segments[4] > 100 and segments[6] > 100 and all(map(has_right_icrc, frames))
        assert verbs.counters(near)["sent_uso_pkts"] > 200

    @soak
    @pytest.mark.parametrize(("peer", "uso"), [("rroce", 0), ("rxe", 1)])
    def test_no_segments_unless_they_are_wanted(self, ends, peer, uso):
        start(ends, ["rroce", peer], uso=uso)
        checked_bulk(*ends)
        assert verbs.counters(ends[0])["sent_uso_pkts"] == 0

    @soak(debug=True)
    def test_aggregates_keep_their_bytes_also_under_a_capture(self, ends):
        start(ends)
        # A capture has a clone of each aggregate.
        ends[1].run("tcpdump -i eth0 -Z root -w /dev/null &>/dev/null &")
        verbs.exchange(*ends)
        checked_bulk(*ends)
        for counted in each(ends, verbs.counters):
            assert counted["rcvd_gro_pkts"] > 500 and counted["sent_uso_pkts"] > 500
            assert counted["icrc_errors"] == counted["malformed_pkts"] == 0

    @soak(debug=True)
    def test_a_path_that_starts_to_drop_segments_loses_no_data(self, ends):
        start(ends)
        fall_back_and_return(*ends, "udp checksum != 0", "sent_uso_pkts")


def mac(node):
    return node.read("/sys/class/net/eth0/address")


@soak
@pytest.mark.cluster(cpus=2, offloads=True)
def test_several_pairs_use_several_queues_and_cpus(nodes):
    near, far = nodes
    start(nodes)

    def counts(node, pattern, command):
        return Counter({key: int(n) for key, n in re.findall(pattern, node.run(command).stdout)})

    def spread():
        softirqs = 'awk \'/NET_RX/ { print "0:" $2, "1:" $3 }\' /proc/softirqs'
        interrupts = "awk '/virtio.*-input/ { print $NF, $2 + $3 }' /proc/interrupts"
        return [
            counts(far, r"(\d):(\d+)", softirqs),
            counts(far, r"(\S+input\S+) (\d+)", interrupts),
            counts(near, r"parent \S*:(\d).*\n Sent \d+ bytes (\d+)", "tc -s qdisc show dev eth0"),
        ]

    before = spread()
    for cpu in 0, 1:
        program = "ib_write_bw -N -q 4 -n 100 -t 4"
        serve = perftest.command(far, program)
        connect = f"taskset -c {cpu} {perftest.command(near, program)} {far.address('eth1')}"
        verbs.meet(far, serve, near, connect)
    for old, new in zip(before, spread(), strict=True):
        (_, most), (_, second) = (new - old).most_common(2)
        assert second > most / 8, new - old
