# SPDX-License-Identifier: GPL-2.0
"""Finds out why two nodes cannot talk."""

from __future__ import annotations

import argparse
import contextlib
import errno
import os
import socket
import time
from collections.abc import Iterator, Sequence

from rgni_tool.controls import control_peer
from rgni_tool.health import find_warnings, node_problems, peers_of, read_peers
from rgni_tool.inquiry import RETRY_SECONDS, ROCE_PORT, Silence, ask, route
from rgni_tool.names import as_number, locate, subnet
from rgni_tool.node import FOLDER, Problem, Record, full_name, load_module, read, read_status

# The IP, UDP and RoCE headers of an RDMA write, and its CRC.
ROCE_OVERHEAD = 60
ROCE_MTUS = (256, 512, 1024, 2048, 4096)
IP_MTU_DISCOVER, IP_PMTUDISC_PROBE = 10, 3
LOGGED = "/run/rgni-warned"
# What to change, by the words of a refusal.
CURES = {
    "wrong cookie": "the job keys differ; load kgnilnd or rgni_perf with the same pkey on both",
    "wrong partition": "the P_Keys differ; put both interfaces in one InfiniBand partition",
    "no common protocol version": "they share no protocol version; upgrade the older node",
    "wrong destination": "it does not have this net on that address; add it there, "
    "with the same net number",
    "shutting down": "it is removing this net; add it there again",
}


def largest_echo(ours: str, theirs: str, sizes: Sequence[int], timeout: float) -> int:
    """The largest of these IP packets that the peer echoes unfragmented, or zero."""
    best, ident = 0, int.from_bytes(os.urandom(2), "big")
    with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP) as probe:
        probe.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_PROBE)
        try:
            probe.bind((ours, 0))
            probe.connect((theirs, 0))
        except OSError:
            return 0
        for _ in range(3):
            for size in sizes:
                # An echo request, whose sequence number is its size.
                words = 0x0800, -(0x0800 + ident + size) % 0xFFFF, ident, size
                with contextlib.suppress(OSError):
                    probe.send(
                        b"".join(it.to_bytes(2, "big") for it in words).ljust(size - 20, b"\0")
                    )
            deadline = time.monotonic() + timeout / 3
            while (left := deadline - time.monotonic()) > 0:
                probe.settimeout(left)
                with contextlib.suppress(OSError):
                    packet = probe.recv(128)
                    reply = packet[4 * (packet[0] & 15) :]
                    if reply[:1] == b"\0" and reply[4:6] == ident.to_bytes(2, "big"):
                        best = max(best, int.from_bytes(reply[6:8], "big"))
                if best >= max(sizes):
                    return best
    return best


def knock(ours: str, theirs: str) -> int | None:
    """The error that an empty datagram to the peer's RoCE port meets, if any."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((ours, 0))
            probe.connect((theirs, ROCE_PORT))
            probe.settimeout(RETRY_SECONDS)
            probe.send(b"")
            probe.recv(1)
        except OSError as error:
            return error.errno
    return None


def is_roce(interface: Record) -> bool:
    ports = (port for _, port in read("devices") if port["device"] == interface.get("device"))
    return not any(
        port["port"] == interface["port"] and port["link_layer"] == "infiniband" for port in ports
    )


def explain_silence(ours: str, theirs: str, roce: bool, timeout: float, remedy: str = "") -> str:
    """Why a peer does not answer rgni's datagrams, as far as IP can tell."""
    error = knock(ours, theirs) if roce else None
    if error == errno.EPERM:
        return f"this node's firewall drops UDP port {ROCE_PORT}; let it out"
    if error == errno.ECONNREFUSED:
        return (
            f"it turns UDP port {ROCE_PORT} away; give it an RDMA device on that address, "
            "or let the port through its firewall"
        )
    if not largest_echo(ours, theirs, [64], timeout):
        return (
            "it answers neither rgni nor ICMP; see that it is up, "
            f"and that its links, routes and firewalls lead to and from {ours}"
        )
    path = f"let UDP port {ROCE_PORT} through every firewall" if roce else "check the P_Keys"
    return f"it answers ICMP but not rgni; {remedy or 'run `modprobe rgni` there'}, and {path}"


