# SPDX-License-Identifier: GPL-2.0
"""The scripts refuse what they cannot work with, and say what to do."""

import os
import subprocess

import pytest

from testlib.cluster import TOP, cache_variable


def run(script, *arguments, **environment):
    command = [TOP / "scripts" / script, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "arguments", [["--nodes", "0"], ["--cpus", "x"], ["/no/such/script"], ["--stock", "--debug"]]
)
def test_cluster_refuses_bad_arguments(arguments):
    result = run("cluster", *arguments)
    assert result.returncode == 2
    assert arguments[0] in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("content", [None, b"not a tarball"])
def test_setup_refuses_a_bad_kernel_tarball(tmp_path, content):
    (tmp_path / cache_variable("ROOT").name).mkdir()
    tarball = tmp_path / "linux.tar.xz"
    if content:
        tarball.write_bytes(content)
    result = run("setup", "base", RGNI_CACHE=str(tmp_path), LINUX_TARBALL=str(tarball))
    if "GiB free" in result.stderr:
        pytest.skip("too little room in the temporary folder for set-up to get that far")
    assert result.returncode == 1
    assert "LINUX_TARBALL" in result.stderr.splitlines()[-1]


def test_lustre_tree_counts_only_for_its_own_kernel(tmp_path):
    kernel, tree = tmp_path / "kernel", tmp_path / "lustre"
    header, module = kernel / "include/generated/utsrelease.h", tree / "lnet/lnet/lnet.ko"
    for path in header, module:
        path.parent.mkdir(parents=True)
    header.write_text('#define UTS_RELEASE "7.0.13"\n')
    (tree / "Module.symvers").touch()

    module.write_bytes(b"\0vermagic=7.0.13 SMP \0")
    assert run("find-lustre", kernel, tree).stdout == f"{tree}\n"

    module.write_bytes(b"\0vermagic=7.0.13-debug SMP \0")
    result = run("find-lustre", kernel, tree, REQUIRE_LUSTRE="0")
    assert (result.returncode, result.stdout) == (0, "")
    assert "skipping kgnilnd.ko" in result.stderr
    assert run("find-lustre", kernel, tree, REQUIRE_LUSTRE="1").returncode == 1
