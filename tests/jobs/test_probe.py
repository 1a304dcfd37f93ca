from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardbench.analysis import diagnosis, tables
from shardbench.jobs import probe
from support import hooks
from support.experiments import one_run, run_folder
from support.ranks import measure


@pytest.mark.ranks
def test_the_probe_measures_what_the_machine_has(here):
    result = measure("probe", ranks_per_node=2, probe_bytes="1MiB")
    assert (result.row["status"], result.row["model"]) == ("ok", None)
    probes = result.table("probes").set_index("link")
    of_ranks, probes = probes[probes["rank"].notna()], probes[probes["rank"].isna()]
    assert set(of_ranks.index) == {"rank_matmul", "host_optimizer", "kernel_launch"}
    assert set(of_ranks.groupby(["link", "rank"]).size()) == {5}
    collectives = {"all_gather", "reduce_scatter", "all_reduce"}
    assert set(probes.index) == {"matmul", "disk_write", "disk_read"} | collectives
    assert set(probes.loc["all_gather", "size_bytes"]) == {4**power for power in range(6, 11)}
    moved = probes["bytes_per_second"] * probes["seconds"] / probes["size_bytes"]
    for link, share in (("all_gather", 0.5), ("all_reduce", 1), ("disk_write", 1)):
        assert list(moved[link]) == pytest.approx([share] * len(moved[link]))
    product = probes.loc["matmul"].iloc[0]
    assert product["flops_per_second"] * product["seconds"] == pytest.approx(2 * 256**3)
    assert not list((here / "results/scratch").iterdir())


@pytest.mark.ranks
def test_a_node_with_a_slow_link_is_named(here):
    result = measure(
        "probe", ranks_per_node=3, probe_bytes="1MiB", before=hooks.put_each_rank_on_a_node
    )
    probes = result.table("probes").query("link == 'node_pair'")
    results = tables.Tables([result.row], probes[:0], probes[:0], probes)
    outlier, advice = diagnosis.of_clusters(results)
    assert outlier.startswith("node2 has")
    assert "--exclude=node2 " in advice


@given(st.integers(2, 300))
def test_in_few_rounds_each_node_meets_several_others_and_none_twice(nodes):
    rounds = probe.rounds(nodes)
    assert len(rounds) <= 8
    for partners in rounds:
        assert all(partners[other] == node != other for node, other in partners.items())
        assert len(partners) == nodes - nodes % 2
    met = [pair for partners in rounds for pair in partners.items() if pair[0] < pair[1]]
    assert len(met) == len(set(met))
    if nodes <= 8:
        assert set(met) == set(combinations(range(nodes), 2))


def test_nccls_network_is_read_from_a_log_of_our_own(here, monkeypatch):
    log = (
        "a:7:7 [0] NCCL INFO NET/IB : No device found.\na:7:7 [0] NCCL INFO Using network Socket\n"
    )
    assert probe.networks_in(log) == {"Socket"}
    run = one_run("probe", nodes=2)
    folder = run_folder(run)
    for level, is_ours in (("WARN", True), ("info", False)):
        monkeypatch.setattr("os.environ", {"RANK": "3", "NCCL_DEBUG": level})
        probe.ask_nccl_to_log(run, folder)
        expected = str(folder.nccl_log(3)) if is_ours else None
        assert probe.os.environ.get("NCCL_DEBUG_FILE") == expected


@pytest.mark.parametrize(("state", "is_up"), [("4: ACTIVE\n", True), ("1: DOWN\n", False)])
def test_infiniband_counts_only_if_a_port_is_up(tmp_path, monkeypatch, state, is_up):
    (tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
    (tmp_path / "mlx5_0/ports/1/state").write_text(state)
    monkeypatch.setattr(probe, "_INFINIBAND", tmp_path)
    assert probe.has_infiniband() is is_up
