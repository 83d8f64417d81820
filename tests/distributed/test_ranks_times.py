import pyarrow as pa
import torch.distributed as dist

import batchwire as bw
from tests.helpers import pack


def write_own_unit(folder, units):
    """The meaning that was stored, or the error. A rank without a unit has plain samples."""
    unit = units[dist.get_rank()]
    rows = pa.table({"when": pa.array([1], pa.timestamp(unit))}) if unit else [{"when": 1}]
    try:
        return pack(folder, rows, group=dist.group.WORLD, sharded=True, num_workers=0).schema["when"].meaning
    except bw.SchemaError as error:
        return str(error)


def test_ranks_that_write_times_in_two_units_are_all_refused(ranks, tmp_path):
    for units in (["ms", "ms", "us"], [None, "ms", "us"]):
        for message in ranks.run(3, write_own_unit, tmp_path, units):
            assert '"when" is "timestamp[ms]"' in message
        assert not (tmp_path / "manifest.json").exists()
    assert ranks.run(3, write_own_unit, tmp_path, [None, "ms", "ms"]) == ["timestamp[ms]"] * 3
