"""Findings from made-up rows, and from the stored runs of an H100."""

import csv
import dataclasses
from itertools import combinations

import pandas as pd
import pytest

from shardbench.advice import recommend
from shardbench.analysis import diagnosis, health, tables
from shardbench.analysis.cells import cells
from shardbench.records.traces import PARTS
from shardbench.report import build
from support.experiments import MEASURED, ROOT
from support.results import made_up

pytestmark = pytest.mark.usefixtures("here")
TWO_NODES = {
    "rank_places": ["a GPU 0000:17:00.0", "b GPU 0000:2a:00.0"],
    "profiled_step_seconds": 1.0,
    "rank_waiting_seconds": [0.05, 0.04],
}
HOT = {"throttled_rank": 1, "throttled_share": 0.9, "throttle_reasons": "temperature"}


def profile(**parts):
    """Of a step of 1 s. Matrix products take the rest."""
    found = dict.fromkeys(PARTS, 0.0) | {f"{name}_seconds": own for name, own in parts.items()}
    return found | {"matmul_seconds": 1 - sum(parts.values())}


def report_of(outcome, settings="", repeats=1, noise=0.01):
    text = f"studies: {{s: {{repeats: {repeats}, set: {{nodes: 2, {settings}}}}}}}"
    return made_up(text, lambda run: TWO_NODES | outcome(run), noise=noise)


def findings_of(report):
    results = tables.read(report)
    (cell,) = cells(results.runs)
    return diagnosis.of_cell(cell, results)


