# SPDX-License-Identifier: GPL-2.0
"""The cluster fails when it should: each fault here is provoked in a real guest."""

import os
import subprocess
from pathlib import Path

import pytest

from testlib import kunit
from testlib.cluster import TOP, boot


@pytest.fixture(scope="module")
def provoke():
    """The path of provoke.ko, which is the same in the guests."""
    output = TOP / "build/provoke"
    output.mkdir(parents=True, exist_ok=True)
    kernel = subprocess.check_output(["make", "-sC", TOP, "kernel-dir", "DEBUG=0"], text=True)
    source = Path(__file__).with_name("provoke")
    build = ["make", "-C", kernel.splitlines()[1], f"M={source}", f"MO={output}", "LLVM=1"]
    subprocess.run(build, check=True)
    return output / "provoke.ko"


@pytest.fixture(autouse=True)
def without_our_modules(monkeypatch):
    monkeypatch.setenv("RGNI_BUILD", "no")


@pytest.fixture
def run_script(tmp_path):
    def run(text, *flags, **environment):
        script = tmp_path / "script"
        script.write_text(f"#!/bin/bash\n{text}\n")
        script.chmod(0o755)
        command = [TOP / "scripts/cluster", "--nodes", "1", *flags, script]
        return subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, timeout=600
        )

    return run


def test_script_gets_its_flags_and_environment_and_sets_the_status(run_script):
    result = run_script(
        """echo "$GREETING" "$RGNI_CLUSTER"
        on 1 'nproc; cat /sys/class/net/eth1/mtu; grep -o colour=blue /proc/cmdline'
        on 2 true; echo $?
        exit 42""",
        *("--cpus", "2", "--mtu", "1500", "--append", "colour=blue"),
        GREETING="hello",
    )
    greeting, folder, *rest = result.stdout.split()
    assert (result.returncode, greeting) == (42, "hello")
    assert rest == ["2", "1500", "colour=blue", "255"]
    assert not Path(folder).exists()
    assert subprocess.run(["pgrep", "-f", folder]).returncode == 1


def test_kernel_warning_fails_the_cluster(run_script, provoke):
    result = run_script(f"on 1 'insmod {provoke} warn=1' && echo loaded")
    assert (result.returncode, result.stdout) == (1, "loaded\n")
    assert "WARNING:" in result.stderr


@pytest.mark.soak
def test_hung_guest_fails_the_cluster(run_script, provoke):
    result = run_script(f"on 1 'insmod {provoke} hang=1'; echo $?", RGNI_HANG_SECONDS="8")
    assert (result.returncode, result.stdout) == (1, "255\n")
    assert "node 1 hung" in result.stderr
    assert "[provoke]" in result.stderr, "the report shows where the kernel was"


def test_kunit_fails_on_a_failing_case_and_on_none(provoke):
    with boot(nodes=1) as cluster:
        (node,) = cluster.nodes
        with pytest.raises(kunit.KunitError, match="no KUnit case ran"):
            kunit.run(node, "modprobe dummy")
        assert kunit.run(node, f"insmod {provoke}") == ["passed"]
        node.run("rmmod provoke")
        with pytest.raises(kunit.KunitError, match=r"not ok 1 fails_on_request"):
            kunit.run(node, f"insmod {provoke} fail_case=1")
