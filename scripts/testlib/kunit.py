# SPDX-License-Identifier: GPL-2.0
"""Judges the KUnit suites that ran in a guest."""

import re

from testlib.node import Node

# Indented, unlike the line that sums up a suite.
CASE = re.compile(r"^ +(ok|not ok) \d+ (.*?)(?: # SKIP *(.*))?$", re.MULTILINE)


class KunitError(AssertionError):
    """A case failed, or none ran."""


def judge(report: str) -> list[str]:
    """For each case in a KTAP report, "passed" or why it was skipped."""
    if re.search(r"^ *not ok ", report, re.MULTILINE):
        raise KunitError(f"a KUnit case failed:\n{report}")
    outcomes = [
        "passed" if case[3] is None else f"KUnit {case[2]}: {case[3]}"
        for case in CASE.finditer(report)
    ]
    if "passed" not in outcomes:
        raise KunitError(f"no KUnit case ran:\n{report}")
    return outcomes


def run(node: Node, load: str) -> list[str]:
    """Judges the suites that a command loads. The kernel's built-in ones do not count."""

    def suites() -> set[str]:
        return set(node.run("find /sys/kernel/debug/kunit -name results").stdout.splitlines())

    built_in = suites()
    node.run(load, timeout=300)
    return judge("\n".join(map(node.read, sorted(suites() - built_in))))


def run_all(node: Node) -> list[str]:
    """Judges the suites of all our modules."""
    # It cannot be loaded beside rxe, which the other modules' suites may run on.
    outcomes = run(node, "modprobe --dirname /kunit rdma_rroce")
    node.run("rmmod rdma_rroce")
    node.add_verbs_device()
    modules = node.run("basename -s .ko /kunit/lib/modules/*/rgni/*.ko").stdout.split()
    modules.remove("rdma_rroce")
    return outcomes + run(node, f"modprobe --dirname /kunit --all {' '.join(modules)}")
