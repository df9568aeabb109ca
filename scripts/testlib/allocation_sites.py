# SPDX-License-Identifier: GPL-2.0
"""Finds the calls of the kernel's allocators in modules, named as alloc_probe names them."""

import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

FUNCTION = re.compile(r"[0-9a-f]{16} <(.*)>:")
CALL = re.compile(r"\s+([0-9a-f]+):\s+R_X86_64_PLT32\s+(\w+)")
# The argument with the GFP flags. Rust frees with the same call, and with none.
SETS_FLAGS, NO_FLAGS = re.compile(r", %[er]cx( +#.*)?$"), "xorl\t%ecx, %ecx"
# A box of nothing is made with that call too, but takes no memory.
SETS_SIZE, NO_SIZE = re.compile(r", %[er]si( +#.*)?$"), "xorl\t%esi, %esi"
RUST_ALLOCATOR = re.compile(r"rust_helper_\w*realloc\w*")
# Each is one site, which jumps to its allocator. So it shows only as a call of its own.
C_HELPERS = {"rgni_alloc_skb", "rgni_vzalloc_accounted"}


def _calls(module: Path) -> Iterator[tuple[str, int]]:
    command = ["llvm-objdump", "-drC", "--no-show-raw-insn", "-j", ".text", str(module)]
    function, seen = "", Counter[str]()
    frees = no_size = is_empty = False
    for line in subprocess.check_output(command, text=True).splitlines():
        if start := FUNCTION.fullmatch(line):
            function = start[1]
        elif SETS_FLAGS.search(line):
            frees = NO_FLAGS in line
        elif SETS_SIZE.search(line):
            no_size = NO_SIZE in line
        elif "aligned_layout" in line:
            is_empty = no_size
        elif call := CALL.match(line):
            returns_to = int(call[1], 16) + 4
            if call[2] in C_HELPERS:
                yield call[2], returns_to
            elif RUST_ALLOCATOR.fullmatch(call[2]) and not (frees or is_empty):
                seen[function] += 1
                yield f"{function}, call {seen[function]}", returns_to


def sites(modules: Iterable[Path]) -> dict[str, set[str]]:
    """For each site, the places that it returns to. Each module has a copy of a shared crate."""
    found = defaultdict(set)
    for module in modules:
        for name, offset in _calls(module):
            found[name].add(f"{module.stem}:.text:{offset}")
    return found
