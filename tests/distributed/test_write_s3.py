import s3fs
import torch.distributed as dist

import batchwire as bw
from tests.helpers import pack


class Rows:
    def __init__(self, first, broken=None):
        self._first, self._broken = first, broken

    def __len__(self):
        return 3000

    def __getitem__(self, index):
        if index == self._broken:
            raise RuntimeError("unreadable")
        return {"row": self._first + index}


def write(url, options, samples, mode):
    try:
        return len(pack(url, samples, mode=mode, group=dist.group.WORLD, part_size=4000, storage_options=options))
    except bw.BatchwireError as error:
        return str(error)


def test_ranks_write_to_s3_in_source_order_or_not_at_all(ranks, s3_url, s3_options):
    def rows():
        return bw.open(s3_url, storage_options=s3_options)[:]["row"].tolist()

    def objects():
        return s3fs.S3FileSystem(**s3_options).ls(s3_url, refresh=True)

    assert ranks.run(2, write, s3_url, s3_options, Rows(0), "create") == [3000] * 2
    assert ranks.run(2, write, s3_url, s3_options, Rows(3000), "append") == [6000] * 2
    assert rows() == list(range(6000))
    before = objects()
    errors = ranks.run(2, write, s3_url, s3_options, Rows(9000, broken=2999), "overwrite")
    assert all("unreadable" in error for error in errors)
    assert (rows(), objects()) == (list(range(6000)), before)
    assert ranks.run(2, write, s3_url, s3_options, Rows(9000), "overwrite") == [3000] * 2
    assert rows() == list(range(9000, 12000))
    assert len(set(objects()) & set(before)) == 1
