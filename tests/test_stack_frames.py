# SPDX-License-Identifier: GPL-2.0
"""A kernel stack has 16 KiB, and rustc does not warn of a large frame as the C compiler does."""

import re
import subprocess

from testlib.cluster import TOP

# CONFIG_FRAME_WARN's default.
LIMIT = 2048
FUNCTION = re.compile(r"^[0-9a-f]+ <(.*)>:\n((?:.+\n)*)", re.MULTILINE)


def frames(module):
    code = subprocess.check_output(["llvm-objdump", "-dC", "--no-show-raw-insn", module], text=True)
    for name, body in FUNCTION.findall(code):
        for size in re.findall(r"subq\s+\$(0x[0-9a-f]+), %rsp", body):
            yield name, int(size, 16)


def test_no_function_has_a_larger_frame_than_c_may():
    subprocess.run([TOP / "scripts/build", "base"], check=True)
    found = [frame for module in (TOP / "build/base").glob("*.ko") for frame in frames(module)]
    assert len(found) > 100
    assert [(name, size) for name, size in found if size > LIMIT] == []
