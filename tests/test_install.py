# SPDX-License-Identifier: GPL-2.0
"""The ordinary build, from the tarball, and what it says of a kernel that does not suit."""

import re
import subprocess
from pathlib import Path

import pytest

from testlib.cluster import TOP

VERSION_HEADER = "include/generated/uapi/linux/version.h"


@pytest.fixture(scope="module")
def kernel():
    folders = subprocess.check_output(["make", "-sC", TOP, "kernel-dir"], text=True)
    return Path(folders.splitlines()[1])


@pytest.mark.parametrize(
    ("old", "new", "cure"),
    [
        ("CONFIG_RUST=y", "", "built with CONFIG_RUST=y"),
        ("CONFIG_INFINIBAND_ADDR_TRANS=y", "", "built with CONFIG_INFINIBAND"),
        ('TEXT="rustc 1.', 'TEXT="rustc 0.', "needs rustc 0."),
        ("MAJOR 7", "MAJOR 6", "use 7.0 or later"),
        ("", "", "packaging/build-modules"),
    ],
)
def test_an_unsuitable_kernel_gets_one_line_with_the_cure(kernel, tmp_path, old, new, cure):
    for name in ".config", VERSION_HEADER:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text((kernel / name).read_text().replace(old, new))
    result = subprocess.run(
        ["make", "-sC", TOP, f"KDIR={tmp_path}"], capture_output=True, text=True
    )
    (line,) = (line for line in result.stderr.splitlines() if not line.startswith("make"))
    assert result.returncode and cure in line


def test_the_modules_know_the_version_of_the_packages():
    version = re.search(r'^version = "(.*)"', (TOP / "Cargo.toml").read_text(), re.MULTILINE)[1]
    assert (
        f"= [{version.replace('.', ', ')}];"
        in (TOP / "rust/common/sys/base/src/lib.rs").read_text()
    )


@pytest.mark.soak
def test_the_tarball_builds_and_installs(kernel, tmp_path):
    subprocess.run(["make", "-sC", TOP, "dist", f"DIST={tmp_path}"], check=True)
    script = f"tar xf *.tar.gz; cd rgni-*/; make -j2 KDIR={kernel}; make install DESTDIR=../image"
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, check=True)
    installed = {path.name for path in (tmp_path / "image").rglob("*") if path.is_file()}
    assert {"rgni.ko", "rdma_rroce.ko", "rgni", "rgni.8", "rroce@.service", "rgni.h"} <= installed
