# SPDX-License-Identifier: GPL-2.0
"""The KUnit suites, which run as the modules built with them load."""

from testbed import kunit


def test_kunit(nodes, request):
    node = nodes[0]
    node.add_verbs_device()
    modules = node.run("basename -s .ko /kunit/lib/modules/*/rgni/*.ko").stdout.split()
    outcomes = kunit.run(node, f"modprobe --dirname /kunit --all {' '.join(modules)}")
    request.node.user_properties += [("kunit", outcome) for outcome in outcomes]
