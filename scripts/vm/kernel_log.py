# SPDX-License-Identifier: GPL-2.0
"""Finds the reports in a kernel's log that fail a run."""

import re

REPORT_LINES = 60

# The cluster writes this to the console of a guest that stopped answering.
HUNG = "cluster: the guest hung"

FAULT = re.compile(
    r"^(\[[ \d.]+\] )?(WARNING:|BUG:|kernel BUG at|Oops|Kernel panic|UBSAN:|watchdog: BUG"
    r"|general protection fault|INFO: task .* blocked|INFO: trying to register non-static key"
    r"|Unable to handle kernel|Internal error:"
    rf"|rcu: INFO: .*stall|rust_kernel: panicked|LustreError: .*LBUG|LNetError: .*LBUG|{HUNG})",
    re.MULTILINE,
)


def first_fault(log: str) -> str | None:
    """The first warning, oops, KASAN, lockdep or stall report, with the lines after it."""
    if found := FAULT.search(log):
        return "\n".join(log[found.start() :].splitlines()[:REPORT_LINES])
    return None