def handshake(
    interface: Record, theirs: str, timeout: float, remedy: str
) -> tuple[Record | None, str | None]:
    """Has the interface call the peer. Returns the peer's record, and what stands in the way."""

    def look() -> Record | None:
        found = (it for it in peers_of(interface, read_peers()) if it["address"] == theirs)
        return next(found, None)

    was_known, started = look() is not None, time.monotonic()
    control_peer("connect", interface, theirs)
    fault: str | None
    while True:
        peer, waited = look(), time.monotonic() - started
        state = peer["state"] if peer else "idle"
        # An older refusal may have been put right since.
        if peer and state == "refused" and peer["events"][-1]["age_ms"] <= waited * 1000:
            cures = (cure for words, cure in CURES.items() if words in peer["cause"])
            fault = next(cures, f"{peer['cause']}; upgrade the older node")
            if remedy and fault == CURES["wrong destination"]:
                fault = f"it does not serve on that address; {remedy}"
        elif state == "connected":
            fault = None
        elif state == "quiesced":
            fault = "it is quiesced; `rgni resume` there ends that"
        elif state == "marked-down":
            fault = f"it is marked down here; write `up {theirs}` to /proc/sys/kgnilnd/peer_state"
        elif waited < timeout:
            time.sleep(0.1)
            continue
        elif peer and (peer["lack"] or state == "suspended"):
            fault = f"{peer['problem']}; see `rgni peers {theirs}`"
        else:
            cure = remedy or "add this net on that address"
            fault = f"it has rgni, but answers no connection request; {cure}"
        break
    if peer and not (was_known or peer["version"] or peer["queued"]):
        control_peer("forget", interface, theirs)
    return peer, fault


def check_session(
    interface: Record, answer: Record, timeout: float, remedy: str = ""
) -> tuple[bool, str]:
    """`remedy` is for a peer that does not listen, if adding a net is not the cure."""
    ours, theirs = interface["local"], answer["address"]
    peer, fault = handshake(interface, theirs, timeout, remedy)
    mtu, note = peer["mtu"] if peer else 0, ""
    if mtu and is_roce(interface):
        sizes = [it + ROCE_OVERHEAD for it in ROCE_MTUS if it <= mtu]
        passed = largest_echo(ours, theirs, sizes, timeout)
        if not passed:
            note = " (not tried, as ICMP is blocked)"
        elif passed < sizes[-1]:
            fault = (
                f"the path loses packets of {sizes[-1]} bytes, and carries {passed}; raise the MTU "
                "of its switches and routers, or lower that of both nodes' interfaces"
            )
    if fault or not peer:
        return False, f"{fault} (it runs rgni {answer['release']})"
    return True, f"rgni {answer['release']}, protocol version {peer['version']}, MTU {mtu}{note}"


def check_peer(name: str, timeout: float) -> Iterator[tuple[str, bool, str]]:
    """For each way to the peer: the interface, whether the way works, and the words for that."""
    theirs, net = locate(name)
    node, interfaces = read_status()
    interfaces = [it for it in interfaces if net in (None, it["interface"])]
    try:
        source = route(theirs)
    except Problem as problem:
        raise Problem(f"{problem}; bring the link up, or add a route to it") from None
    if not interfaces:
        add = f"lnetctl net add --net {net or 'gip'} --if INTERFACE"
        raise Problem(f"this node has no {net or 'open'} interface; add one with `{add}`")
    near = [
        it for it in interfaces if it["local"] == source or as_number(theirs) in subnet(it["local"])
    ]
    for interface in near or interfaces:
        ours = interface["local"]
        if trouble := next(node_problems(node, [interface]), None):
            yield full_name(interface), False, f"the fault is here: {trouble}"
            continue
        try:
            works, words = check_session(interface, ask("ping", ours, theirs, timeout), timeout)
        except Silence:
            works = False
            words = f"the route to it starts at {source}; route it from {ours}, or move the net"
            if near:
                words = explain_silence(ours, theirs, is_roce(interface), timeout)
        yield full_name(interface), works, words


def log_once(warnings: list[str]) -> None:
    """udev calls for this after each of two modules, whichever loads last."""
    try:
        if warnings:
            with open(LOGGED, "x"), open("/dev/kmsg", "wb", buffering=0) as log:
                for warning in warnings:
                    log.write(f"<4>rgni: {warning}\n".encode())
    except FileExistsError:
        pass
    except OSError as error:
        raise Problem(f"{error.filename}: {error.strerror}") from None


def check(arguments: argparse.Namespace) -> int:
    from concurrent.futures import ThreadPoolExecutor  # Slow to import.

    def examine(name: str) -> list[tuple[bool, str]]:
        try:
            ways = list(check_peer(name, arguments.timeout))
        except Problem as problem:
            return [(False, f"{name.strip()}: FAILED: {problem}")]
        return [
            (works, f"{name.strip()} from {way}: {'ok' if works else 'FAILED'}: {words}")
            for way, works, words in ways
        ]

    if arguments.peers:
        if os.geteuid() != 0:
            raise Problem("only root can do this")
        load_module()
    elif arguments.log and not os.path.exists(FOLDER):
        return 0
    node, interfaces = read_status()
    warnings, result = find_warnings(node), 0
    if arguments.log:
        log_once(warnings)
    for warning in warnings:
        print(f"Warning: {warning}")
    if not arguments.peers:
        problems = list(node_problems(node, interfaces))
        print("\n".join(f"Problem: {it}" for it in problems) or "This node has no problem.")
        return 1 if problems else 0
    with ThreadPoolExecutor(16) as pool:
        for lines in pool.map(examine, dict.fromkeys(arguments.peers)):
            for works, line in lines:
                print(line, flush=True)
                result |= not works
    return result
