# SPDX-License-Identifier: GPL-2.0
"""What scripts/run-tests needs: the parts of a run, and the journal of their results."""
