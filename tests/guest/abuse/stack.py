# SPDX-License-Identifier: GPL-2.0
"""Runs in a guest: the steps that bring all of rgni up and down, in any order that can work."""

import os
import subprocess
import sys
from functools import partial
from graphlib import TopologicalSorter

import kernel
import traffic

HAS_LNET = os.path.exists(traffic.PROBE)
LNET_STEPS = {"load kgnilnd", "add net", "delete net", "unload kgnilnd"}
ADD_NET = "net add --net gip --if eth0 --skip-mr-route-setup"


def lnetctl(arguments):
    subprocess.run(["/usr/sbin/lnetctl", *arguments.split()], check=True, stdout=sys.stderr)


def serve():
    with traffic.Module() as module:
        module.call_on("eth0", "serve")


# With so small a backlog, queue pairs also wait for their turns.
# Each step: its action, and then the steps that must come first.
UP = {
    "load rroce": [partial(kernel.load, "rdma_rroce", "backlog_kib=16")],
    "load rgni": [partial(kernel.load, "rgni")],
    "load perf": [partial(kernel.load, "rgni_perf"), "load rgni"],
    "load kgnilnd": [partial(kernel.load, "kgnilnd", "sched_nice=0"), "load rgni"],
    "add device": [kernel.add_device, "load rroce"],
    "serve": [serve, "add device", "load perf"],
    "add net": [partial(lnetctl, ADD_NET), "add device", "load kgnilnd"],
}
DOWN = {
    "delete device": [kernel.delete_device],
    "unload rroce": [partial(kernel.unload, "rdma_rroce")],
    "delete net": [partial(lnetctl, "net del --net gip")],
    "unload kgnilnd": [partial(kernel.unload, "kgnilnd"), "delete net"],
    "abandon runs": [traffic.abandon_runs],
    "unload perf": [partial(kernel.unload, "rgni_perf"), "abandon runs"],
    "unload rgni": [partial(kernel.unload, "rgni"), "unload perf", "unload kgnilnd"],
}


def shuffled(steps, random):
    """The names of the steps that this guest can take."""
    sorter = TopologicalSorter({name: before for name, (_, *before) in steps.items()})
    sorter.prepare()
    ready = []
    while sorter.is_active():
        ready += sorter.get_ready()
        name = ready.pop(random.randrange(len(ready)))
        sorter.done(name)
        if HAS_LNET or name not in LNET_STEPS:
            yield name


def take(name):
    (UP | DOWN)[name][0]()
