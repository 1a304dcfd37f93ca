import contextlib
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardbench.records import parquet, summary
from shardbench.records.schemas import TABLES, VERSION_KEY
from shardbench.runs import catalog
from shardbench.runs.catalog import AllSettings
from shardbench.runs.columns import SETTINGS
from shardbench.settings.common import DERIVED
from shardbench.system.errors import InputError

VALUES = {
    pa.string(): st.text(max_size=5),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.float64(): st.floats(allow_nan=False),
    pa.bool_(): st.booleans(),
    pa.list_(pa.string()): st.lists(st.text(max_size=3), max_size=2),
    pa.list_(pa.float64()): st.lists(st.floats(allow_nan=False), max_size=2),
}


@pytest.mark.parametrize("name", TABLES)
@given(data=st.data())
def test_rows_come_back_as_they_were(tmp_path_factory, name, data):
    row = st.fixed_dictionaries(
        {field.name: st.none() | VALUES[field.type] for field in TABLES[name]}
    )
    rows = data.draw(st.lists(row, max_size=2))
    path = tmp_path_factory.getbasetemp() / "table.parquet"
    parquet.write(path, parquet.from_rows(name, rows))
    assert parquet.read(path, name).to_pylist() == rows
    assert pq.read_schema(path).metadata[VERSION_KEY] == b"1"


def test_every_setting_is_a_column():
    typed = [name for name in AllSettings.model_fields if name not in DERIVED]
    assert {name for name in SETTINGS if "." not in name} == set(typed)
    assert set(catalog.as_columns(AllSettings(), "train")) == {*SETTINGS, "largest_micro_batch"}


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "steps.parquet"
    parquet.write(path, parquet.from_rows("steps", [{"step": 1}]))

    def half(_table, file, **_):
        file.write(b"PAR1")
        raise OSError("No space left on device")

    monkeypatch.setattr(pq, "write_table", half)
    with pytest.raises(OSError, match="No space"):
        parquet.write(path, parquet.from_rows("steps", [{"step": 2}]))
    assert list(tmp_path.iterdir()) == [path]
    assert parquet.read(path, "steps")["step"].to_pylist() == [1]


def test_no_flipped_bit_gives_other_values(tmp_path):
    path = tmp_path / "probes.parquet"
    table = parquet.from_rows("probes", [{"link": "disk", "seconds": 1 / n} for n in range(1, 9)])
    parquet.write(path, table)
    content = path.read_bytes()
    unnoticed = 0
    for position in range(len(content)):
        flipped = bytearray(content)
        flipped[position] ^= 1 << position % 8
        path.write_bytes(flipped)
        with contextlib.suppress(InputError):
            assert parquet.read(path, "probes").equals(table)
            unnoticed += 1
    assert unnoticed == len(parquet._DIGEST_MARK)  # a flip there only hides the digest


def test_other_programs_can_verify_a_table_and_save_it_again(tmp_path):
    path = tmp_path / "steps.parquet"
    parquet.write(path, parquet.from_rows("steps", [{"run_id": "a" * 16}]))
    content = path.read_bytes()
    pq.write_table(pq.read_table(path, page_checksum_verification=True), path)
    assert parquet.read(path, "steps")["run_id"].to_pylist() == ["a" * 16]
    flipped = bytearray(content)
    end_of_first_page = (
        pq.read_metadata(io.BytesIO(content)).row_group(0).column(0).data_page_offset
    )
    flipped[end_of_first_page - 1] ^= 1
    path.write_bytes(flipped)
    with pytest.raises(OSError, match="CRC"):
        pq.read_table(path, page_checksum_verification=True)


def test_a_missing_column_is_null_and_a_newer_format_is_refused(tmp_path):
    path = tmp_path / "steps.parquet"
    pq.write_table(pa.table({"step": [1]}, metadata={VERSION_KEY: "1"}), path)
    assert parquet.read(path, "steps")["loss"].to_pylist() == [None]
    pq.write_table(pa.table({"step": [1]}, metadata={VERSION_KEY: "2"}), path)
    with pytest.raises(InputError, match="Upgrade shardbench"):
        parquet.read(path, "steps")


def test_recomputation_counts_for_hfu_and_never_for_mfu():
    steps = [dict.fromkeys(("warmup", "skipped", "saving"), False)]
    steps[0] |= {"step": 1, "phase": "train", "seconds": 1.0, "loss": 1.0}
    kept, redone = (summary.speeds(AllSettings(recompute=r), steps, 1.0) for r in (False, True))
    assert kept["mfu"] == kept["hfu"] == redone["mfu"] == kept["tflops_per_device"]
    assert 1.25 < redone["hfu"] / redone["mfu"] < 4 / 3
