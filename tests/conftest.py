# SPDX-License-Identifier: GPL-2.0
"""Options and markers of all the tests."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--debug-kernel", action="store_true", help="boot with KASAN and lockdep")
    parser.addoption("--soak", action="store_true", help="also run the tests marked soak")


def pytest_runtest_setup(item):
    if item.get_closest_marker("soak") and not item.config.getoption("--soak"):
        pytest.skip("long guest test; run by make soak")
    if (marker := item.get_closest_marker("no_lockdep")) and item.config.getoption(
        "--debug-kernel"
    ):
        pytest.skip(*marker.args)
