# SPDX-License-Identifier: GPL-2.0
"""kgnilnd's parameters and their effects. Those of its threads are in test_nets.py."""

import re
import time

import pytest

from testlib import kgnilnd, lnet, lst
from testlib.cluster import TOP
from testlib.node import each, wait_until
from testlib.probe import Buffer, Probe

pytestmark = pytest.mark.lustre

NO_DISCOVERY = {"lnet_peer_discovery_disabled": 1}
DATAGRAM_SEND, SPOIL_VERSION, SPOIL_FRAME, SESSION_TIMEOUT = 14, 16, 18, 23

# The defaults of gnilnd on an Aries service node.
GNILND = dict(
    setting.split("=")
    for setting in """credits=256 peer_credits=16 concurrent_sends=0 mbox_credits=256
    eager_credits=262144 max_immediate=2048 timeout=60 min_reconnect_interval=15
    max_reconnect_interval=60 fast_reconn=0 to_reconn_disable=0 peer_health=0 peer_timeout=-1
    checksum=0 checksum_dump=0 reverse_rdma=1 rdmaq_intervals=4 nwildcard=4 max_conn_purg=5
    hardware_timeout=15 mdd_timeout=15 fma_cq_size=32768 sched_threads=7 thread_affinity=0 nice=-20
    sched_nice=-20 loops=100 sched_timeout=1 dgram_timeout=2 max_retransmits=128 hash_size=503
    net_hash_size=11 mbox_per_block=1024 nphys_mbox=0 ptag=1 pkey=65536 bte_put_dlvr_mode=0
    bte_get_dlvr_mode=0 bte_relaxed_ordering=1 thread_safe=1 vmap_cksum=0 vzalloc_no_retry=0
    efault_lbug=0 reg_fail_timeout=-1""".split()  # noqa: SIM905
)


def in_sysfs(node):
    listing = node.run(f"cd {kgnilnd.PARAMETERS} && grep . *").stdout
    return dict(line.split(":") for line in listing.split())


def test_an_old_modprobe_file_loads(nodes, cluster):
    source = (cluster.lustre / "lnet/klnds/gnilnd/gnilnd_modparams.c").read_text()
    assert set(re.findall(r"^module_param\((\w+),", source, re.MULTILINE)) == set(GNILND)

    old, new = nodes
    lnet.up([old], "gni", options=GNILND)
    (peer,) = lnet.up([new], "gni")
    assert lnet.ping(old, peer)
    shown = in_sysfs(old)
    ignored = re.findall(r"kgnilnd: (\w+) has no effect", old.log())
    assert sorted(ignored) == sorted(set(GNILND) - set(shown))
    assert all(shown[name] == GNILND[name] for name in set(GNILND) - set(ignored))
    assert "no effect" not in new.log()


def test_defaults_and_ranges_are_those_of_the_manual(nodes):
    manual = (TOP / "Documentation/parameters.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (-?\w+) \| (.*?) \| (yes)? ?\|", manual, re.MULTILINE)
    node = nodes[0]
    node.modprobe("kgnilnd")
    defaults = {name: str(int(default, 0)) for name, default, _, _ in rows}
    assert in_sysfs(node) == defaults
    writable = node.run(f"find {kgnilnd.PARAMETERS} -type f -perm -200 -printf '%f '").stdout
    assert set(writable.split()) == {name for name, _, _, live in rows if live}

    def bad_values(names):
        """Each name with each bad value, and the line that refuses it."""
        for name, _, span, _ in (row for row in rows if row[0] in names):
            span = f"{-(2**31)} to {2**32 - 1}" if span == "32 bits" else span
            span = span.replace(" or ", " to ")
            least, most = map(int, span.split(" to "))
            for value in (least - 1, most + 1, "1x"):
                yield name, value, f"kgnilnd: {name}={value} is refused: the range is {span}"

    def assert_refused(command, cases):
        node.mark()
        node.run(command)
        node.wait_for_log(cases[-1][2])
        assert re.findall(r"kgnilnd: .* refused.*", node.log()) == [case[2] for case in cases]

    cases = list(bad_values(writable.split()))
    writes = [f"! echo {value} >{kgnilnd.PARAMETERS}/{name}" for name, value, _ in cases]
    assert_refused(" && ".join(writes), cases)
    assert in_sysfs(node) == defaults

    # A load checks every parameter before it fails.
    cases = list(bad_values(defaults))
    options = " ".join(f"{name}={value}" for name, value, _ in cases)
    assert_refused(f"rmmod kgnilnd && ! modprobe kgnilnd {options}", cases)


