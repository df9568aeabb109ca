# SPDX-License-Identifier: GPL-2.0
"""A node keeps serving one peer while another sends it nonsense, or floods it."""

import math
import time

import pytest

from testlib import abuse, fabric, lnet, load, memory, perf, verbs
from testlib.node import each, wait_until

pytestmark = [pytest.mark.soak(debug=True), pytest.mark.cluster(nodes=3)]

SECONDS = 120
# Those of rgni_perf.
HANDSHAKES, TRANSFERS = 64, 32
FAILED_CALLERS = 1024
FORGED, FORGED_COUNT = "198.18.0.0", 1 << 17
# Requests a second: five times what is admitted. Some hundreds of any UDP packets leave an
# emulated debug kernel no time for anything else.
DEBUG_RATE = 100


def put_behind_a_veth(node):
    """Leaves the node's address and name on one end. The real port becomes "port"."""
    node.run(
        f"""set -e
        mac=$(</sys/class/net/eth0/address) mtu=$(</sys/class/net/eth0/mtu)
        ip address flush dev eth0
        ip link set eth0 down name port
        ip link set port up
        ip link add eth0 address $mac mtu $mtu type veth peer name middle mtu $mtu
        ip address add {node.address()}/24 dev eth0
        ip link set eth0 up
        ip link set middle up
        modprobe rdma_rroce batch=1"""
    )


def test_mutated_packets(request, lustre, nodes, probes):
    server, honest, hostile = nodes
    put_behind_a_veth(hostile)
    request.addfinalizer(lambda: hostile.control("reboot"))
    hostile.add_verbs_device(driver="rroce")
    hostile.modprobe("rgni_perf", timeout=5)
    with load.prepare([server, honest], lustre=lustre) as traffic:
        if lustre:
            lnet.up([hostile], options={"timeout": 5, "sched_nice": 0})
            each([server, hostile], lambda node: abuse.serve_lnet(node, probes))
        traffic.start()
        sessions = fabric.total(fabric.counters(honest), "sessions_started")
        with abuse.running(hostile, "mutate.py", "middle", "port", 1) as spoiled:
            # What it sends and gets is spoiled, so its own verdict means nothing.
            noise = hostile.background(abuse.command("traffic.py", server.address(), 0.01))
            questions = f"while :; do rgni info {server.address()} --timeout 1; done"
            hostile.background(f"{questions} &>/dev/null")
            end = time.monotonic() + SECONDS
            while (
                time.monotonic() < end
                or fabric.total(fabric.counters(server), "protocol_errors") < 50
            ):
                assert noise.running and time.monotonic() < end + 10 * SECONDS
                traffic.wait_until_flowing(120, nodes=[honest])
                fabric.control(hostile, "reset")
                time.sleep(6)
        traffic.wait_until_flowing(120)
        traffic.stop_clean()

    assert fabric.total(fabric.counters(honest), "sessions_started") == sessions
    counted = fabric.counters(server)
    print({name: fabric.total(counted, name) for name in ("protocol_errors", "refusals_sent")})
    assert len(spoiled) == 4 and fabric.total(counted, "refusals_sent")
    print(counted := verbs.counters(server))
    assert counted["malformed_pkts"] and not counted["icrc_errors"]


def test_a_flood_of_connection_requests(nodes, pytestconfig):
    server, honest, hostile = nodes
    rate = DEBUG_RATE if pytestconfig.getoption("--debug-kernel") else math.inf
    # The forged nodes seem to lie behind the hostile one, so they are answered.
    server.run(f"ip route add {FORGED}/15 via {hostile.address()}")
    hostile.add_verbs_device()
    greet = [perf.command(server, "--op put --count 3")]
    with load.prepare([server, honest], lustre=False) as traffic:
        traffic.start()
        before = memory.kernel_kib(server)
        most = dict.fromkeys(["endpoints", "peers", "kib"], 0)
        with abuse.running(hostile, "flood.py", FORGED, FORGED_COUNT, rate) as flood:
            wait_until(lambda: hostile.succeeds("rm /run/flood.listening"), 120)
            hostile.background(f"rgni-perf {greet[0]}")
            wait_until(lambda: fabric.total(fabric.counters(server), "handshakes_deferred"), 120)
            end = time.monotonic() + SECONDS / 2
            while time.monotonic() < end:
                traffic.wait_until_flowing(120)
                now = fabric.objects(server)["perf2"] | {"kib": memory.kernel_kib(server) - before}
                most = {name: max(most[name], now[name]) for name in most}
        traffic.stop_clean()

    counted = fabric.counters(server)["perf2"]
    print(f"{flood}, at most {most}; {counted['handshakes']=}, {counted['handshakes_deferred']=}")
    assert counted["handshakes"] > 2 * HANDSHAKES
    assert most["endpoints"] <= HANDSHAKES + 2 and most["kib"] < 32 << 10
    assert most["peers"] <= FAILED_CALLERS + HANDSHAKES + 2
    wait_until(lambda: fabric.objects(server)["perf2"]["endpoints"] <= 2)
    hostile.run("pkill rgni-perf; while pgrep rgni-perf; do sleep 1; done; rgni-perf stop eth0")
    perf.assert_clean(perf.batch(hostile, greet))


@pytest.mark.parametrize("asker", ["hostile", "server"])
def test_a_flood_of_unanswered_rendezvous(nodes, asker):
    """The hostile node gets keys, for its PUTs or for the server's GETs, and never uses them."""
    server, honest, hostile = nodes
    perf.serve([hostile], timeout=20)
    fabric.arm(hostile, "delay_rdma", "always")
    with load.prepare([server, honest], lustre=False, timeout=20) as traffic:
        traffic.start()
        node, peer, op = (
            (hostile, server, "put") if asker == "hostile" else (server, hostile, "get")
        )
        runs = perf.Runs(node, [perf.command(peer, f"--op {op} --size 9000 --depth 1024")])

        def held():
            peers = fabric.records(server, "peers", "peer")
            return sum(int(it["transfers"]) for it in peers if it["address"] == hostile.address())

        wait_until(lambda: held() >= TRANSFERS, 120)
        traffic.wait_until_flowing()
        while runs.running:
            assert held() <= TRANSFERS
            ours = len(load.RUNS) * load.DEPTH
            assert fabric.objects(server)["perf2"]["regions"] <= TRANSFERS + 2 * ours
        (result,) = runs.wait()
        assert result["submitted"] >= 1024 and not any(result["faults"].values()), result
        assert result["fates"]["not_sent"] + result["fates"]["unknown"] == result["submitted"]
        traffic.stop_clean()
    wait_until(lambda: fabric.objects(server)["perf2"]["regions"] == 0)
