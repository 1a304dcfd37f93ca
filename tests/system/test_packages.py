"""The list of packages that a run records."""

from shardbench.system import packages


def test_the_copies_inside_setuptools_are_not_installed_packages(tmp_path, monkeypatch):
    for place in ("site", "_vendor"):
        (tmp_path / place / f"in{place}-1.0.dist-info").mkdir(parents=True)
        monkeypatch.syspath_prepend(tmp_path / place)
    assert {"insite==1.0", "in-vendor==1.0"} & set(packages.installed()) == {"insite==1.0"}
