# SPDX-License-Identifier: GPL-2.0
"""The Debian packages, installed with apt beside Debian's kernels, and the boot-time examples."""

import shlex
import shutil
import subprocess

import pytest

from testlib import lnet, perf
from testlib.cluster import TOP, boot, cache_path
from testlib.node import each

# What installing any package changes.
BOOKKEEPING = ["proc", "dev", "tmp", "run", "var/log", "var/cache", "var/lib/apt", "var/lib/dpkg"]


class Root:
    """A copy of a root with one of Debian's kernels."""

    def __init__(self, original, path):
        self.path = path
        subprocess.run(["cp", "-a", original, path], check=True)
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

    def add_lnet(self, tree):
        """Installs as much of a built Lustre tree as brings a net up at boot."""
        subprocess.run(["cp", "-a", tree, self.path / "usr/src/lustre"], check=True)
        self.run(f"""cd /usr/src/lustre
            install -D -t /usr/lib/modules/{self.release}/extra libcfs/libcfs/*.ko lnet/lnet/*.ko
            install lnet/utils/.libs/lnetctl /usr/sbin
            cp -P lnet/utils/lnetconfig/.libs/*.so* /usr/lib
            sed 's|@sbindir@|/usr/sbin|; s|@sysconfdir@|/etc|' \\
                lustre/scripts/systemd/lnet.service.in >/etc/systemd/system/lnet.service
            ldconfig; depmod {self.release}""")


def boot_and_move_traffic(root, lustre):
    """Only systemd and the example files bring up the device and the net."""
    units = "rroce@eth0 lnet" if lustre else "rroce@eth0"
    root.run(f"cp /usr/share/rgni/lnet.conf /etc; systemctl enable {units}")
    with boot(root=root.path, systemd=True) as cluster:
        client, server = cluster.nodes
        assert client.run("uname -r").stdout.strip() == root.release
        started = f"systemctl is-system-running --wait; systemctl status --no-pager {units}"
        each(cluster.nodes, lambda node: node.run(started, timeout=300))
        if lustre:
            assert lnet.ping(client, lnet.nid(server))
        each(cluster.nodes, lambda node: node.run("rgni-perf serve eth0"))
        for operation in "smsg", "put", "get", "atomic":
            assert perf.run(client, server, operation, count=10, seconds=120)["ops"] == 10
        client.run(f"rgni reset && rgni ping {server.address()} --timeout 30")
        perf.run(server, client, "put", count=3, seconds=120)
        unload = "rgni-perf stop eth0 && rmmod rgni_perf rgni rdma_rroce"
        if lustre:
            unload = f"lnetctl lnet unconfigure && rmmod kgnilnd && {unload}"
        each(cluster.nodes, lambda node: node.run(unload))
    root.run(f"systemctl disable {units}")


@pytest.mark.soak
@pytest.mark.parametrize("package", ["dkms", "modules"])
@pytest.mark.parametrize("kernel", ["stock", "backports"])
def test_packages_on_debian(tmp_path, request, kernel, package):
    original = cache_path(f"package_root {kernel}")
    if not original.exists():
        pytest.skip(f"no root with the {kernel} kernel; run scripts/setup stock-root backports")
    root = Root(original, tmp_path / "root")
    request.addfinalizer(lambda: shutil.rmtree(root.path))
    find = f"scripts/find-lustre {original}/lib/modules/{root.release}/build"
    lustre = cache_path(f'REQUIRE_LUSTRE=0 {find} "${{LUSTRE_STOCK:-}}"')
    lustre = lustre if lustre.is_absolute() else None
    if lustre:
        root.add_lnet(lustre)
    else:
        request.node.user_properties.append(("skipped", f"no Lustre tree for the {kernel} kernel"))

    subprocess.run(["make", "-sC", TOP, "dist", f"DIST={root.path}/tmp"], check=True)
    modules, option, symbols = {
        "dkms": ("rgni-dkms", "", f"/var/lib/dkms/rgni/kernel-{root.release}-*/module"),
        "modules": (
            f"rgni-modules-{root.release}",
            f"KERNEL={root.release}",
            f"/usr/share/rgni/{root.release}",
        ),
    }[package]
    root.run(f"cd /tmp; tar xf rgni-*.tar.gz; make -C rgni-*/ deb {option} >&2")
    before = root.files()
    debs = " ".join(f"/tmp/rgni-*/build/deb/{name}_*.deb" for name in (modules, "rgni-tools"))
    root.run(f"apt-get install -y --no-install-recommends {debs} >&2")
    root.run("systemd-analyze verify --man=no rroce@eth0.service")
    # Another module builds against what was installed.
    root.run(f"""cp -r /tmp/rgni-*/examples/c /tmp/other
        echo obj-m=rgni_example_c.o >/tmp/other/Kbuild
        make -C /lib/modules/{root.release}/build M=/tmp/other KCFLAGS=-I/usr/include/rgni \\
            KBUILD_EXTRA_SYMBOLS=$(ls {symbols}/Module.symvers) >&2""")
    boot_and_move_traffic(root, lustre)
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
    """Only one node has the example for modprobe, which must not part it from the other."""

    def start(node):
        node.add_verbs_device()
        node.run(f"modprobe lnet; lnetctl lnet configure; lnetctl import {TOP}/packaging/lnet.conf")

    nodes[0].run(f"cp {TOP}/packaging/modprobe.conf /etc/modprobe.d/test-example.conf")
    each(nodes, start)
    assert lnet.ping(nodes[0], f"{nodes[1].address()}@gip")
    nodes[0].modprobe("ptlrpc")
    assert nodes[0].run("rgni check").stdout == "This node has no problem.\n"
