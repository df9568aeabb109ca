# SPDX-License-Identifier: GPL-2.0
"""What an idle peer costs, by the kernel's own count of its pages.

One node plays many peers, each an address with an interface of its own. The other
connects to them all, and the growth of its kernel is divided by their number. That takes
in slab, vmalloc and whole pages alike: queue pairs, queues, regions, and LNet's own share.
"""

import re
import time
from collections.abc import Mapping, Sequence

from benchmark.speed import NO_DISCOVERY
from testlib import lnet
from testlib.node import SUBNETS, Node, each

FIRST_HOST = 100
MAX_PEERS = 128
PAGE_KIB = 4


def kernel_kib(node: Node) -> int:
    """All memory but the free pages, the pages of files and processes, and reclaimable caches."""
    # The pause lets deferred frees happen; lctl empties Lustre's trace buffers.
    time.sleep(2)
    text = node.run(
        "lctl clear; sysctl -q vm.stat_refresh=1; cat /proc/meminfo /proc/zoneinfo"
    ).stdout
    meminfo = {name: int(kib) for name, kib in re.findall(r"^(\S+): +(\d+) kB", text, re.MULTILINE)}
    free_per_cpu = sum(map(int, re.findall(r"^ +count: +(\d+)", text, re.MULTILINE))) * PAGE_KIB
    others = ("MemFree", "AnonPages", "Cached", "Buffers", "PageTables", "SReclaimable")
    return meminfo["MemTotal"] - free_per_cpu - sum(meminfo[name] for name in others)


def idle_peer_kib(
    nodes: Sequence[Node], net: str, options: Mapping[str, object], peers: int
) -> float:
    node, crowd = nodes
    _, first_peer = lnet.up(nodes, net, options=options, lnet_options=NO_DISCOVERY)
    addresses = [f"{SUBNETS['eth0']}.{FIRST_HOST + index}" for index in range(peers)]
    commands = (
        f"address add {address}/24 dev eth0 label eth0:{index}\n"
        for index, address in enumerate(addresses)
    )
    crowd.run("ip -batch -", stdin="".join(commands))
    for index in range(peers):
        lnet.add_net(crowd, net, f"eth0:{index}")

    # The first connection also pays for what all of them share.
    node.run(f"lnetctl ping {first_peer}")
    kernel_kib(node)
    before = kernel_kib(node)
    node.run(" && ".join(f"lnetctl ping {address}@{net}" for address in addresses))
    growth = kernel_kib(node) - before
    each(nodes, Node.reset)
    return growth / peers
