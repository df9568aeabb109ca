# SPDX-License-Identifier: GPL-2.0
"""A rolling upgrade: a node on the previous release beside one on this."""

import subprocess

import pytest

from testbed import fabric, lnet, lst, perf, probe, progress
from testbed.cluster import TOP
from testbed.node import each, wait_until

pytestmark = pytest.mark.soak

PREVIOUS_RELEASE = "07719c2cc51c96abf6163c55a7dbf2202621354f"
MODULES = ["rgni", "rgni_perf", "kgnilnd"]


@pytest.fixture
def old_modules(cluster):
    source = TOP / "build/previous" / PREVIOUS_RELEASE
    git = ["git", "-c", "safe.directory=*", "-C", TOP, "archive", PREVIOUS_RELEASE]
    archive = subprocess.run(git, capture_output=True)
    if archive.returncode:
        pytest.skip("the previous release is not in this checkout's history")
    source.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-xC", source], input=archive.stdout, check=True)
    # The old build makes its own symbols.
    options = f"LUSTRE={cluster.lustre or ''}", "KBUILD_EXTRA_SYMBOLS="
    return probe.build_module("previous", source, *options, debug=False)


def install(node, folder):
    """Has modprobe take the modules from a folder, or without one its own."""
    lines = [f"install {name} insmod {folder}/{name}.ko" for name in MODULES if folder]
    node.write("/etc/modprobe.d/test-release.conf", "\n".join(lines))


def is_old(node):
    return not node.succeeds("test -e /proc/rgni/devices")


def test_perf_between_releases_and_through_reloads(nodes, old_modules):
    new, old = nodes
    install(old, old_modules)
    perf.serve(nodes)
    assert is_old(old) and not is_old(new)

    def exchange():
        for node, peer in nodes, reversed(nodes):
            runs = [perf.command(peer, f"--op {op} --count 20") for op in ("smsg", "put", "get")]
            perf.assert_clean(perf.batch(node, runs))

    exchange()
    (refused,) = perf.batch(new, [perf.command(old, "--op atomic")])
    assert "not supported" in refused["stderr"]

    for node, peer, folder in (new, old, None), (old, new, old_modules), (old, new, None):
        before = fabric.total(fabric.counters(peer), "puts")
        load = perf.Runs(peer, [perf.command(node, "--op put --seconds 600 --keep-going")])
        wait_until(lambda p=peer, n=before: fabric.total(fabric.counters(p), "puts") > n + 5, 60)
        install(node, folder)
        node.run("rmmod rgni_perf rgni && rgni-perf serve eth0")
        load.interrupt()
        assert not any(load.wait()[0]["faults"].values())
        exchange()
    assert not is_old(old)


@pytest.mark.lustre
def test_lnet_between_releases(nodes, old_modules):
    install(nodes[1], old_modules)
    each(nodes, lambda node: node.add_verbs_device())
    client, server = lnet.up(nodes, "gip")
    assert [is_old(node) for node in nodes] == [False, True]
    with lst.session(nodes, client, server) as session:
        session.start(lst.brw("write", "1M"), lst.brw("read", "4k"), both_ways=True)
        for node in nodes:
            progress.wait_for_puts(nodes[0], [server], 20)
            fabric.control(node, "reset")
        progress.wait_for_puts(nodes[0], [server], 20)
        session.stop()
        assert session.errors().total == 0
