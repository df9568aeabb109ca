# SPDX-License-Identifier: GPL-2.0
"""The host's IPsec policy, firewall and routes hold for rroce, as they do for rxe beside it."""

import ipaddress
import re
import socket
from collections import Counter
from contextlib import contextmanager

import pytest
from scapy.layers.inet import IP
from scapy.layers.inet6 import IPv6
from scapy.utils import rdpcap

from testlib import verbs
from testlib.node import each, wait_until

# Each kind of path, as the sender's address and the destination. The numbers are the nodes'.
UNICAST = {
    "ipv4": ("192.0.2.{us}", "192.0.2.{them}"),
    "ipv6": ("2001:db8::{us}", "2001:db8::{them}"),
    "vlan": ("203.0.113.{us}", "203.0.113.{them}"),
}
GROUPS = {"group4": ("192.0.2.{us}", "239.1.2.3"), "group6": ("2001:db8::{us}", "ff0e::123")}
OWN = {"own4": ("192.0.2.{us}", "192.0.2.{us}"), "own6": ("2001:db8::{us}", "2001:db8::{us}")}
ANYWHERE = ("0.0.0.0/0", "::/0")
OUTPUT_CHAIN = "table inet test {{ chain out {{ type filter hook output priority 0; {}; }}; }}"


class End:
    """A node with a device, and an address for each kind of path."""

    def __init__(self, node, driver):
        self.node, self.numbers = node, {"us": node.number, "them": 3 - node.number}
        self.driver = driver
        node.run(
            f"""set -e
            ip link add link eth0 name tagged up type vlan id 7
            ip address add 203.0.113.{node.number}/24 dev tagged
            ip address add 2001:db8::{node.number}/64 dev eth0 nodad"""
        )
        node.add_verbs_device(driver=self.driver)
        self.gids = {}
        for source, _ in UNICAST.values():
            address = ipaddress.ip_address(source.format(**self.numbers))
            self.gids[source] = verbs.gid_index(node, address.exploded)

    def destinations(self, paths):
        return {name: path[1].format(**self.numbers) for name, path in paths.items()}

    def emit(self, paths):
        targets = self.destinations(paths)
        arguments = [
            f"{self.gids[source]} {'::ffff:' * ('.' in source)}{targets[name]}"
            for name, (source, _) in paths.items()
        ]
        self.node.run(f"{verbs.program('emit')} {' '.join(arguments)}")

    def counted(self, counter):
        return verbs.counters(self.node)[counter]

    @contextmanager
    def changed(self, commands, undo):
        try:
            self.node.run(f"set -e\n{commands}")
            yield
        finally:
            self.node.run(undo)

    def ipsec(self, lines):
        batch = "\n".join(f"xfrm {line}" for line in lines)
        undo = "ip xfrm policy flush; ip xfrm state flush"
        return self.changed(f"ip -batch - <<END\n{batch}\nEND", undo)

    def firewall(self, rule):
        return self.changed(f"nft '{OUTPUT_CHAIN.format(rule)}'", "nft delete table inet test")


def arrivals(sender, receiver, paths, match=""):
    """The names of the paths on which the sender's packets reach the receiver."""
    rules = [
        f"{'ip' if '.' in address else 'ip6'} daddr {address} {match} udp dport 4791 counter"
        for address in sender.destinations(paths).values()
    ]
    chain = f"chain in {{ type filter hook prerouting priority 0; {'; '.join(rules)}; }}"
    receiver.node.run(f"nft 'table inet watch {{ {chain}; }}'")
    try:
        sender.emit(paths)
    finally:
        listing = receiver.node.run("nft list table inet watch; nft delete table inet watch").stdout
    counts = re.findall(r"packets (\d+)", listing)
    return {name for name, count in zip(paths, counts, strict=True) if int(count)}


def protection(end, mode):
    """The keys and policies that put all UDP between the nodes in ESP."""
    for index, path in enumerate(UNICAST.values()):
        us, them = (address.format(**end.numbers) for address in path)
        for source, destination, way in (us, them, "out"), (them, us, "in"):
            ends = f"src {source} dst {destination}"
            cipher = f"aead rfc4106(gcm(aes)) 0x{source[-1] * 40} 128"
            yield f"state add {ends} proto esp spi {256 + index} mode {mode} {cipher}"
            yield f"policy add {ends} proto udp dir {way} tmpl {ends} proto esp mode {mode}"


