# SPDX-License-Identifier: GPL-2.0
"""Drives guests from Python, for the guest tests, the demo and the benchmark."""
