# SPDX-License-Identifier: GPL-2.0
"""`rgni selftest` passes a sound path, names each fault, spares others and cleans up."""

import re
from itertools import count

import pytest

from testlib import fabric, lnet, lst, perf, progress
from testlib.node import each, wait_until
from testlib.tool import tool

QUICK = "selftest --seconds 0.1 --timeout 30 192.0.2.2"
IMPATIENT = "selftest --seconds 0.1 --timeout 3 192.0.2.2"
STEPS = [
    *("interface", "datagrams", "session", "latency", "small", "immediate", "put", "get"),
    *("unaligned", "rdma-read", "atomics", "reset", "quiesce"),
]
REVERSE_RDMA = "/sys/module/rgni_perf/parameters/reverse_rdma"

_serial = count()


def steps(report):
    """Each step's verdict and words."""
    found = re.findall(r"^([a-z-]+) +(ok|FAILED|skipped|not run) *(.*)$", report, re.MULTILINE)
    return {name: (verdict, words) for name, verdict, words in found}


def not_ok(report):
    assert list(steps(report)) == STEPS, report
    return {name: verdict for name, (verdict, _) in steps(report).items() if verdict != "ok"}


def modules(node):
    return {line.split()[0] for line in node.read("/proc/modules").splitlines()}


def is_clean(node):
    return modules(node).isdisjoint({"rgni", "rgni_perf"})


class Command:
    """`rgni` in the background, with its output so far at hand."""

    def __init__(self, node, arguments):
        self.node, self.path = node, f"/run/selftest-{next(_serial)}"
        node.urgently(f": >{self.path}")
        self.job = node.background(
            f"echo $$ >{self.path}.pid; exec rgni {arguments} >{self.path} 2>&1"
        )

    def wait_for(self, pattern):
        def printed():
            running, text = self.job.running, self.node.read(self.path)
            found = re.search(pattern, text, re.MULTILINE)
            assert found or running, text
            return found

        wait_until(printed, 120, pattern)
        return self

    def end(self, status, signal=None):
        if signal:
            self.node.urgently(f"kill -{signal} $(<{self.path}.pid)")
        result, text = self.job.wait(check=False), self.node.read(self.path)
        assert status in (None, result.returncode) and "Traceback" not in text, (result, text)
        return text


def serve(node, arguments="eth0"):
    return Command(node, f"selftest --serve {arguments}").wait_for("^Serving")


def test_a_sound_path_passes_and_a_broken_queue_pair_does_not(nodes):
    near, far = nodes
    device, _ = each(nodes, lambda node: node.add_verbs_device())
    server = serve(far, "' ETH0 '")
    report = tool(near, QUICK)
    assert not_ok(report) == {} and "Result: PASSED: 13 of 13" in report
    assert is_clean(near)
    assert re.search(rf"^adapter +device={device} .*firmware=", report, re.MULTILINE)
    assert re.search(r"[1-9]\d* ops/s, [\d.]+ MiB/s", steps(report)["put"][1])
    assert "reset on request" in report and "quiesced for up to" in far.log()
    assert fabric.total(fabric.counters(far), "sessions_resumed") == 1

    # The session repeats this RDMA, so only the counters show it.
    near.modprobe("rgni")
    fabric.arm(near, "rdma_result")
    report = tool(near, QUICK, 1)
    assert not_ok(report) == {"put": "FAILED"} and "Result: FAILED (put)" in report
    assert "links_lost=1; last error: " in steps(report)["put"][1]
    assert "rgni" in modules(near) and "rgni_perf" not in modules(near)
    for field in near.read("/proc/rgni/devices").replace('"', "").split():
        assert field in report.replace('"', "").split()

    assert re.search(r"served [1-9]\d* runs .* no bad data", server.end(0, "INT"))
    assert is_clean(far)


@pytest.mark.soak(debug=True)
def test_it_names_what_is_missing(nodes):
    near, far = nodes
    assert "required" in tool(near, "selftest", 2)
    assert "there are: eth0 (192.0.2.1)" in tool(near, "selftest --serve '$(ib0)'", 1)
    assert "not an IPv4 address" in tool(near, "selftest 192.0.2", 1)
    nobody = near.run(f"setpriv --reuid 65534 /usr/bin/env rgni {QUICK}", check=False)
    assert "only root" in nobody.stderr

    other = near.add_verbs_device("eth1")
    report = tool(near, IMPATIENT, 1)
    assert "no verbs device" in steps(report)["interface"][1] and f"device={other}" in report
    assert is_clean(near)

    def failure(step):
        report = tool(near, IMPATIENT, 1)
        later = STEPS[STEPS.index(step) + 1 :]
        assert not_ok(report) == {step: "FAILED", **dict.fromkeys(later, "not run")}
        assert f"device={other}" not in report
        return steps(report)[step][1]

    each(nodes, lambda node: node.add_verbs_device())
    remedy = "run `rgni selftest --serve 192.0.2.2` there"
    assert remedy in failure("datagrams")
    far.modprobe("rgni")
    assert remedy in failure("session")
    perf.serve([far], pkey=7)
    assert "the job keys differ" in failure("session")
    assert is_clean(near)
    near.run("modprobe rgni && rgni quiesce")
    assert "the node is quiesced" in failure("interface")
    assert "quiesced=1" in near.read("/proc/rgni/status")


