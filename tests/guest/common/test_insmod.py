# SPDX-License-Identifier: GPL-2.0
"""The modules load with plain insmod, which resolves nothing for them."""

import pytest


@pytest.mark.parametrize(
    "module", ["rgni", "rgni_perf", "rdma_rroce", pytest.param("kgnilnd", marks=pytest.mark.lustre)]
)
def test_module_loads_and_unloads(nodes, module):
    node = nodes[0]
    # One "insmod PATH" a line, with what the module needs first.
    node.run("set -e\n" + node.run(f"modprobe --show-depends {module} | awk '!seen[$0]++'").stdout)
    assert node.read(f"/sys/module/{module}/initstate") == "live"
    node.run(f"rmmod {module}")
    assert not node.succeeds(f"test -e /sys/module/{module}")
