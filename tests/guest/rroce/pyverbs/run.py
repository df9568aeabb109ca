# SPDX-License-Identifier: GPL-2.0
"""Usage: run.py DEVICE GID_INDEX <CASES. Runs cases of rdma-core's own suite, in a guest.

Prints each case's name with "passed", or with why it did not pass.
"""

import gzip
import importlib
import sys
import unittest
from pathlib import Path

SUITE = Path("/usr/share/doc/rdma-core/tests")
COPY = Path("/tmp/pyverbs")


def unpack(modules):
    """Debian compresses the larger files. The package's own __init__ would import them all."""
    (COPY / "tests").mkdir(parents=True, exist_ok=True)
    for file in SUITE.iterdir():
        name = file.name.removesuffix(".gz")
        if name != "__init__.py" and (not name.startswith("test_") or name[:-3] in modules):
            text = file.read_bytes()
            text = gzip.decompress(text) if file.suffix == ".gz" else text
            (COPY / "tests" / name).write_bytes(text)
    sys.path[:0] = [str(COPY), str(COPY / "tests")]


def main():
    device, gid = sys.argv[1:]
    cases = sys.stdin.read().split()
    unpack({case.split(".")[0] for case in cases})
    sys.argv[1:] = ["--dev", device, "--gid", gid]
    importlib.import_module("args_parser").parser.parse_args()
    for case in cases:
        result = unittest.TestResult()
        unittest.defaultTestLoader.loadTestsFromName(f"tests.{case}").run(result)
        troubles = [text for _, text in result.errors + result.failures + result.skipped]
        print(f"\n{case}", repr(troubles) if troubles or not result.testsRun else "passed")


if __name__ == "__main__":
    main()
