import shutil

import grimp
import pytest

from shardbench.records import provenance
from shardbench.system import fingerprint
from shardbench.system.files import PACKAGE


def test_it_covers_the_folders_that_a_run_imports():
    graph = grimp.build_graph("shardbench", cache_dir=None)
    reached = set(provenance.MEASURING_FOLDERS)
    for folder in provenance.MEASURING_FOLDERS:
        upstream = graph.find_upstream_modules(f"shardbench.{folder}", as_package=True)
        reached |= {name.split(".")[1] for name in upstream if "." in name}
    assert set(fingerprint.reached_from(*provenance.MEASURING_FOLDERS)) == reached


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("jobs/lr_schedules.py", True),
        ("specs/costs.py", True),
        ("records/summary.py", True),
        ("system/gpus.py", True),
        ("training/mobius/adamw.cpp", True),
        ("experiment/grid.py", False),
        ("analysis/noise.py", False),
        ("cli/invocation.py", False),
        ("report/page.html", False),
    ],
)
def test_only_code_that_can_change_a_measurement_changes_it(tmp_path, monkeypatch, name, changes):
    before = provenance.code_fingerprint()
    shutil.copytree(PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    with (tmp_path / "copy" / name).open("a") as file:
        file.write("\n")
    monkeypatch.setattr(fingerprint, "PACKAGE", tmp_path / "copy")
    after = fingerprint.of_code.__wrapped__(*provenance.MEASURING_FOLDERS)
    assert (after != before) == changes
