import datetime
import itertools
import os
import time

import numpy as np
import pytest
import torch.distributed as dist
from torch.utils.data import Subset

import batchwire as bw
from batchwire.data.store.local import LocalDestination
from batchwire.data.store.manifest import Manifest
from batchwire.data.writing import team
from tests.distributed.frameworks import launched, start
from tests.distributed.harness import RankDied
from tests.helpers import encoded, numbers, pack

PHOTO = encoded(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8))
IMAGES = {"image": bw.fields.Image()}


def write(folder, samples, group=None, **options):
    """The rows that this rank is given back, or its error."""
    try:
        ds = pack(folder, samples, group=group or dist.group.WORLD, num_workers=0, **options)
    except Exception as error:
        return error
    return bw.open(ds, keys=["row"])[:]["row"].tolist()


def own(*shares):
    return shares[dist.get_rank()]


def assert_all_raised(results, kind, message):
    for error in results:
        with pytest.raises(kind, match=message):
            raise error


class Counted:
    def __init__(self, rows):
        self.rows, self.read = rows, set()

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        self.read.add(row)
        return {"row": row, "image": np.zeros((5 + row % 7, 9), np.uint8)}


def shares_of_one_dataset(folder):
    samples = Counted(90)
    rows = write(folder / "a", samples, fields={"image": bw.fields.Image()}, part_size=3000)
    assert len(samples.read) <= 30 + 3
    appended = write(folder / "a", Counted(2), mode="append")
    return rows, appended, write(folder / "b", numbers(1000), shuffle=True, seed=3)


def objects_of_two_ranks(folder):
    objects = [{"row": n, "boxes": [[0, 0, 1, 1]] * n, "scores": [0.5] * n} for n in (2, 3)]
    return write(folder, [{"row": 0}, {"row": 1}, *objects], fields={"boxes": bw.fields.Boxes()})


def test_a_rank_may_pack_only_samples_without_objects(ranks, tmp_path):
    assert ranks.run(2, objects_of_two_ranks, tmp_path) == [[0, 1, 2, 3]] * 2
    assert bw.open(tmp_path)[:]["scores_length"].tolist() == [0, 0, 2, 3]
    assert bw.open(tmp_path).schema["scores"].meaning == "per object"


def test_ranks_pack_a_share_each_into_the_dataset_that_one_process_would(ranks, tmp_path):
    shuffled = pack(tmp_path / "alone", numbers(1000), shuffle=True, seed=3)[:]["row"].tolist()
    assert ranks.run(3, shares_of_one_dataset, tmp_path) == [(list(range(90)), [*range(90), 0, 1], shuffled)] * 3
    bw.verify(tmp_path / "a", progress=False)
    manifest = Manifest.read(tmp_path / "a")
    assert manifest.specs["image",].extent == ((5, 9), (11, 9))
    assert len(list((tmp_path / "a").iterdir())) == len(manifest.parts) + 1


def samples_of_their_own(folder):
    samples = own([], [{"row": 0.5, "x": "a"}, {"row": 1, "x": "b"}], [{"x": "c", "row": 2}])
    return write(folder, iter(samples), sharded=True)


def test_sharded_samples_follow_the_first_rank_that_has_one(ranks, tmp_path):
    assert ranks.run(3, samples_of_their_own, tmp_path) == [[0.5, 1, 2]] * 3


def in_a_subgroup(folder):
    group = dist.new_group([1, 2])
    return write(folder, numbers(5), group) if dist.get_rank() else None


def test_a_subgroup_writes_without_rank_0(ranks, tmp_path):
    assert ranks.run(3, in_a_subgroup, tmp_path) == [None, list(range(5)), list(range(5))]


@launched()
def through_fabric(folder):
    import lightning

    return write(folder, numbers(5), start(lightning.Fabric))


def test_a_fabric_is_a_group(ranks, tmp_path):
    assert ranks.run(3, through_fabric, tmp_path) == [list(range(5))] * 3
    assert [part.rows for part in Manifest.read(tmp_path).parts] == [1, 2, 2]


class Named(list):
    def __init__(self, classes):
        super().__init__([{"row": 0}])
        self.classes = classes


