# SPDX-License-Identifier: GPL-2.0
"""The parts of `make test` and `make soak`, and which of pytest's tests belong to each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import pytest

PACKAGES = "tests/guest/common/test_packages.py::test_the_*_package*"
ARM64 = "tests/guest/common/test_arm64.py::*"
# These boot the stock kernel, whichever the others get.
OWN_KERNEL = "tests/guest/common/test_stock.py::*"
# These name their verbs providers, or use none, so on rxe they would only be repeated.
OWN_PROVIDER = [
    PACKAGES,
    ARM64,
    OWN_KERNEL,
    "tests/guest/rroce/*",
    *(f"*/test_{name}*" for name in ("abuse_", "many_peers.", "atomics.", "insmod.", "observe.")),
    "*::test_bulk_runs_clean[[]tcp]",
    "*::test_damaged_bulk_is_counted",
    "*::test_an_open_debug_file_keeps_the_module",
    "*::test_modinfo_describes_every_parameter",
    "*::test_the_examples_bring_a_net_up",
    "*::test_ten_is_ten_everywhere",
    "*::test_defaults_and_ranges_are_those_of_the_manual",
]


@dataclass(frozen=True)
class Part:
    # The steps of scripts/setup.
    needs: tuple[str, ...]
    # Only for a part that pytest runs.
    has: Callable[[pytest.Item], bool] | None = None
    options: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)


def _is(item: pytest.Item, *patterns: str) -> bool:
    return any(fnmatchcase(item.nodeid, pattern) for pattern in patterns)


def _on_debug(item: pytest.Item) -> bool:
    soak = item.get_closest_marker("soak")
    short = not soak or bool(soak.kwargs.get("debug"))
    return _is(item, "tests/guest/*") and short and not _is(item, OWN_KERNEL)


def _long(item: pytest.Item) -> bool:
    soak, abuse = map(item.get_closest_marker, ("soak", "abuse"))
    return bool(soak) and not abuse and not _is(item, PACKAGES, ARM64)


def _on_rxe(item: pytest.Item) -> bool:
    abuse = item.get_closest_marker("abuse")
    return _is(item, "tests/guest/*") and not abuse and not _is(item, *OWN_PROVIDER)


def _on_stock(item: pytest.Item) -> bool:
    left_out = item.get_closest_marker("abuse") or _is(item, PACKAGES, ARM64, OWN_KERNEL)
    return _is(item, "tests/guest/*") and not left_out


RROCE, RXE = {"RGNI_PROVIDER": "rroce"}, {"RGNI_PROVIDER": "rxe"}

TEST = {
    "linters": Part(("linters", "base", "stock")),
    "cargo": Part(("root",)),
    "pytest": Part(("base", "stock"), lambda _: True),
}
SOAK = {
    "host": Part(("root",)),
    "fuzz": Part(("fuzzer",)),
    "debug": Part(("debug",), _on_debug, ("--soak", "--debug-kernel"), RROCE),
    "long": Part(("base", "stock"), _long, ("--soak",), RROCE),
    "packages": Part(("packages",), lambda item: _is(item, PACKAGES), ("--soak",), RROCE),
    "stock": Part(("stock",), _on_stock, ("--soak",), RROCE | {"RGNI_STOCK": "1"}),
    "rxe": Part(("base",), _on_rxe, ("--soak",), RXE),
    "arm64": Part(("base", "arm64"), lambda item: _is(item, ARM64), ("--soak",), RROCE),
}
ALL = TEST | SOAK
