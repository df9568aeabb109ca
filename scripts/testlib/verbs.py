# SPDX-License-Identifier: GPL-2.0
"""Stock RDMA programs, between the verbs devices of two guests."""

import base64
import functools
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from testlib.cluster import TOP, cache_variable
from testlib.node import CommandError, Node, each, wait_until

TCP_PORT = 18515
# What shows that a server is ready.
TCP_LISTENER = f"grep -qE '^ *[0-9]+: \\w+:{TCP_PORT:X} \\w+:0000 0A' /proc/net/tcp /proc/net/tcp6"
CM_LISTENER = "rdma resource show cm_id | grep -q LISTEN"


def add_devices(nodes: Sequence[Node], drivers: Sequence[str]) -> None:
    by_node = dict(zip(nodes, drivers, strict=True))
    each(nodes, lambda node: node.add_verbs_device(driver=by_node[node]))


def gid_index(node: Node, address: str | None = None) -> int:
    """The place in the GID table of an IPv4 address, or of an IPv6 one written out in full."""
    gid = address or node.address()
    if "." in gid:
        gid = "0000:ffff:{:02x}{:02x}:{:02x}{:02x}".format(*map(int, gid.split(".")))
    find = f"grep -ls '{gid}$' /sys/class/infiniband/*0/ports/1/gids/?"
    return int(wait_until(lambda: node.run(find, check=False).stdout, what=gid).split("/")[-1])


def counters(node: Node, device: str = "rroce0") -> dict[str, int]:
    words = node.run(f"rdma statistic show link {device}/1").stdout.split()[2:]
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def meet(
    server: Node,
    serve: str,
    client: Node,
    connect: str,
    ready: str = TCP_LISTENER,
    *,
    server_ends: bool = True,
) -> str:
    """Runs a server and then its client. Returns their output, and raises if either fails."""
    job = server.background(f"{serve} 2>&1")
    server.run(f"for _ in $(seq 200); do {ready} && break; sleep 0.1; done")
    try:
        output = client.run(f"{connect} 2>&1").stdout
    except AssertionError as error:
        error.add_note(f"the server said: {job.kill().stdout}")
        raise
    return output + (job.wait() if server_ends else job.kill()).stdout


def inside(namespace: str | None) -> str:
    """What goes before a command to run it in a named network namespace."""
    return f"ip netns exec {namespace} " if namespace else ""


def wait_for_gid(node: Node, address: str, namespace: str | None = None) -> None:
    """The RDMA core learns of an IPv4 address from a work item."""
    listing = f"{inside(namespace)}ibv_devinfo -v"
    wait_until(lambda: f":{address}," in node.run(listing, check=False).stdout, what=address)


def rping(
    server: Node,
    client: Node,
    address: str,
    count: int = 10,
    *,
    lossy: bool = False,
    namespaces: tuple[str | None, str | None] = (None, None),
) -> None:
    """The client disconnects only once, so on a lossy link the server may never learn of it."""
    options = f"-V -C {count} -S 30000 -a {address}"
    at_server, at_client = map(inside, namespaces)
    serve, connect = f"{at_server}rping -s {options}", f"{at_client}rping -c {options}"
    output = meet(server, serve, client, connect, at_server + CM_LISTENER, server_ends=not lossy)
    if re.search("mismatch|failed|error", output):
        raise CommandError(output)


@contextmanager
def pinging(
    server: Node,
    client: Node,
    address: str,
    namespaces: tuple[str | None, str | None] = (None, None),
) -> Iterator[Callable[[], None]]:
    """Keeps one connection under checked traffic. Gives a call that waits for more of it."""
    options, log = f"-V -S 5000 -a {address}", f"/tmp/pings.{namespaces[1]}"
    at_server, at_client = map(inside, namespaces)
    jobs = [server.background(f"exec {at_server}rping -s {options}")]
    wait_until(lambda: server.succeeds(at_server + CM_LISTENER))
    client.run(f": >{log}")
    # A byte for each ping.
    count = f"stdbuf -o0 tr -dc '\\n' >>{log}"
    jobs.append(client.background(f"{at_client}rping -c -v {options} | {count}"))

    def goes_on() -> None:
        def pings() -> int:
            return int(client.run(f"stat -c %s {log}").stdout)

        before = pings()
        wait_until(lambda: pings() > before + 5 or not jobs[1].running, what="further pings")
        if not all(job.running for job in jobs):
            raise CommandError("".join(job.kill().stderr for job in jobs))

    try:
        goes_on()
        yield goes_on
    finally:
        for job in jobs:
            job.kill()


@functools.cache
def _build_programs(arm64: bool) -> Path:
    output = TOP / ("build/arm64-verbs" if arm64 else "build/verbs")
    output.mkdir(parents=True, exist_ok=True)
    make = ["make", "-sC", str(output), "-f", f"{TOP}/tests/guest/rroce/verbs/Makefile"]
    if arm64:
        compiler = f"clang --target=aarch64-linux-gnu --sysroot={cache_variable('ARM64_ROOT')}"
        make += [f"CC={compiler}", "LDFLAGS=-fuse-ld=lld"]
    subprocess.run([TOP / "scripts/enter", *make], check=True)
    return output


def program(name: str, *, arm64: bool = False) -> Path:
    """One of those in tests/guest/rroce/verbs, built, at the same path as in the guests."""
    return _build_programs(arm64) / name


def exchange(server: Node, client: Node, leave_out: str = "") -> None:
    """Every operation of every service, with every byte checked."""
    serve, connect = (
        f"LEAVE_OUT={leave_out} {program('exchange', arm64=node.is_arm64)} {gid_index(node)}"
        for node in (server, client)
    )
    output = meet(server, serve, client, f"{connect} {server.address('eth1')}")
    if output.count("exchanged") != 2:
        raise CommandError(output)


@contextmanager
def capture(node: Node, path: Path, only: str = "udp port 4791") -> Iterator[Path]:
    """Records the node's packets, for a file on the host that is there afterwards."""
    node.stop_gro()
    dump = f"tcpdump -i eth0 -B 65536 --immediate-mode -s 4300 -Z root -w /tmp/capture {only}"
    node.run(f"{dump} &>/tmp/tcpdump & until grep -qs listening /tmp/tcpdump; do sleep 0.1; done")
    yield path
    stop = "sleep 0.5; killall --wait tcpdump; rm /tmp/tcpdump; base64 /tmp/capture"
    path.write_bytes(base64.b64decode(node.run(stop).stdout))
