# SPDX-License-Identifier: GPL-2.0
"""The Debian packages, installed with apt beside the stock kernel, and the boot-time examples."""

import shlex
import subprocess

import pytest

from testlib import lnet, perf
from testlib.cluster import TOP, boot, cache_variable
from testlib.node import each

# What installing any package changes.
BOOKKEEPING = ["proc", "dev", "tmp", "run", "var/log", "var/cache", "var/lib/apt", "var/lib/dpkg"]


class Root:
    """A copy of the root with the stock kernel."""

    def __init__(self, path):
        self.path = path
        subprocess.run(["cp", "-a", cache_variable("STOCK_ROOT"), path], check=True)
        (self.release,) = (folder.name for folder in (path / "usr/lib/modules").iterdir())

    def run(self, script):
        enter = (
            f"mount -t proc proc {self.path}/proc && mount --rbind /dev {self.path}/dev && "
            f"exec chroot {self.path} env -i PATH=/usr/sbin:/usr/bin bash -ec {shlex.quote(script)}"
        )
        unshare = ["unshare", "--mount", "--propagation", "unchanged", "sh", "-c", enter]
        return subprocess.check_output(unshare, text=True)

    def files(self):
        skipped = " ".join(f"-path /{folder} -prune -o" for folder in BOOKKEEPING)
        return set(self.run(f"find / {skipped} -print").splitlines())


def move_traffic(root):
    with boot(root=root.path) as cluster:
        client, server = cluster.nodes
        assert client.run("uname -r").stdout.strip() == root.release
        start = "sed -n 's/%I/eth0/g; s/^ExecStart=//p' /usr/lib/systemd/system/rroce@.service | sh"
        each(cluster.nodes, lambda node: node.run(f"{start} && rgni-perf serve eth0", timeout=300))
        for operation in "smsg", "put", "get", "atomic":
            assert perf.run(client, server, operation, count=100, seconds=120)["ops"] == 100
        client.run(f"rgni reset && rgni ping {server.address()} --timeout 30")
        perf.run(server, client, "put", count=3, seconds=120)
        unload = "rgni-perf stop eth0 && rmmod rgni_perf rgni rdma_rroce"
        each(cluster.nodes, lambda node: node.run(unload))


@pytest.mark.soak
def test_packages_on_the_stock_kernel(tmp_path):
    if not cache_variable("STOCK_ROOT").exists():
        pytest.skip("no root with the stock kernel; run scripts/setup stock")
    root = Root(tmp_path / "root")
    subprocess.run(["make", "-sC", TOP, "dist", f"DIST={root.path}/tmp"], check=True)
    root.run(f"cd /tmp; tar xf rgni-*.tar.gz; make -C rgni-*/ deb KERNEL={root.release} >&2")
    before = root.files()
    for modules in f"rgni-modules-{root.release}", "rgni-dkms":
        debs = " ".join(f"/tmp/rgni-*/build/deb/{name}_*.deb" for name in (modules, "rgni-tools"))
        root.run(f"apt-get install -y --no-install-recommends {debs} >&2")
        root.run("systemd-analyze verify --man=no rroce@eth0.service")
        move_traffic(root)
        root.run(f"apt-get purge -y {modules} rgni-tools >&2")
        assert [name for name in root.files() - before if "rgni" in name or "rroce" in name] == []
        assert "rgni" not in (root.path / f"usr/lib/modules/{root.release}/modules.dep").read_text()


def test_modinfo_describes_every_parameter(nodes):
    node = nodes[0]
    for module in filter(node.has_module, ["rgni", "rgni_perf", "rdma_rroce", "kgnilnd"]):
        typed, described = (
            dict(line.split(":", 1) for line in node.run(command).stdout.splitlines())
            for command in (
                f"grep -aoz '^parmtype=.*' $(modinfo -n {module}) | tr '\\0' '\\n' | cut -d= -f2",
                f"grep -aoz '^parm=.*' $(modinfo -n {module}) | tr '\\0' '\\n' | cut -d= -f2-",
            )
        )
        assert typed and typed.keys() == described.keys()
        assert all(len(text.split()) > 1 for text in described.values())


@pytest.mark.lustre
def test_the_examples_bring_a_net_up(nodes):
    def start(node):
        node.run(f"cp {TOP}/packaging/modprobe.conf /etc/modprobe.d/test-example.conf")
        node.add_verbs_device()
        node.run(f"modprobe lnet; lnetctl lnet configure; lnetctl import {TOP}/packaging/lnet.conf")

    each(nodes, start)
    assert lnet.ping(nodes[0], f"{nodes[1].address()}@gip")
    assert int(nodes[0].read("/sys/module/kgnilnd/parameters/pkey"), 0) == 0x10001
