# SPDX-License-Identifier: GPL-2.0
"""The instructions that guests' kernels run, in a cluster that was booted to count them."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from testlib.node import CommandError, Node

# As in scripts/vm/count_blocks.c.
BLOCK = np.dtype([("address", "u8"), ("instructions", "u8"), ("runs", "u8")])
KERNEL = "kernel"

# By module and symbol.
type Profile = dict[tuple[str, str], float]


class Meter:
    """For one node, while it keeps the modules that it has now."""

    def __init__(self, node: Node) -> None:
        self._blocks = np.memmap(node.folder / f"node{node.number}.blocks", BLOCK, "r")
        lines = node.run("grep -i '^[0-9a-f]* [tw] ' /proc/kallsyms").stdout.splitlines()
        symbols = sorted(
            (int(address, 16), module[0].strip("[]") if module else KERNEL, name)
            for address, _, name, *module in map(str.split, lines)
        )
        self._starts = np.array([address for address, _, _ in symbols], "u8")
        self._names = [(module, name) for _, module, name in symbols]
        self._addresses = {name: address for address, _, name in symbols}

    def read(self) -> NDArray[np.void]:
        return np.array(self._blocks)

    def calls(self, function: str, reading: NDArray[np.void] | None = None) -> int:
        blocks = self._blocks if reading is None else reading
        return int(blocks["runs"][blocks["address"] == np.uint64(self._addresses[function])].sum())

    def between(
        self, before: NDArray[np.void], after: NDArray[np.void]
    ) -> Counter[tuple[str, str]]:
        spent = (after["runs"] - before["runs"]) * after["instructions"]
        ran = np.flatnonzero(spent)
        owners = np.searchsorted(self._starts, after["address"][ran], "right") - 1
        counts: Counter[tuple[str, str]] = Counter()
        for owner, instructions in zip(owners, spent[ran], strict=True):
            counts[self._names[owner]] += int(instructions)
        return counts


def per_call(
    meters: Sequence[Meter], function: str, calls: int, flowing: Callable[[], bool]
) -> Profile:
    """What all nodes run for each call of a kernel function on the first, under steady traffic.

    Nothing asks the guests anything meanwhile. A quarter as many calls go first, as a warm-up.
    """
    first = meters[0]

    def read_after(count: int) -> list[NDArray[np.void]]:
        wanted = first.calls(function) + count
        while first.calls(function) < wanted:
            if not flowing():
                raise CommandError(f"the traffic ended before {function} had run {calls} times")
            time.sleep(0.05)
        return [meter.read() for meter in meters]

    before, after = read_after(calls // 4), read_after(calls)
    made = first.calls(function, after[0]) - first.calls(function, before[0])
    total = sum(map(Meter.between, meters, before, after), Counter[tuple[str, str]]())
    return {name: count / made for name, count in total.most_common()}
