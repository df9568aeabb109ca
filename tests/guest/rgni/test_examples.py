# SPDX-License-Identifier: GPL-2.0
"""The example modules, built apart from rgni and run against each other."""

import re

from testlib import probe
from testlib.api import number
from testlib.cluster import TOP


def test_each_example_visits_the_other(nodes, pytestconfig):
    debug = pytestconfig.getoption("--debug-kernel")
    modules = {
        "C": probe.build_module("example-c", TOP / "examples/c", debug=debug) / "rgni_example_c.ko",
        "Rust": probe.build_module(
            "example-rust", TOP, "RGNI_MODULES=rgni_example_rust", debug=debug
        )
        / "rgni_example_rust.ko",
    }
    source = (TOP / "examples/c/rgni_example_c.c").read_text()
    assert re.findall(r"#include [<\"](?!linux/)(.*).", source) == ["rgni.h"]

    host, guest = nodes
    for node in nodes:
        node.add_verbs_device()
        node.modprobe("rgni")
    unserved = guest.run(f"insmod {modules['C']} peer={number(host)}", check=False)
    assert "not supported" in unserved.stderr
    for served, visiting in ("C", "Rust"), ("Rust", "C"):
        host.mark()
        host.run(f"insmod {modules[served]}")
        for before in range(2):
            guest.mark()
            guest.run(f"insmod {modules[visiting]} peer={number(host)}")
            guest.wait_for_log(f"the peer is written in {served}$")
            guest.wait_for_log(f": {before} came before us$")
            host.wait_for_log(f"visitor {before + 1} says hello from {visiting}$")
            guest.run(f"rmmod {modules[visiting].stem}")
        host.run(f"rmmod {modules[served].stem}")


def test_an_open_debug_file_keeps_the_module(nodes):
    node = nodes[0]
    node.modprobe("rgni")
    folder = "/sys/kernel/debug/rgni"
    assert "channel name=ping " in node.run(f"cat {folder}/channels").stdout
    armed = node.run(f"echo 'send once' >{folder}/faults; grep '^send ' {folder}/faults").stdout
    assert "armed=1" in armed
    assert "in use" in node.run(f"rmmod rgni 3<{folder}/faults", check=False).stderr
    node.run("rmmod rgni")
