# SPDX-License-Identifier: GPL-2.0
"""Atomics. rroce has its CPU do what no one verb does, and rxe needs loops of compare-swaps."""

import pytest

from testlib import fabric, perf
from testlib.api import Caller
from testlib.node import each, wait_until

CELLS = 90
both_providers = pytest.mark.parametrize("provider", ["rroce", "rxe"])


def serve(nodes, *providers):
    for node, provider in zip(nodes, providers * len(nodes), strict=False):
        node.add_verbs_device(driver=provider)
    each(nodes, lambda node: node.run("rgni-perf serve eth0"))


def atomic(peer, options):
    return perf.command(peer, f"--op atomic {options}")


@pytest.mark.soak(debug=True)
def test_every_cell_between_both_providers(nodes):
    serve(nodes, "rroce", "rxe")
    for node, peer in nodes, reversed(nodes):
        depths = [atomic(peer, f"--count {4 * CELLS} --depth {depth}") for depth in (1, 200)]
        wrong = ["--count 4 --inject content", "--cell min:u32", "--size 8", "--inject loss"]
        results = perf.batch(node, depths + [atomic(peer, options) for options in wrong])
        perf.assert_clean(results[:2])
        assert [(it["ops"], it["cells"]) for it in results[:2]] == [(4 * CELLS, CELLS)] * 2
        assert [it["status"] for it in results[2:]] == [1, 1, 2, 2]
        assert results[2]["faults"]["content"] and "no such cell" in results[3]["stderr"]
    on_rroce, on_rxe = (fabric.counters(node)["perf2"] for node in nodes)
    assert on_rroce["atomics_served"] > 0 == on_rxe["atomics_served"]
    assert on_rroce["atomic_retries"] > 0 == on_rxe["atomic_retries"]


@both_providers
@pytest.mark.cluster(nodes=3)
@pytest.mark.soak(debug=True)
def test_three_nodes_on_one_word(nodes, provider):
    serve(nodes, provider)
    count, target = 400, nodes[0]
    # Each waits out the quiesce, so that all three start together.
    fabric.control(target, "quiesce")
    runs = [perf.Runs(node, [atomic(target, f"--shared --count {count}")]) for node in nodes]
    wait_until(lambda: all(fabric.peer_states(node, target) for node in nodes), 90)
    fabric.control(target, "resume")
    results = [run.wait(300)[0] for run in runs]
    perf.assert_clean(results)
    assert [result["ops"] for result in results] == [count] * 3
    assert max(result["total"] for result in results) == 3 * count


@both_providers
def test_nothing_is_applied_twice_across_resets(nodes, provider):
    serve(nodes, provider)
    client, server = nodes
    options = "--seconds 600 --keep-going"
    runs = perf.Runs(client, [atomic(server, options), atomic(server, f"{options} --shared")])

    def verbs():
        return fabric.total(fabric.counters(client), "atomic_verbs")

    def progress():
        before = verbs()
        wait_until(lambda: verbs() > before + 60, 90, "more atomics")

    for node in nodes * 2:
        progress()
        fabric.control(node, "reset")
    progress()
    fabric.arm(client, "rdma_result")
    progress()
    runs.interrupt()
    results = runs.wait()
    for result in results:
        assert result["verified"] and not any(result["faults"].values()), result
        assert result["errors"] == result["fates"]["unknown"], result
    assert fabric.hits(client)["rdma_result"] == 1
    (shared,) = (result for result in results if "--shared" in result["command"])
    assert shared["ops"] <= shared["total"] <= shared["ops"] + shared["fates"]["unknown"]


def test_a_restart_of_the_peer_is_not_taken_for_wrong_data(nodes):
    serve(nodes, "rroce")
    client, server = nodes
    runs = perf.Runs(client, [atomic(server, "--seconds 600 --keep-going")])
    wait_until(lambda: fabric.total(fabric.counters(client), "atomic_verbs") > 100, 90)
    # With nothing in flight, no atomic fails.
    with runs.stopped():
        server.run("sleep 1; rgni-perf stop eth0 && rmmod rgni_perf && rgni-perf serve eth0")
    (result,) = runs.wait()
    assert not any(result["faults"].values()) and "it has restarted" in result["stderr"], result


@both_providers
def test_flags_rights_counters_and_limits(nodes, probes, monkeypatch, provider):
    monkeypatch.setattr(nodes[0], "provider", provider)
    caller = Caller(nodes[0], probes)
    for case in "atomics", "clean_up", "too_many_atomics":
        caller.run(case)
