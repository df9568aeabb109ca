# SPDX-License-Identifier: GPL-2.0
"""Judges the KUnit suites that ran in a guest."""

import re

from testbed.node import Node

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


def results(node: Node) -> list[str]:
    """Judges the suites of the loaded modules."""
    report = node.run("find /sys/kernel/debug/kunit -name results -exec cat {} +").stdout
    return judge(report)
