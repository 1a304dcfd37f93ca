"""On an untested version, each library checks what it relies on, and falls back if that differs."""

import pytest

from shardbench.training.versions import TESTED
from support import habits, untested_versions
from support.experiments import ROOT

CASES = habits.of(untested_versions)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("versions"))
        return habits.outcomes(CASES, count=2)


@pytest.mark.ranks
@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
def test_on_two_ranks(outcomes, name):
    assert outcomes[name] is None, outcomes[name]


@pytest.mark.parametrize("package", TESTED)
def test_the_pinned_versions_count_as_tested_and_all_are_documented(package):
    pins = (ROOT / "envs/constraints.txt").read_text().splitlines()
    assert any(f"{package}=={version}" in pins for version in TESTED[package])
    assert f"| {', '.join(TESTED[package])} |" in (ROOT / "docs/tuned.md").read_text()
