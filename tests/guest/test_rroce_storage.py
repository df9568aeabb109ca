# SPDX-License-Identifier: GPL-2.0
"""The kernel's storage clients on rroce, with verified data."""

import pytest

from testbed import lnet, lst, verbs
from testbed.node import each, wait_until

pytestmark = pytest.mark.soak
# The providers of the client and the server.
PAIRS = pytest.mark.parametrize(
    "drivers", [("rroce", "rroce"), ("rroce", "rxe"), ("rxe", "rroce")], ids="-".join
)
TARGET = "/sys/kernel/config/nvmet"


@PAIRS
def test_nvme_over_fabrics(nodes, drivers):
    host, target = nodes
    verbs.add_devices(nodes, drivers)
    target.run(
        f"""set -e
        modprobe -a nvmet_rdma loop
        truncate -s 16M /tmp/disk
        cd {TARGET}
        mkdir -p subsystems/disk/namespaces/1 ports/1
        echo 1 >subsystems/disk/attr_allow_any_host
        losetup --find --show /tmp/disk >subsystems/disk/namespaces/1/device_path
        echo 1 >subsystems/disk/namespaces/1/enable
        cd ports/1
        echo rdma >addr_trtype; echo ipv4 >addr_adrfam
        echo {target.address()} >addr_traddr; echo 4420 >addr_trsvcid
        ln -s {TARGET}/subsystems/disk subsystems"""
    )
    try:
        host.run(f"modprobe nvme_rdma && nvme connect -t rdma -n disk -a {target.address()}")
        wait_until(lambda: host.succeeds("test -e /dev/nvme0n1"))
        host.run(
            """set -e; cd /tmp
            head -c 8M /dev/urandom >data
            dd if=data of=/dev/nvme0n1 bs=1M oflag=direct
            dd if=data of=/dev/nvme0n1 bs=512 count=64 oflag=direct
            for bs in 12k 1M; do dd if=/dev/nvme0n1 bs=$bs iflag=direct | cmp -n 8M data; done"""
        )
    finally:
        host.run("nvme disconnect -n disk")
        target.run(
            f"""cd {TARGET}; rm ports/1/subsystems/disk
            rmdir ports/1 subsystems/disk/namespaces/1 subsystems/disk; losetup -D"""
        )


@pytest.mark.lustre
@PAIRS
def test_ko2iblnd(nodes, drivers):
    verbs.add_devices(nodes, drivers)
    each(nodes, lambda node: node.run("modprobe lnet && lnetctl lnet configure"))
    each(nodes, lambda node: lnet.add_net(node, "o2ib"))
    with lst.session(nodes, *(lnet.nid(node, "o2ib") for node in nodes)) as session:
        tests = lst.brw("write", "1M"), lst.brw("read", "1M")
        session.run_until(lst.Rates.has_bulk_both_ways, *tests, concurrency=2)
        assert session.errors().total == 0