@pytest.mark.soak(debug=True)
def test_bad_data_fails_at_both_ends(nodes):
    near, far = nodes
    each(nodes, lambda node: node.add_verbs_device())
    server = serve(far, "192.0.2.2")
    # A copy of the tools whose every run spoils its second message.
    near.run(
        "mkdir -p /run/spoilt && cp -r /usr/local/bin/rgni* /run/spoilt && "
        """sed -i 's/options.inject or "none"/"content"/' /run/spoilt/rgni-perf"""
    )
    result = near.run("/run/spoilt/rgni selftest --seconds 1 --timeout 30 192.0.2.2", check=False)
    assert result.returncode == 1 and not_ok(result.stdout) == dict.fromkeys(STEPS[3:], "FAILED")
    for step in STEPS[3:]:
        assert re.fullmatch(r"verification failed: \d+ content", steps(result.stdout)[step][1])
    assert re.search(r"FAILED: .* verification failed: \d+ content", server.end(1, "TERM"))


@pytest.mark.soak(debug=True)
def test_lost_datagrams_and_a_path_that_dies(nodes):
    near, far = nodes
    near.add_verbs_device()
    perf.serve([far])
    near.netem()
    near.netem("loss 40%")
    test = Command(near, QUICK).wait_for("^datagrams")
    assert "got no answer" in steps(test.end(1, "INT"))["datagrams"][1]

    near.netem()
    test = Command(near, "selftest --seconds 60 --timeout 3 192.0.2.2").wait_for("^session")
    wait_until(lambda: fabric.total(fabric.counters(far), "immediate_received"))
    far.control("freeze")
    report = test.end(1)
    far.control("thaw")
    assert not_ok(report) == {
        **dict.fromkeys(STEPS[3:5], "FAILED"),
        **dict.fromkeys(STEPS[5:], "not run"),
    }
    assert "nothing arrived for 3 s" in steps(report)["latency"][1]
    assert is_clean(near)


@pytest.mark.soak(debug=True)
def test_it_cleans_up_when_interrupted(nodes):
    near, far = nodes
    near.add_verbs_device()
    perf.serve([far])
    slow = "selftest --seconds 60 --timeout 30 192.0.2.2"
    for signal in "INT", "TERM", "HUP":
        test = Command(near, slow).wait_for("^session")
        if signal == "INT":
            assert "another `rgni selftest` is using eth0" in tool(near, QUICK, 1)
        report = test.end(1, signal)
        assert not_ok(report) == dict.fromkeys(STEPS[3:], "not run")
        assert "Result: INTERRUPTED" in report and is_clean(near)
    piped = near.run(f"rgni {QUICK} | head -1")
    assert "self-test" in piped.stdout and not piped.stderr and is_clean(near)

    near.modprobe("rgni_perf", reverse_rdma=2)
    test = Command(near, "selftest --seconds 3 --timeout 30 192.0.2.2").wait_for("^unaligned")
    wait_until(lambda: near.read(REVERSE_RDMA) == "1")
    test.end(1, "INT")
    assert near.read(REVERSE_RDMA) == "2" and fabric.states(near) == set()

    Command(near, slow).wait_for("^session").end(None, "KILL")
    assert "`rgni-perf stop eth0`" in tool(near, QUICK, 1)
    near.run("rgni-perf stop eth0")
    assert not_ok(tool(near, QUICK)) == {}


@pytest.mark.soak(debug=True)
def test_it_leaves_other_programs_alone(nodes):
    near, far = nodes
    near.add_verbs_device()
    perf.serve([far])
    perf.serve([near], "eth1")
    assert not_ok(tool(near, QUICK)) == {"rdma-read": "skipped"}
    (status,) = fabric.records(near, "status", "status")
    assert (status["local"], status["resets"]) == (near.address("eth1"), "0")

    device = near.add_verbs_device()
    near.background(f"ibv_rc_pingpong -d {device} -g 0")
    wait_until(lambda: "ibv_rc_pingpong" in near.run("rdma resource show qp").stdout)
    assert "in use by queue pairs of ibv_rc_pingpong" in tool(near, QUICK, 1)


@pytest.mark.soak(debug=True)
@pytest.mark.lustre
def test_it_spares_a_live_net(nodes):
    near, far = nodes
    client, server = lnet.up(nodes, "gip")
    lnet.up([near], "tcp")
    with lst.session(nodes, client, server) as session:
        session.start(lst.brw("write", "4k"), concurrency=1)
        progress.wait_for_puts(near, [server], 5)
        assert "in use by 192.0.2.1@gip, 192.0.2.1@tcp, and" in tool(near, QUICK, 1)
        assert "--force" in tool(far, "selftest --serve eth0", 1)
        assert "rgni_perf" not in modules(near) | modules(far)

        serving = serve(far, "eth0 --force")
        report = tool(near, f"{QUICK} --force")
        assert not_ok(report) == {} and "shared with 192.0.2.1@gip" in report
        serving.end(0, "HUP")
        progress.wait_for_puts(near, [server], 5)
        session.stop()
        assert session.errors().total == 0
    for node in nodes:
        assert fabric.counters(node)["gip"]["links_lost"] == 0
        assert not re.search(r"gip: .*(quiesce|reset)", node.log())