@pytest.mark.soak(debug=True)
def test_load_time_parameters(nodes, probes):
    first, second = nodes
    options = {
        "credits": 77,
        "peer_credits": 11,
        "max_immediate": 100,
        "fma_cq_size": 2048,
    }
    options |= {
        "tos": 104,
        "retry_count": 3,
        "rnr_retry_count": 5,
        "ack_timeout": 17,
        "timeout": 40,
    }
    (own,) = lnet.up([first], "gni", options=options)
    (peer,) = lnet.up([second], "gni", options={"peer_health": 0, "peer_timeout": 99})
    assert kgnilnd.interfaces(first, "gni")[0]["tunables"] == {
        "credits": 77,
        "peer_credits": 11,
        "peer_buffer_credits": 0,
        "peer_timeout": 45,
    }
    assert kgnilnd.interfaces(second, "gni")[0]["tunables"]["peer_timeout"] == 99

    def largest_queue(node):
        return max(map(int, re.findall(r"cqe (\d+)", node.run("rdma resource show cq").stdout)))

    assert 2048 <= largest_queue(first) < 4096 and largest_queue(second) >= 32767

    first.run(f"insmod {probes}/call_probe.ko")
    initiator, target = Probe(first, probes, own), Probe(second, probes, peer)
    assert lnet.ping(first, peer)
    first.wait_for_log("call_probe: retry_count=3 rnr_retry_count=5 ack_timeout=17")

    for size, puts in [(100, 0), (101, 1)]:
        kgnilnd.clear_stats(first)
        initiator.put(target, Buffer(size), Buffer(size))
        assert kgnilnd.stats(first)["puts"] == puts

    capture = second.background("tcpdump -nvi eth0 -c 2 udp and src 192.0.2.1")
    wait_until(lambda: lnet.ping(first, peer) and not capture.running, 30, "tcpdump")
    # The lowest two bits are ECN's, and the device's to set.
    assert {int(tos, 16) & ~3 for tos in re.findall(r"tos (\w+)", capture.wait().stdout)} == {104}


def test_checksums_and_reverse_rdma(nodes, probes):
    first, second = nodes
    nids = lnet.up(nodes, "gni", lnet_options=NO_DISCOVERY)
    initiator, target = (Probe(node, probes, nid) for node, nid in zip(nodes, nids, strict=True))
    bulk = Buffer(20000, 3)
    for level, flows in enumerate(
        [("puts", "gets"), ("puts", "reverse_gets"), ("reverse_puts", "gets"), ("puts", "gets")]
    ):
        kgnilnd.tune(first, checksum=level, reverse_rdma=level % 3)
        each(nodes, kgnilnd.clear_stats)
        assert initiator.put(target, bulk, bulk) == initiator.get(target, bulk, bulk) == bulk.size
        sent, received = each(nodes, kgnilnd.stats)
        assert [sent[flow] for flow in flows] == [1, 1]
        assert (received["checksums_verified"] > 0) == (level > 0)
        assert (received["checksums_verified"] > received["frames_received"]) == (level == 3)

    for depth in range(3):
        kgnilnd.tune(second, checksum_dump=depth)
        second.mark()
        kgnilnd.fail_loc(first, SPOIL_FRAME, kgnilnd.FAIL_ONCE)
        assert lnet.ping(first, target.nid)
        second.wait_for_log("checksum mismatch")
        assert ("state=" in second.log(), "first bytes" in second.log()) == (depth > 0, depth > 1)


@pytest.mark.soak(debug=True)
def test_limits_under_load(nodes, probes):
    first, second = nodes
    (client,) = lnet.up([first], "gni")
    # At the usual priority, the traffic would starve the test's commands on a slow guest.
    options = {"concurrent_sends": 2, "mbox_credits": 4, "sched_nice": 0}
    (server,) = lnet.up([second], "gni", options=options)

    def most(field):
        sample = "cat" + " /proc/kgnilnd/peer" * 5
        listing = second.run(f"for _ in $(seq 8); do {sample}; done").stdout
        return max(map(int, re.findall(rf" {field}=(\d+)", listing)))

    def throttled(**parameters):
        kgnilnd.tune(second, **parameters)
        kgnilnd.clear_stats(second)
        return session.rates(1).read_mib, kgnilnd.stats(second)["throttled"]

    def yields_for_each_send(loops):
        counter = "/sys/module/call_probe/parameters/yields"
        kgnilnd.tune(second, loops=loops)
        stats = "/proc/kgnilnd/stats"
        text = second.run(f"echo >{stats}; echo 0 >{counter}; sleep .5; cat {stats} {counter}")
        (sent,) = re.findall(r"immediate_sent=(\d+)", text.stdout)
        return int(text.stdout.split()[-1]) / int(sent)

    with lst.session(nodes, client, server) as session:
        kgnilnd.control(second, "rdmaq_override", 1)
        session.start(lst.brw("read", "64k"))
        assert most("transfers") == 2
        # With short periods, even a guest that is slower than the limit meets it in a burst.
        assert throttled(rdmaq_intervals=100)[0] < 1.5
        before = kgnilnd.stats(second)["bytes_written"]
        wait_until(lambda: kgnilnd.stats(second)["throttled"], what="the limit to be met")
        wait_until(lambda: kgnilnd.stats(second)["bytes_written"] > before)
        assert throttled(rdmaq_intervals=0)[1] == 0
        session.stop()

        session.start(lst.PING, concurrency=64)
        assert most("window") <= 4
        kgnilnd.tune(second, mbox_credits=64)
        second.run(f"insmod {probes}/call_probe.ko")
        assert yields_for_each_send(1) >= 1 > yields_for_each_send(256)
        session.stop()
        assert session.errors().total == 0


