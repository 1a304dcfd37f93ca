import errno
import gc
import os
import re
from pathlib import Path

import psutil
import pytest

from shardbench.records.provenance import filesystem
from shardbench.system import disk
from shardbench.writers import disk_probe


def test_making_durable_flushes_every_file_and_folder(tmp_path, monkeypatch):
    file = tmp_path / "save/tag/shard"
    file.parent.mkdir(parents=True)
    file.write_bytes(b"x")
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda fd: flushed.append(os.fstat(fd).st_ino))
    disk.make_durable(tmp_path / "save")
    assert sorted(flushed) == sorted(path.stat().st_ino for path in (file, *file.parents[:3]))


def test_a_read_after_eviction_comes_from_the_disk(tmp_path):
    if filesystem(tmp_path) not in ("ext4", "xfs"):
        pytest.skip("reads are only counted on a local disk")
    file = tmp_path / "shard"
    file.write_bytes(os.urandom(1 << 22))
    disk.make_durable(tmp_path)
    disk.evict(tmp_path)
    before = psutil.Process().io_counters().read_bytes
    file.read_bytes()
    assert psutil.Process().io_counters().read_bytes - before >= 1 << 22


def test_the_probe_writes_from_huge_pages_as_the_direct_writer_does(tmp_path):
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("the kernel has no huge pages")

    def advised_kib():
        areas = re.findall(
            r"^Size: +(\d+).*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.S | re.M
        )
        return sum(int(size) for size, flags in areas if " hg" in flags and " sh" not in flags)

    gc.collect()
    before = advised_kib()
    file = disk_probe.ProbeFiles(tmp_path, 1 << 25)
    assert advised_kib() - before >= file.size // 1024


@pytest.mark.parametrize("refuse_direct", [False, True])
def test_the_probe_writes_a_file_for_each_thread_in_full(tmp_path, monkeypatch, refuse_direct):
    real_open = os.open

    def refusing(path, flags, *mode):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "no direct I/O here")
        return real_open(path, flags, *mode)

    if refuse_direct:
        monkeypatch.setattr(os, "open", refusing)
    file = disk_probe.ProbeFiles(tmp_path, 1_000_003)
    file.write()
    file.read()
    contents = {path.read_bytes() for path in tmp_path.iterdir()}
    assert len(contents) == 8
    content = b"".join(contents)
    assert 0.9e6 < len(content) == file.size
    assert bytes(64) not in content
    assert not (refuse_direct and file.direct)
