import itertools
import pickle

import pytest

import batchwire as bw
from batchwire import stages as S
from tests.helpers import numbers, training_stages


def test_stats_name_each_step_of_the_latest_loop(tiled):
    loader = bw.Loader(tiled, 4, stages=[*training_stages(), S.MixUp(num_classes=10)], dtype={"label": "float16"})
    assert "No loop" in str(loader.stats())
    list(loader), list(loader), loader.peek()
    stats = loader.stats()
    assert stats.samples == 10
    assert list(stats.steps) == [
        "decode images",
        'read "image", "label"',
        '"image": RandomResizedCrop + RandomHorizontalFlip + RandomTranslate + Cutout + Normalize',
        '"label": one-hot',
        '"label": copy',
        '"label": dtype=float16',
        '"image", "label": MixUp',
    ]
    assert all(name in str(stats) for name in [*stats.steps, "10 samples", "waited"])
    assert pickle.loads(pickle.dumps(loader)).stats().samples == 0


def test_time_goes_to_the_step_or_the_loop_that_took_it(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def slow(sample, rng):
        now[0] += 1
        return sample

    loader = bw.Loader(numbers(64), 32, stages=[S.PerSample(slow)], num_workers=0)
    for _ in itertools.islice(loader, 2):
        now[0] += 100
    stats = loader.stats()
    assert (stats.elapsed, stats.waited, stats.steps["PerSample(slow)"]) == pytest.approx((164, 64, 64))
    assert sum(stats.steps.values()) == 64
