# SPDX-License-Identifier: GPL-2.0
"""The KUnit suites, which run as the modules built with them load."""

from testlib import kunit


def test_kunit(nodes, request):
    request.node.user_properties += [("kunit", outcome) for outcome in kunit.run_all(nodes[0])]
