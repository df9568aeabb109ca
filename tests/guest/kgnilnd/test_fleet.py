# SPDX-License-Identifier: GPL-2.0
"""What the administrator of many nodes does with `rgni` and LNet's tools."""

import json
import re

import pytest
import yaml

from testlib import fabric, kgnilnd, lnet
from testlib.cluster import TOP
from testlib.node import each, wait_until
from testlib.tool import metrics, tool

pytestmark = pytest.mark.lustre


def states(node, file, kind):
    return {(it["interface"], it["local"]): it["state"] for it in fabric.records(node, file, kind)}


class TestOnSeveralNets:
    """`gip` is on both ports and `gni` on the first. Only the first node has `gip1`."""

    GIP, OTHER_PORT = ("gip", "192.0.2.1"), ("gip", "198.51.100.1")
    GNI, GIP1 = ("gni", "192.0.2.1"), ("gip1", "192.0.2.1")

    @pytest.fixture(scope="class")
    def nodes(self, shared_cluster, shared_nodes):
        if not shared_cluster.lustre:
            pytest.skip("no Lustre tree built for the guests' kernel")
        lnet.up(shared_nodes, "gip", lnet_options=lnet.NO_DISCOVERY)
        each(shared_nodes, lambda node: lnet.add_net(node, "gni"))
        near = shared_nodes[0]
        near.add_verbs_device("eth1")
        lnet.add_net(near, "gip", "eth1")
        lnet.add_net(near, "gip1")
        near.run("lnetctl ping --source 192.0.2.1@gip 192.0.2.2@gip && lnetctl ping 2@gni")
        return shared_nodes

    @pytest.mark.soak(debug=True)
    def test_one_interface_is_quiesced(self, nodes):
        near, far = nodes
        assert "Quiesced 192.0.2.1@gip until" in tool(near, "quiesce -i 192.0.2.1@GIP0 100")
        shown = states(near, "status", "status")
        assert shown.pop(self.GIP) == "quiesced" and set(shown.values()) == {"up"}
        assert set(states(far, "peers", "peer").values()) == {"quiesced", "connected"}
        ping = far.background("lnetctl ping --timeout 100 192.0.2.1@gip")
        assert lnet.ping(far, "1@gni")
        status = json.loads(tool(near, "status --json", 1))
        assert not status["quiesced"] and len(status["node_problems"]) == 1
        assert ping.running
        tool(near, "resume eth0")
        ping.wait()

        fabric.control(near, "quiesce-interface gni 1")
        near.wait_for_log("gni: resumed as the quiesce reached its limit")
        fabric.control(near, "quiesce-interface gip")
        shown = states(near, "status", "status")
        assert {it for it in shown if shown[it] != "up"} == {self.GIP, self.OTHER_PORT}
        fabric.control(near, "resume")
        wait_until(lambda: fabric.states(near) == {"up"})

    def test_a_refusal_is_shown_until_the_peer_is_forgotten(self, nodes):
        near = nodes[0]
        assert not lnet.ping(near, "192.0.2.2@gip1")
        assert states(near, "peers", "peer")[self.GIP1] == "refused"
        assert re.search("it refuses us since .*: wrong destination", tool(near, "status", 3))
        found = metrics(tool(near, "peers --prometheus"))
        owner = 'interface="gip1",local="192.0.2.1"'
        assert found[f'rgni_peers_by_state{{{owner},state="refused"}}'] == 1
        (down,) = (sample for sample in found if sample.startswith("rgni_peer_down_seconds"))
        assert 'address="192.0.2.2",state="refused",cause="refused: wrong dest' in down
        assert 0 < found[down] < 100
        assert all(owner in sample for sample in found if "address=" in sample)

        works, fails = tool(near, "check 2@gni 192.0.2.2@gip1", 1).splitlines()
        assert "ok: " in works and "MTU 4096" in works and "same net number" in fails
        assert "9@gni is not a known peer" in tool(near, "forget 9@gni 192.0.2.2@gip1", 1)
        assert states(near, "peers", "peer") == {self.GIP: "connected", self.GNI: "connected"}
        tool(near, "disconnect 2@gni")
        assert states(near, "peers", "peer") == {self.GIP: "connected", self.GNI: "idle"}
        assert lnet.ping(near, "2@gni")

    def test_an_import_says_that_it_ignores_a_timeout(self, nodes):
        near = nodes[0]
        net = {"interfaces": {0: "eth0"}, "lnd tunables": {"timeout": 33}}
        near.write(
            "/tmp/net.yaml",
            yaml.dump({"net": [{"net type": "gip2", "local NI(s)": [net]}]}, sort_keys=False),
        )
        assert (
            "Ignoring unrecognized key 'timeout'" in near.run("lnetctl import /tmp/net.yaml").stderr
        )
        assert kgnilnd.interfaces(near, "gip2")[0]["lnd tunables"] == {"timeout": 60}

    @pytest.mark.soak
    def test_names_as_people_type_them(self, nodes):
        near = nodes[0]
        for name in "' 192.0.2.02@Gip0 '", "2@gni", "192.0.2.2@o2ib3":
            assert tool(near, f"ping {name}").startswith("192.0.2.2 answered")
        for name, cause in [
            ("192.0.2.2@gpi", "is not a NID"),
            ("192.0.2@gip", "is not an IPv4 address"),
            ("256@gni", "outside the subnet"),
            ("x@gni", "has a number"),
            ("2@gni7", "has no net gni7"),
            ("0.0.0.0", "not the address of one node"),
        ]:
            assert cause in tool(near, f"forget {name}", 1)
        assert "no interface eth7" in tool(near, "quiesce -i eth7", 1)
        assert re.fullmatch(r"rgni (\S+)\nloaded module \1\n", tool(near, "--version"))

    @pytest.mark.soak
    def test_lctl_does_not_pass_on_a_disconnect_for_gip(self, nodes):
        """The manual says so. When this fails, lctl has learnt the net."""
        nodes[0].run("lctl --net gip disconnect 192.0.2.2@gip")
        assert states(nodes[0], "peers", "peer")[self.GIP] == "connected"


@pytest.mark.soak
def test_a_low_at_min_is_logged_once(nodes):
    node = nodes[0]
    node.run(
        f"""set -e
        make -sC {TOP} install-tools DESTDIR=/tmp/image
        install -D -t /run/udev/rules.d /tmp/image/usr/local/lib/udev/rules.d/90-rgni.rules
        ln -sf {TOP}/tools/rgni /usr/local/sbin
        /usr/lib/systemd/systemd-udevd --daemon"""
    )
    try:
        node.run("modprobe kgnilnd && udevadm settle")
        assert "at_min" not in node.log()
        node.run("modprobe ptlrpc && udevadm settle")
        node.wait_for_log("rgni: with at_min=5, .* after 16 s, .* 120 s; .* at_min to 52 or more")
        node.run("rmmod kgnilnd && modprobe kgnilnd && udevadm settle")
        assert node.log().count("with at_min") == 1
    finally:
        node.run("udevadm control --exit; rm -rf /run/udev /run/rgni-warned /usr/local/sbin/rgni")
    assert "Warning: with at_min=5" in tool(node, "status")
    node.run("lctl set_param at_min=52")
    assert "Warning" not in tool(node, "status")
    kgnilnd.tune(node, timeout=200)
    assert "may last 200 s" in tool(node, "status")
