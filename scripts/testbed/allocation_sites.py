# SPDX-License-Identifier: GPL-2.0
"""Finds the calls of the kernel's allocators in a module, named as alloc_probe names them."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

ALLOCATOR = re.compile(r"rust_helper_\w*realloc\w*|rgni_alloc_skb|rgni_vzalloc_accounted")
RELOCATION = re.compile(r"\s+([0-9a-f]+):\s+R_X86_64_PLT32\s+(\w+)")
FUNCTION = re.compile(r"[0-9a-f]{16} <(.*)>:")
# Rust frees with the same call, but with a size and flags of zero.
NO_SIZE, NO_FLAGS = "xorl\t%esi, %esi", "xorl\t%ecx, %ecx"
ARGUMENT_LINES = 12
# In these, the compiler sets those arguments further from the call.
ONLY_FREES = re.compile(r"drop_in_place|::(release|deliver)$")


def sites(module: Path) -> Iterator[tuple[str, str]]:
    """The place that each call returns to, and the function that it is in."""
    command = ["llvm-objdump", "-drC", "--no-show-raw-insn", "-j", ".text", str(module)]
    lines = subprocess.check_output(command, text=True).splitlines()
    function = ""
    for index, line in enumerate(lines):
        if start := FUNCTION.fullmatch(line):
            function = start[1]
        elif (call := RELOCATION.match(line)) and ALLOCATOR.fullmatch(call[2]):
            arguments = "\n".join(lines[index - ARGUMENT_LINES : index])
            frees = NO_SIZE in arguments and NO_FLAGS in arguments
            if not frees and not ONLY_FREES.search(function):
                yield f"{module.stem}:.text:{int(call[1], 16) + 4}", function
