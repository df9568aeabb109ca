# SPDX-License-Identifier: GPL-2.0
"""The KUnit suites, which run as the modules built with them load."""

from testlib import kunit


def test_kunit(nodes, request):
    node = nodes[0]
    # It cannot be loaded beside rxe, which the other modules' suites may run on.
    outcomes = kunit.run(node, "modprobe --dirname /kunit rdma_rroce")
    node.run("rmmod rdma_rroce")
    node.add_verbs_device()
    modules = node.run("basename -s .ko /kunit/lib/modules/*/rgni/*.ko").stdout.split()
    modules.remove("rdma_rroce")
    outcomes += kunit.run(node, f"modprobe --dirname /kunit --all {' '.join(modules)}")
    request.node.user_properties += [("kunit", outcome) for outcome in outcomes]