def test_back_off(nodes):
    node = nodes[0]
    _, peer = lnet.up(nodes, "gni", lnet_options=NO_DISCOVERY)
    kgnilnd.fail_loc(node, SPOIL_VERSION)

    def back_off():
        node.run(f"! lctl ping {peer}")
        return round(kgnilnd.peer_numbers(node)["backoff_ms"] / 1000, -2)

    kgnilnd.tune(node, min_reconnect_interval=500, max_reconnect_interval=600)
    assert [back_off(), back_off()] == [0, 500]

    # It grows by half each time, to the maximum: 0, 1, 1.5 and then 1 s instead of 2.25.
    node.run("lctl --net gni del_peer")
    kgnilnd.tune(node, min_reconnect_interval=1, max_reconnect_interval=1)
    kgnilnd.clear_stats(node)
    seen = []
    while kgnilnd.stats(node)["handshakes"] < 4:
        node.run(f"! lctl ping {peer}")
        seen.append(kgnilnd.peer_numbers(node)["backoff_ms"])
        assert len(seen) < 200
    assert 0 < max(seen) <= 1000


@pytest.mark.soak(debug=True)
def test_what_follows_a_time_out(nodes):
    first, second = nodes
    own, peer = lnet.up(nodes, "gni", lnet_options=NO_DISCOVERY)
    each(nodes, lambda node: kgnilnd.tune(node, timeout=7))
    suggested = lnet.lnetctl(first, "global show")["global"]["lnd_timeout"]
    for asked, in_force in (0, suggested), (3, 5):
        first.run(f"lnetctl net set --net gni --lnd-timeout {asked}")
        assert kgnilnd.interfaces(first, "gni")[0]["lnd tunables"] == {"timeout": in_force}
    assert lnet.ping(first, peer)
    assert kgnilnd.peer_numbers(first)["timeout_ms"] == 7000

    def time_out():
        """Mutes the peer, which would call once its keepalive fails, and ends the session."""
        kgnilnd.fail_loc(second, DATAGRAM_SEND)
        kgnilnd.clear_stats(first)
        kgnilnd.fail_loc(first, SESSION_TIMEOUT, kgnilnd.FAIL_ONCE)
        wait_until(lambda: int(first.run("lctl get_param -n fail_loc").stdout) & 1 << 30, 10)
        time.sleep(1)

    time_out()
    assert kgnilnd.stats(first)["handshakes"] == 0
    kgnilnd.fail_loc(second, None)
    assert lnet.ping(first, peer)

    kgnilnd.tune(first, fast_reconn=1)
    time_out()
    assert kgnilnd.stats(first)["handshakes"] > 0
    kgnilnd.fail_loc(second, None)
    wait_until(lambda: kgnilnd.stats(first)["sessions_started"] == 1, what="a new session")

    kgnilnd.tune(first, to_reconn_disable=1)
    time_out()
    assert not lnet.ping(first, peer)
    assert kgnilnd.stats(first)["handshakes"] == 0
    kgnilnd.fail_loc(second, None)
    wait_until(lambda: lnet.ping(second, own), what="the peer to call")
    assert lnet.ping(first, peer)


def test_nwildcard_bounds_handshakes(nodes):
    """The server's replies are withheld, so that the first handshake stays in progress."""
    server, client = nodes
    lnet.up([server], "gip", options={"nwildcard": 1})
    client.run("ip address add 192.0.2.12/24 dev eth0 label eth0:1")
    lnet.up([client], "gip", lnet_options=NO_DISCOVERY)
    lnet.add_net(client, "gip", "eth0:1")
    kgnilnd.fail_loc(server, DATAGRAM_SEND)
    pings = [
        client.background(f"lnetctl ping --timeout 20 --source {source}@gip 192.0.2.1@gip")
        for source in ("192.0.2.2", "192.0.2.12")
    ]
    wait_until(lambda: kgnilnd.stats(server)["handshakes_deferred"], 10, "a deferred handshake")
    assert kgnilnd.stats(server)["handshakes"] == 1
    kgnilnd.fail_loc(server, None)
    for ping in pings:
        ping.wait()
