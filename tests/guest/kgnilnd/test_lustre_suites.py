# SPDX-License-Identifier: GPL-2.0
"""Lustre's own LNet tests, over kgnilnd. Every case either runs, or is listed with a reason."""

import re
from collections import defaultdict

import pytest

from testlib import lnet, lustre_suites

pytestmark = [pytest.mark.lustre, pytest.mark.soak, pytest.mark.cluster(nodes=3)]

# These check NIDs or parameters against a list of nets that has gni, but not gip.
NEED_GNI = {"100", "102", "103", "310"}
# lnetctl sets an LND's time-out for gni, but not for gip.
SETS_TIMEOUT = (
    r"--lnd-timeout|lnet_health_pre|set_ltt_node|do_(lnet_health_ping|peer_set_health)_test"
)

LEFT_OUT = {
    "Lustre itself excludes it": "253 254",
    "needs four nodes": "226",
    "needs NIDs with IP addresses, on a net that its list has": "101",
}


def why_not(name, text):
    """Why a case of sanity-lnet.sh does not apply, if it does not."""
    if not re.search(r"NETTYPE|setup_health_test|setup_router_test", text):
        return "does not use the LND under test"
    if re.search(r'skip "(Need|Test written for) (tcp|o2ib|kfi)', text):
        return "written for another LND"
    if "check_nid_in_recovq" in text:
        return "needs `lnetctl debug recovery`, which prints nothing in these guests, also for tcp"
    return next((why for why, names in LEFT_OUT.items() if name in names.split()), None)


def report(request, skipped):
    """Hands the reasons to scripts/run-tests, for its summary."""
    for why, names in skipped.items():
        line = f"sanity-lnet.sh {' '.join(names)}: {why}"
        print(line)
        request.node.user_properties += [("skipped", line)] * len(names)


@pytest.mark.parametrize("net", ["gip", "gni"])
def test_sanity_lnet(request, cluster, nodes, net):
    chosen, skipped = [], defaultdict(list)
    for name, text in lustre_suites.cases(cluster.lustre, "sanity-lnet").items():
        needs_gni = name in NEED_GNI or re.search(SETS_TIMEOUT, text)
        if net == ("gni" if needs_gni else "gip"):
            (skipped[why] if (why := why_not(name, text)) else chosen).append(name)
    lustre_suites.prepare(nodes)
    results = lustre_suites.run(nodes[0], cluster.lustre, "sanity-lnet", chosen, 7200, NETTYPE=net)
    for name, result in results.items():
        if result.verdict == "SKIP":
            skipped[result.reason].append(name)
    report(request, skipped)
    assert {name: case.reason for name, case in results.items() if case.verdict == "FAIL"} == {}
    assert any(result.verdict == "PASS" for result in results.values())


def test_lnet_selftest(cluster, nodes):
    lustre_suites.prepare(nodes)
    lnet.up(nodes)
    # MODPROBE keeps the script from loading the file system's modules, which it does not use.
    settings = {"NETTYPE": "gip", "MODPROBE": "modprobe", "CLIENTS": "node1", "smoke_DURATION": 25}
    results = lustre_suites.run(
        nodes[0], cluster.lustre, "lnet-selftest", ["smoke"], 900, **settings
    )
    smoke = results["smoke"]
    assert smoke.verdict == "PASS", smoke.reason
    # The script passes also if nothing moved, or if it could not count the errors.
    assert any(map(float, re.findall(r"^\[W\] Avg: ([\d.]+) +MiB/s", smoke.output, re.MULTILINE)))
    assert "Total 0 error nodes" in smoke.output
