"""A write by several ranks keeps the class names that any of them has."""

import torch.distributed as dist

import batchwire as bw
from tests.helpers import pack

NAMES = {"fine": ["oak", "elm"], "coarse": ["tree"]}


def write(folder, classes, **options):
    samples = bw.open([{"fine": 1, "coarse": 0}] * 2, classes=classes[dist.get_rank()])
    try:
        ds = pack(folder, samples, group=dist.group.WORLD, num_workers=0, **options)
    except bw.BatchwireError as error:
        return str(error)
    return {key: bw.open(ds, keys=key).classes for key in ds.schema}


def writes(folder):
    return [
        write(folder / "shared", [NAMES, NAMES]),
        write(folder / "one", [None, NAMES], sharded=True),
        write(folder / "other", [NAMES, {"fine": ["elm", "oak"]}], sharded=True),
    ]


def test_names_are_kept_whichever_rank_has_them_and_must_agree(ranks, tmp_path):
    for shared, one, other in ranks.run(2, writes, tmp_path):
        assert shared == one == NAMES
        assert '"fine": label 0 means "oak" on rank 0 but "elm" on rank 1' in other
