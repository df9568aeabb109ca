# SPDX-License-Identifier: GPL-2.0
"""Ports, domains and their health."""

import json
import re

import pytest

from testlib import fabric, perf
from testlib.api import Caller, Health
from testlib.node import wait_until

QUIESCED, LINK_DOWN, NO_DEVICE, CLOSING = 1, 4, 16, 32
DEVICE_ERROR, RESET_DONE = 1 << 6, 1 << 7


def devices(node):
    return {it["device"]: it for it in json.loads(node.run("rgni devices --json").stdout)["ports"]}


def test_the_list_follows_hot_plug(nodes, probes):
    node = nodes[0]
    assert "No RDMA device" in node.run("rgni devices").stdout
    Caller(node, probes).run("watch_ports")
    node.wait_for_log("fabric_probe: 1 ports")
    first, second = node.add_verbs_device(), node.add_verbs_device("eth1", "siw")
    node.wait_for_log("fabric_probe: 2 ports")

    port, iwarp = (devices(node)[name] for name in (first, second))
    sysfs = f"/sys/class/infiniband/{first}/ports/1"
    assert port["rate_mbps"] == 1000 * float(node.read(f"{sysfs}/rate").split()[0])
    assert f"max_qp:{port['max_qp']}" in re.sub(r"\s", "", node.run("ibv_devinfo -v").stdout)
    assert (port["state"], port["mtu"], port["pkeys"]) == ("active", 4096, ["0xffff"])
    assert (port["gid"], port["address"], port["unusable"]) == (
        "::ffff:192.0.2.1",
        "192.0.2.1",
        None,
    )
    assert iwarp["link_layer"] == "iwarp" and "management datagrams" in iwarp["unusable"]

    node.set_link(up=False)
    wait_until(lambda: re.search(rf"{first} +1 +down", node.run("rgni devices").stdout))
    node.run(f"rdma dev set {first} name renamed")
    node.wait_for_log("fabric_probe: found renamed")
    node.run(f"rdma link delete renamed; rdma link delete {second}")
    node.wait_for_log("fabric_probe: 0 ports")
    assert devices(node) == {}


def test_wrong_calls_get_errors(nodes, probes):
    node = nodes[0]
    caller = Caller(node, probes)
    for case in "wrong_calls", "clean_up", "open_by_device":
        caller.run(case)
    node.wait_for_log("does not have P_Key 0x8123")
    node.wait_for_log(r"192.0.2.1 is on port 1 of \w+, not on the one that was named")


def test_each_domain_has_its_own_health(nodes, probes):
    node = nodes[0]
    caller = Caller(node, probes)

    def each_domain(file, kind, key):
        return [int(record[key]) for record in fabric.records(node, file, kind)]

    def ails(ailments, reason):
        def holds():
            return all(it.ailments == ailments and reason in it.reason for it in caller.health())

        wait_until(holds, 60, f"both to ail with {ailments}")

    caller.run("open_two")
    caller.run("greet_both")
    caller.health()
    assert caller.health() == [Health(0, 0, "")] * 2

    node.run("rgni reset probe1")
    caller.run("greet_both")
    assert [it.events & RESET_DONE for it in caller.health()] == [0, RESET_DONE]
    assert each_domain("stats", "counters", "links_lost") == [0, 1]
    assert "no interface absent" in node.run("rgni reset absent", check=False).stderr

    fabric.arm(node, "device_fatal")
    caller.run("greet_both")
    wait_until(lambda: sum(each_domain("status", "status", "device_errors")))
    failed = each_domain("status", "status", "device_errors")
    caller.run("greet_both")
    assert sorted(failed) == [0, 1]
    assert [it.events & DEVICE_ERROR for it in caller.health()] == [
        DEVICE_ERROR * n for n in failed
    ]
    assert each_domain("stats", "counters", "links_lost") == [failed[0], 1 + failed[1]]

    fabric.control(node, "quiesce")
    ails(QUIESCED, "quiesced")
    fabric.control(node, "resume")
    node.set_link(up=False)
    ails(LINK_DOWN, "link is down")
    node.set_link(up=True)
    node.run(f"rdma link delete {node.add_verbs_device()}")
    ails(NO_DEVICE, "has no RDMA device")
    node.add_verbs_device()
    ails(0, "")
    caller.run("shut_first")
    assert [it.ailments for it in caller.health()] == [CLOSING, 0]


@pytest.mark.cluster(nodes=1, cpus=2, numa=True)
def test_threads_and_memory_stay_on_the_adapters_node(nodes, probes):
    (node,) = nodes
    caller = Caller(node, probes)
    assert devices(node)[node.add_verbs_device()]["numa_node"] == 1
    node.run("taskset 1 sh -c 'echo open_by_device >/sys/module/fabric_probe/parameters/run'")
    node.wait_for_log("a message on node 1")
    node.wait_for_log("port on node 1, thread on node 1, words on node 1")
    caller.run("clean_up")
    perf.serve(nodes)
    assert node.run("taskset -p $(pgrep rgni/perf)").stdout.split()[-1] == "2"


def test_another_namespace_wakes_nothing(nodes):
    node = nodes[0]
    node.add_verbs_device()
    node.modprobe("rgni")
    flap = "for i in {1..20}; do ip link set lo down; ip link set lo up; sleep 0.02; done"

    def wake_ups(command):
        count = "awk '/^voluntary/ { print $2 }' /proc/$(pgrep -x rgni_mad)/status"
        before, after = map(int, node.run(f"{count}; {command}; {count}").stdout.split())
        return after - before

    assert wake_ups(flap) >= 20
    assert wake_ups(f"unshare --net bash -c '{flap}'") < 10