@pytest.mark.parametrize(
    ("columns", "settings", "words", "gain"),
    [
        (profile(python=0.75), "tuned: false", ["Bound by Python", "`tuned: true`"], 4),
        (profile(host_optimizer=0.5, python=0.3), "", ["host's optimizer", "engine: mobius"], 2),
        (profile(host_optimizer=0.5), "engine: mobius", ["host's optimizer", "compact"], 2),
        (profile(exposed_copy=0.5), "", ["link to the host"], 2),
        ({"rank_waiting_seconds": [0.6, 0.5]}, "", ["A slow link", "`replicas: 2`"], 2),
        (
            {"rank_waiting_seconds": [0.6, 0.1], "straggler_rank": 1, "straggler_seconds": 0.5},
            "",
            ["A slow rank", "rank 1 on b GPU 0000:2a:00.0", "exclude=b,"],
            2,
        ),
        (HOT | {"gpu_clock_mhz": 990, "gpu_highest_clock_mhz": 1980}, "", ["temperature"], 2),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_the_largest_cause_comes_first_with_its_remedy_and_gain(columns, settings, words, gain):
    first, *_ = findings_of(report_of(lambda _: columns, settings))
    assert all(word in str(first) for word in words), str(first)
    assert first.gain == pytest.approx(gain, rel=0.1)


def test_nothing_is_said_of_small_shares_of_noise_or_of_one_repeat_in_three():
    assert not findings_of(report_of(lambda _: profile(python=0.1, exposed_copy=0.1)))
    assert not findings_of(report_of(lambda _: profile(python=0.21), "steps: 200", noise=0.25))
    assert not findings_of(report_of(lambda run: profile(python=0.5 * (run.repeat == 1)), "", 3))


def test_a_slow_rank_is_named_even_if_only_one_repeat_met_it():
    slow = {"straggler_rank": 0, "straggler_seconds": 0.5}
    (finding,) = findings_of(report_of(lambda run: slow if run.repeat == 1 else {}, repeats=3))
    assert finding.evidence.endswith("rank 0 on a GPU 0000:17:00.0, in 1 of 3 repeats")


def test_the_page_and_recommend_give_the_finding_and_the_figure_falls_to_the_speed():
    report = report_of(lambda _: profile(python=0.5, other_kernel=0.1), "profile_steps: 2")
    page = build.from_tables(report).read_text()
    assert page.index("Bound by Python") < page.index("trains at")
    results = tables.read(report)
    assert "Bound by Python" in recommend.answer(results, recommend.RecommendOptions())
    levels = list(csv.DictReader((report / "figures/s-ceiling-to-speed-1.csv").open()))
    rates = [float(level["tokens_per_second"]) for level in levels]
    (run,) = results.runs
    assert rates == sorted(rates, reverse=True)
    assert rates[0] == pytest.approx(run["tokens_per_second"] / run["mfu"])
    assert rates[-1] == pytest.approx(run["tokens_per_second"], rel=0.03)


def test_of_the_stored_runs_only_the_offloaded_ones_have_a_finding():
    results = tables.read(MEASURED / "engines")
    causes = {"none": set(), "cpu": set()}
    for cell in cells(results.runs):
        causes[cell.key["offload_optimizer"]] |= {f.cause for f in diagnosis.of_cell(cell, results)}
    assert causes == {"none": set(), "cpu": {"Bound by the host's optimizer"}}


@pytest.mark.parametrize(
    ("study", "cause"),
    [("python", "Bound by Python"), ("host-optimizer", "Bound by the host's optimizer")],
)
def test_the_causes_that_were_planted_on_a_gpu_are_named_first(study, cause):
    results = tables.read(ROOT / "results/reference/gpu-causes")
    (cell,) = cells(results.studies()[study])
    assert diagnosis.of_cell(cell, results)[0].cause == cause


def probed(nodes, pair_rate=lambda a, b: 1e10, matmul_seconds=lambda rank: 1.0, **columns):
    """A probe with one rank on each node. Every other sample is disturbed."""
    places = [f"n{rank} GPU 0000:17:00.0" for rank in range(nodes)]
    text = f"studies: {{p: {{job: probe, set: {{nodes: {nodes}}}}}}}"
    results = tables.read(made_up(text, lambda _: {"rank_places": places} | columns))
    rows = []
    for noise in (1, 3):
        for rank in range(nodes):
            seconds = matmul_seconds(rank) * (noise if rank % 2 else 1)
            rows.append({"link": "rank_matmul", "rank": rank, "seconds": seconds})
        for a, b in combinations(range(nodes), 2):
            pair = {"link": "node_pair", "bytes_per_second": pair_rate(a, b) / noise}
            rows += [pair | {"rank": a, "peer_rank": b}, pair | {"rank": b, "peer_rank": a}]
    frame = pd.DataFrame(rows).assign(run_id=results.runs[0]["run_id"])
    return dataclasses.replace(results, probes=pd.concat([results.probes, frame]))


def test_a_healthy_cluster_has_no_outlier():
    results = probed(6, lambda a, b: 1e10 - 2e8 * (a + b), lambda rank: 1 + 0.015 * rank)
    assert list(diagnosis.of_clusters(results)) == []


@pytest.mark.parametrize("nodes", [3, 4, 7])
def test_a_bad_node_is_excluded_and_its_partners_are_not(nodes):
    results = probed(nodes, lambda a, b: 1e9 if 1 in (a, b) else 1e10, lambda r: 1 + (r == 2))
    link, gpu, advice = diagnosis.of_clusters(results)
    assert link.startswith("n1 has 10% of the usual bandwidth")
    assert gpu == "Rank 2 on n2 GPU 0000:17:00.0 multiplies matrices at 50% of the usual speed"
    assert "--exclude=n1,n2 " in advice


def test_one_slow_pair_blames_no_node_and_is_marked_in_the_matrix(here):
    results = probed(4, lambda a, b: 1e9 if (a, b) == (0, 3) else 1e10)
    (outlier,) = health.outliers(results.runs[0], results)
    assert (outlier.nodes, outlier.text[:26]) == ((), "The link between n0 and n3")
    report = here / "results/reports/experiment"
    build.from_tables(report, lambda _: results)
    table = (report / "figures/p-node-pairs-1.tex").read_text()
    assert table.count("{*}") == 2 + 1  # and once in the caption


@pytest.mark.parametrize(("transport", "warned"), [("Socket", True), ("IB", False)])
def test_sockets_beside_infiniband_are_noticed(transport, warned):
    results = probed(2, nccl_transport=transport, has_infiniband=True)
    assert any("TCP sockets" in line for line in diagnosis.of_clusters(results)) is warned
