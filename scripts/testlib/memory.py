# SPDX-License-Identifier: GPL-2.0
"""How much memory a guest's kernel holds, and what kmemleak says it has lost."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from testlib.node import Node

KMEMLEAK = "/sys/kernel/debug/kmemleak"
# kmemleak keeps quiet about younger objects.
LEAK_AGE_SECONDS = 5

# Shrinking a cache also empties KASAN's quarantine of it.
SETTLE = """echo 3 >/proc/sys/vm/drop_caches
    for cache in /sys/kernel/slab/{kmalloc-*,skbuff*,dentry}/shrink; do echo 1 >$cache; done
    echo 1 >/proc/sys/vm/stat_refresh"""
# Free pages that a CPU keeps at hand, and that MemFree leaves out.
FREE_LISTS = "awk '/count:/ { n += $2 } END { print \"Lists:\", n * 4 }' /proc/zoneinfo"
# What the debug kernel keeps of each stack that it has seen. It never frees that.
DEPOT = "/sys/kernel/debug/stackdepot/stats"
DEPOT_POOL_KIB = 16
MOST_READINGS, STEADY_KIB = 20, 256


def _kib(text: str, *names: str) -> int:
    fields = dict(re.findall(r"^(\S+):\s+(\d+)", text, re.MULTILINE))
    return sum(int(fields.get(name, 0)) for name in names)


def _reading(node: Node) -> int:
    text = node.run(f"{SETTLE}; cat /proc/meminfo {DEPOT}; {FREE_LISTS}", timeout=600).stdout
    others = ["MemFree", "Lists", "Buffers", "Cached", "AnonPages", "PageTables", "SReclaimable"]
    return _kib(text, "MemTotal") - _kib(text, *others) - DEPOT_POOL_KIB * _kib(text, "pools")


def kernel_kib(node: Node) -> int:
    """All that is neither free, nor a cache that can go, nor a process's or a file's."""
    # What one round frees waits for RCU and in the quarantine, and frees more in the next.
    readings = [_reading(node), _reading(node)]
    while readings[-1] < readings[-2] - STEADY_KIB and len(readings) < MOST_READINGS:
        readings.append(_reading(node))
    print(f"{node}: the kernel holds {readings} KiB")
    return min(readings)


def forget_leaks(node: Node) -> None:
    leaks(node)
    node.write(KMEMLEAK, "clear")


def leaks(node: Node) -> str:
    """kmemleak's report. The guest must have been booted with `leaks=True`."""
    time.sleep(LEAK_AGE_SECONDS)
    # An object is reported once it has not changed between two scans.
    scan = f"echo scan >{KMEMLEAK}"
    return node.run(f"{scan} && {scan} && cat {KMEMLEAK}", timeout=900).stdout


@contextmanager
def shortage(node: Node, module: str, outside: str) -> Iterator[Callable[[], int]]:
    """Fails what `module` allocates, unless the module `outside` is on the stack too.

    Yields a function that counts the failures.
    """
    folder, plenty = "/sys/kernel/debug/failslab", 1 << 30
    settings: dict[str, object] = {"ignore-gfp-wait": "N", "verbose": 0, "times": plenty}
    for kind, name in ("require", module), ("reject", outside):
        text = node.run(f"grep -i ' t .*\\[{name}]' /proc/kallsyms").stdout
        addresses = [int(line.split()[0], 16) for line in text.splitlines()]
        settings |= {f"{kind}-start": hex(min(addresses)), f"{kind}-end": hex(max(addresses))}
    settings["probability"] = 100
    node.run(" && ".join(f"echo {value} >{folder}/{name}" for name, value in settings.items()))
    try:
        yield lambda: plenty - int(node.read(f"{folder}/times"))
    finally:
        node.write(f"{folder}/probability", 0)