class TestBesideRxe:
    @pytest.fixture(scope="class")
    def ends(self, shared_nodes):
        verbs.program("emit")
        each(shared_nodes, lambda node: node.run("ip link set eth0 allmulticast on"))
        yield each(shared_nodes, lambda node: End(node, "rroce" if node.number == 1 else "rxe"))
        each(shared_nodes, lambda node: node.run("ip link set eth0 allmulticast off"))

    @pytest.fixture(params=["rroce", "rxe"])
    def way(self, request, ends):
        """The sender and the receiver."""
        return ends if request.param == "rroce" else ends[::-1]

    def test_with_no_rule_all_arrives(self, way):
        paths = UNICAST | GROUPS if way[0].driver == "rroce" else UNICAST
        assert arrivals(*way, paths) == set(paths)

    @pytest.mark.parametrize("mode", ["transport", pytest.param("tunnel", marks=pytest.mark.soak)])
    def test_a_capture_shows_only_esp(self, ends, tmp_path, mode):
        ours, theirs = ends
        before = ours.counted("rcvd_pkts")
        # A full packet in ESP fits the link only over IPv4 in transport mode. rxe gives up then.
        with (
            ours.changed("ip link set eth0 mtu 1500", "ip link set eth0 mtu 4200"),
            theirs.changed("ip link set eth0 mtu 1500", "ip link set eth0 mtu 4200"),
            ours.ipsec(protection(ours, mode)),
            theirs.ipsec(protection(theirs, mode)),
            # A receiver's capture also shows what it has taken out of a tunnel.
            verbs.capture(ours.node, tmp_path / "ours.pcap", "outbound") as from_ours,
            verbs.capture(theirs.node, tmp_path / "theirs.pcap", "outbound") as from_theirs,
        ):
            for address in ours.destinations(UNICAST).values():
                verbs.rping(theirs.node, ours.node, address, count=1)
        carried = Counter(
            frame[IP].proto if IP in frame else frame[IPv6].nh
            for path in (from_ours, from_theirs)
            for frame in rdpcap(str(path))
            if IP in frame or IPv6 in frame
        )
        assert carried[socket.IPPROTO_UDP] == 0 and carried[socket.IPPROTO_ESP] > 3 * 60
        assert ours.counted("rcvd_pkts") > before + 3 * 30 and ours.counted("icrc_errors") == 0

    @pytest.mark.parametrize("action", ["action block", "tmpl proto esp"])
    def test_a_policy_that_blocks_or_lacks_its_keys_holds(self, ends, way, action):
        sender, before = way[0], ends[0].counted("send_err")
        # rxe's look-up has no ports, so a policy for RoCE's own misses it.
        flow = "proto udp dport 4791" if sender.driver == "rroce" else "proto udp"
        with sender.ipsec(f"policy add src {a} dst {a} {flow} dir out {action}" for a in ANYWHERE):
            paths = UNICAST | GROUPS if sender.driver == "rroce" else UNICAST
            assert arrivals(*way, paths) == set()
        assert sender.driver == "rxe" or ends[0].counted("send_err") >= before + 3 * 9 + 2

    def test_an_output_rule_holds(self, ends, way):
        sender, before = way[0], ends[0].counted("send_err")
        with sender.firewall("udp dport 4791 drop"):
            paths = UNICAST | GROUPS if sender.driver == "rroce" else UNICAST
            assert arrivals(*way, paths) == set()
        assert sender.driver == "rxe" or ends[0].counted("send_err") >= before + 3 * 9 + 2

    def test_an_output_rule_changes_every_packet_of_a_message(self, ends):
        ipv4 = {"ipv4": UNICAST["ipv4"]}
        with ends[0].firewall("udp dport 4791 ip dscp set 26"):
            assert arrivals(*ends, ipv4, "ip dscp 26") and not arrivals(*ends, ipv4, "ip dscp 0")

    def test_the_firewall_sees_what_a_port_sends_to_itself(self, ends):
        ours = ends[0]
        before = ours.counted("rcvd_pkts")
        with ours.firewall("udp dport 4791 drop"):
            ours.emit(OWN)
        assert ours.counted("rcvd_pkts") == before
        with ours.firewall("udp dport 4791 accept"):
            for source, _ in UNICAST.values():
                ours.node.run(f"{verbs.program('local')} {ours.gids[source]} deregistration")

    def test_a_packet_in_clear_is_refused_where_a_policy_wants_esp(self, ends):
        ours, theirs = ends
        before = ours.counted("rcvd_pkts")
        with ours.ipsec(
            f"policy add src {a} dst {a} proto udp dir in tmpl proto esp" for a in ANYWHERE
        ):
            assert arrivals(theirs, ours, UNICAST) == set(UNICAST)
        assert ours.counted("rcvd_pkts") == before
        theirs.emit(UNICAST)
        wait_until(lambda: ours.counted("rcvd_pkts") >= before + 3 * 9)

    def test_a_better_route_through_another_port_is_not_taken(self, ends):
        route = "2001:db8::2 dev eth1 metric 1"
        # ib_core does follow that route, to find the MAC address of an address handle.
        mac = ends[1].node.read("/sys/class/net/eth0/address")
        neighbour = f"2001:db8::2 dev eth1 lladdr {mac}"
        add, delete = (f"ip route {it} {route}; ip neigh {it} {neighbour}" for it in ("add", "del"))
        with ends[0].changed(add, delete):
            assert arrivals(*ends, {"ipv6": UNICAST["ipv6"]}, "iifname eth0") == {"ipv6"}

    def test_a_route_holds_and_a_dead_gateway_delays_nobody(self, ends):
        ours, limit = ends[0], "/sys/module/rdma_rroce/parameters/backlog_kib"
        before = ours.counted("send_deferred")
        detour = f"""echo 1 >{limit}
            ip route add default via 192.0.2.99 table 7
            ip rule add ipproto udp dport 4791 table 7"""
        with ours.changed(
            detour, f"echo 1024 >{limit}; ip rule del table 7; ip route flush table 7"
        ):
            assert arrivals(*ends, {"ipv4": UNICAST["ipv4"]}) == set()
        assert ours.counted("send_deferred") == before


@pytest.mark.soak
@pytest.mark.parametrize("mode", ["transport", "tunnel"])
def test_full_packets_pass_where_esp_has_no_room_for_them(nodes, mode):
    near, far = each(nodes, lambda node: End(node, "rroce"))
    with near.ipsec(protection(near, mode)), far.ipsec(protection(far, mode)):
        for address in near.destinations(UNICAST).values():
            verbs.rping(far.node, near.node, address, count=2)
    for end in near, far:
        assert end.counted("icrc_errors") == end.counted("send_err") == 0
