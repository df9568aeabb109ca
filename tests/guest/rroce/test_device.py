# SPDX-License-Identifier: GPL-2.0
"""An rroce device's life: where it may be added, what it follows, and how it goes."""

import pytest

from testlib import perf, verbs
from testlib.node import each, wait_until


def test_rxe_and_rroce_keep_each_other_out(nodes):
    node = nodes[0]
    for first, second in ("rdma_rxe", "rdma_rroce"), ("rdma_rroce", "rdma_rxe"):
        node.modprobe(first)
        node.mark()
        assert not node.succeeds(f"modprobe {second}")
        node.wait_for_log("share a driver id and UDP port 4791")
        node.run(f"rmmod {first}")


@pytest.mark.soak
def test_an_unfit_interface_is_refused_with_the_reason(nodes):
    node = nodes[0]
    node.add_verbs_device(driver="rroce")
    node.run(
        """set -e
        ip link add narrow mtu 300 type dummy
        ip link add link eth0 name tagged type vlan id 7"""
    )
    for interface, reason in {
        "narrow": "MTU is below 340",
        "tagged": "the port under it",
        "eth0": "has one already",
    }.items():
        assert not node.succeeds(f"rdma link add other type rroce netdev {interface}")
        node.wait_for_log(f"cannot add a link on {interface}: .*{reason}")


@pytest.mark.soak(debug=True)
def test_it_follows_its_port_and_goes_with_it_while_in_use(nodes):
    node = nodes[0]

    def shows(text):
        wait_until(lambda: text in node.run("ibv_devinfo").stdout, what=text)

    node.run(
        """set -e
        ip link add port up type dummy
        ip address add 203.0.113.1/24 dev port
        rdma link add rroce0 type rroce netdev port"""
    )
    shows("PORT_ACTIVE")
    shows("active_mtu:\t\t1024")
    node.run("ip link set port mtu 9000 down")
    shows("PORT_DOWN")
    shows("active_mtu:\t\t4096")
    node.run("ip link set port up")

    program = f"ibv_rc_pingpong -n 100000000 -e -g {verbs.gid_index(node, '203.0.113.1')}"
    node.run(f"{program} &>/dev/null & until {verbs.TCP_LISTENER}; do sleep 0.1; done")
    node.run(f"{program} localhost &>/dev/null &")
    wait_until(lambda: verbs.counters(node)["rcvd_pkts"] > 100)
    node.run("ip link delete port")
    wait_until(lambda: not node.succeeds("test -e /sys/class/infiniband/rroce0"))
    node.run("rmmod rdma_rroce")


def test_the_fabric_runs_on_it_through_a_link_flap(nodes):
    near, far = nodes
    verbs.add_devices(nodes, ["rroce", "rroce"])
    each(nodes, lambda node: node.run("rgni-perf serve eth0"))
    runs = ["smsg --size 1000", "put --size 100k --offset 4090", "get --size 5001 --gaps"]
    commands = [perf.command(far, f"--op {run} --count 30") for run in runs]
    perf.assert_clean(perf.batch(near, commands))
    near.run("ip link set eth0 down; sleep 1; ip link set eth0 up")
    perf.assert_clean(perf.batch(near, commands))
