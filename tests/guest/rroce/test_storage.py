# SPDX-License-Identifier: GPL-2.0
"""The kernel's storage clients on rroce, with verified data."""

import pytest

from testlib import ko2iblnd, nvme, verbs

pytestmark = pytest.mark.soak
# The providers of the client and the server.
PAIRS = pytest.mark.parametrize(
    "drivers", [("rroce", "rroce"), ("rroce", "rxe"), ("rxe", "rroce")], ids="-".join
)


@PAIRS
def test_nvme_over_fabrics(nodes, drivers):
    verbs.add_devices(nodes, drivers)
    with nvme.connected(*nodes) as disk:
        nodes[0].run(
            f"""set -e; cd /tmp
            head -c 8M /dev/urandom >data
            dd if=data of={disk} bs=1M oflag=direct
            dd if=data of={disk} bs=512 count=64 oflag=direct
            for bs in 12k 1M; do dd if={disk} bs=$bs iflag=direct | cmp -n 8M data; done"""
        )


@PAIRS
def test_nfs_over_rdma(nodes, drivers):
    client, server = nodes
    verbs.add_devices(nodes, drivers)
    try:
        server.run(
            f"""set -e
            modprobe -a nfsd rpcrdma
            mkdir -p /mnt/export /run/rpcbind
            mount -t tmpfs export /mnt/export
            mount -t nfsd nfsd /proc/fs/nfsd
            rpcbind; rpc.mountd
            exportfs -o rw,no_root_squash,insecure,fsid=1 {client.address()}:/mnt/export
            rpc.nfsd --rdma=20049 2"""
        )
        options = "vers=3,proto=rdma,port=20049,mountproto=tcp,nolock"
        digest = client.run(
            f"""set -e; cd /tmp
            modprobe rpcrdma
            mkdir -p /mnt/nfs
            mount -t nfs -o {options} {server.address()}:/mnt/export /mnt/nfs
            head -c 8000003 /dev/urandom >data
            dd if=data of=/mnt/nfs/data bs=1M conv=fsync
            for bs in 12k 1M; do dd if=/mnt/nfs/data bs=$bs iflag=direct | cmp data; done
            grep -q proto=rdma /proc/mounts
            cksum <data"""
        ).stdout
        assert server.run("cksum </mnt/export/data").stdout == digest
    finally:
        client.run("umount /mnt/nfs", check=False)
        server.run(
            """rpc.nfsd 0; exportfs -ua; exportfs -f; killall --wait rpc.mountd rpcbind
            umount /proc/fs/nfsd /mnt/export""",
            check=False,
        )


@pytest.mark.lustre
@ko2iblnd.NO_LOCKDEP
@PAIRS
def test_ko2iblnd(nodes, drivers):
    verbs.add_devices(nodes, drivers)
    ko2iblnd.move_bulk(nodes)