def disagreeing(folder):
    one, other = [{"row": 1}], [{"row": 2}]
    results = {
        "types": write(folder, own(one, one, [{"row": np.int32(1)}]), sharded=True),
        "keys": write(folder, own(one, [{"other": 1}], one), sharded=True),
        "classes": write(folder, Named(own(["cat"], ["cat"], ["dog"])), sharded=True),
        "samples": write(folder, own(one, other, one)),
        "subsets": write(folder, [Subset(bw.open(numbers(4) + own(0, 1, 0)), [0, 1])] * 2),
        "damage": write(folder, [{"image": own(PHOTO, PHOTO[:900], PHOTO)}], fields=IMAGES, sharded=True),
        "lengths": write(folder, numbers(own(5, 5, 6))),
        "path": write(folder / own("a", "b", "a"), one),
        "seed": write(folder, one, shuffle=True, seed=dist.get_rank()),
        "argument": write(folder, one, part_size=own(1, 1, 0)),
        "empty": write(folder, []),
        "iterable": write(folder, iter(one)),
    }
    dist.barrier()
    assert not list(folder.iterdir())
    dist.barrier()
    assert write(folder, one) == [1]
    return {**results, "exists": write(folder, one)}


def test_ranks_that_disagree_all_raise_and_can_then_write(ranks, tmp_path):
    results = ranks.run(3, disagreeing, tmp_path)
    for case, kind, message in [
        ("types", bw.SchemaError, '"row": found int32.* int64'),
        ("keys", bw.SchemaError, '"row" is int64 .* on rank 0 but missing'),
        ("classes", bw.SchemaError, '"cat" on rank 0 but "dog" on rank 2'),
        ("samples", bw.MismatchError, "on rank 1 are not those on rank 0.*sharded=True"),
        ("subsets", bw.MismatchError, "on rank 1 are not those on rank 0"),
        ("damage", bw.FormatError, '"image"'),
        ("lengths", bw.MismatchError, "on rank 2"),
        ("path", bw.MismatchError, "path is .* on rank 1"),
        ("seed", bw.MismatchError, "seed"),
        ("argument", (ValueError, bw.BatchwireError), "part_size"),
        ("empty", bw.SchemaError, "no samples"),
        ("iterable", TypeError, "sharded=True"),
        ("exists", FileExistsError, "holds a dataset"),
    ]:
        assert_all_raised([result[case] for result in results], kind, message)


def one_fails(folder, culprit, dies):
    def samples():
        """One rank ends soon, and one never."""
        endless = dist.get_rank() == (culprit + 1) % 3
        yield from ({"row": row} for row in (itertools.count() if endless else range(3000)))
        if dist.get_rank() == culprit:
            os._exit(1) if dies else {}["no such key"]

    if dies:  # These processes are not used again.
        team.SILENCE_SECONDS = 3
    return write(folder, samples(), sharded=True, mode="append", part_size=20_000)


@pytest.mark.parametrize(("culprit", "dies"), [(0, False), (2, False), (2, True)])
def test_when_one_rank_fails_none_hangs_and_nothing_is_published(ranks, tmp_path, culprit, dies):
    pack(tmp_path, numbers(2))
    results = ranks.run(3, one_fails, tmp_path, culprit, dies, may_die=[culprit] if dies else ())
    assert_all_raised([results.pop(culprit)], *((RankDied, "died") if dies else (bw.SchemaError, "no such key")))
    assert_all_raised(results, bw.BatchwireError, f"rank {culprit} {'gave no sign' if dies else 'failed.*such key'}")
    assert (len(list(tmp_path.iterdir())) > 2) == dies
    assert pack(tmp_path, numbers(1), mode="append")[:]["row"].tolist() == [0, 1, 0]
    assert len(list(tmp_path.iterdir())) == 3


def late_beyond_the_groups_timeout(folder):
    group = dist.new_group(timeout=datetime.timedelta(seconds=30))
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1), group)
    time.sleep(own(0, 2))
    return write(folder, numbers(4), group)


def test_a_rank_may_come_to_the_call_later_than_the_groups_timeout(ranks, tmp_path):
    assert ranks.run(2, late_beyond_the_groups_timeout, tmp_path) == [[0, 1, 2, 3]] * 2


def dead_before_the_call(folder):
    dist.barrier()
    return os._exit(1) if dist.get_rank() else write(folder, numbers(4))


def test_a_rank_that_died_before_the_call_is_named(ranks, tmp_path):
    error, _ = ranks.run(2, dead_before_the_call, tmp_path, may_die=[1])
    assert_all_raised([error], RuntimeError, "Rank 1")


def slow_then_dead_after_the_commit(folder):
    def samples():
        time.sleep(own(0, 4))
        yield {"row": dist.get_rank()}

    def publish_and_die(*arguments, publish=LocalDestination.publish):
        publish(*arguments)
        os._exit(1)

    team.SILENCE_SECONDS, LocalDestination.publish = 3, publish_and_die
    return write(folder, samples(), sharded=True)


def test_a_slow_rank_is_waited_for_and_a_death_after_the_commit_undoes_nothing(ranks, tmp_path):
    dead, rows = ranks.run(2, slow_then_dead_after_the_commit, tmp_path, may_die=[0])
    assert isinstance(dead, RankDied)
    assert rows == [0, 1]
