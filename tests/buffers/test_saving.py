import io
import json
import multiprocessing
import os
import resource
import signal
import sys
import zipfile

import numpy as np
import pytest
import torch
from lightning.fabric import Fabric
from tensordict import TensorDict

import batchwire as bw
from batchwire.buffers import archive, offline
from tests.buffers.model import STACK, Model, World, assert_same, assert_same_state
from tests.helpers import ROOT

FROZEN = ROOT / "tests" / "frozen" / "replay-1.zip"


def make(steps=0, seed=0, **options):
    replay = bw.ReplayBuffer(20, 2, 2, 0.9, bw.Prioritized(), seed=seed, frame_stack=STACK, **options)
    if steps:
        replay.extend(World(2, seed).run(steps))
        batch = replay.sample(8)
        replay.update_priority(batch["index"], 5 * batch["next", "reward"])
        replay.priority.beta = 0.7
    return replay


def go_on(replay):
    world, batches = World(2, seed=9), []
    for _ in range(12):
        replay.add(world.step())
        batches.append(replay.sample(8))
        replay.update_priority(batches[-1]["index"], batches[-1]["next", "reward"])
    return torch.cat(batches)


def by_file(replay, folder):
    replay.save(folder / "new" / "replay")
    return bw.ReplayBuffer.load(folder / "new" / "replay")


def by_folder(replay, folder):
    replay.save(folder)
    return bw.ReplayBuffer.load(folder, storage=folder)


def by_fabric(replay, folder):
    fabric, fresh = Fabric(accelerator="cpu"), make(3, seed=5)
    fresh.priority.beta = 0.1
    fabric.save(folder / "run.ckpt", {"replay": replay})
    assert "replay" in torch.load(folder / "run.ckpt", weights_only=True)
    fabric.load(folder / "run.ckpt", {"replay": fresh})
    return fresh


@pytest.mark.parametrize("steps", [0, 4, 27])
@pytest.mark.parametrize("restored", [by_file, by_folder, by_fabric])
def test_a_loaded_buffer_continues_bit_for_bit(tmp_path, restored, steps):
    replay = make(steps, seed=3)
    loaded = restored(replay, tmp_path)
    assert_same(go_on(loaded), go_on(replay))


def test_a_state_dict_is_a_copy_and_needs_the_same_options():
    replay, other = make(27), bw.ReplayBuffer(20, 2, 3, 0.9, frame_stack=STACK)
    state = replay.state_dict()
    first = go_on(replay)
    replay.load_state_dict(state)
    assert_same(go_on(replay), first)
    with pytest.raises(bw.PlanError, match=r"n_step=2, not 3; priority=Prioritized\(alpha=0.6, eps=1e-06\), not None"):
        other.load_state_dict(state)
    replay.load_state_dict(state)
    for damaged in ({}, {**state, "sections": {}}, {**state, "sections": {**state["sections"], "ends": torch.ones(1)}}):
        with pytest.raises(bw.FormatError):
            replay.load_state_dict(damaged)
    assert_same(go_on(replay), first)


def test_a_mapped_buffer_loads_mapped_unless_told_otherwise(tmp_path):
    make(5, path=tmp_path).save(tmp_path)
    assert bw.ReplayBuffer.load(tmp_path).state_dict()["mapped"]
    assert not bw.ReplayBuffer.load(tmp_path, storage=None).state_dict()["mapped"]
    assert bw.ReplayBuffer.load(tmp_path, device="meta").sample(1).device.type == "meta"


def frozen_steps():
    t = torch.arange(14).view(2, 7)
    pixels = ((t[..., None] + torch.arange(3))[..., None] * torch.arange(20) % 251).byte()
    following = {"observation": pixels[:, :, 1:], "reward": t[..., None].float(), "done": t[..., None] % 5 == 3}
    return TensorDict({"id": t + 1, "observation": pixels[:, :, :2], "next": following}, [2, 7])


def test_the_frozen_save_loads_and_draws_what_it_always_drew():
    replay, model = bw.ReplayBuffer.load(FROZEN), Model(10, 2, n_step=2, gamma=0.5)
    for step in frozen_steps().unbind(1):
        model.add(step)
    batch = replay.sample(8)
    assert batch["id"].tolist() == [7, 3, 4, 10, 12, 13, 4, 7]
    torch.testing.assert_close(batch["priority_weight"], (3 / batch["id"]) ** 0.5)  # Each priority is the id.
    model.check(replay.sample(50, length=2))
    assert stored_ids(replay) == model.ids


def stored_ids(replay):
    return replay.transitions()[:]["id"].tolist()


def in_a_fork(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()
    return process.exitcode


def test_a_save_killed_at_any_line_leaves_the_old_one_or_the_new_one(tmp_path):
    old, new, target, found = make(4), make(27), tmp_path / "replay", []
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / ".replay.0123456789abcdef.draft").write_text("also mine")

    def save(line, seen):
        def trace(frame, event, _):
            if frame.f_code.co_filename != archive.__file__:
                return None
            seen.setdefault((frame.f_lineno, event))
            if len(seen) == line:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        new.save(target)
        sys.settrace(before)

    old.save(target)
    save(None, lines := {})
    for line in range(1, len(lines) + 1):
        old.save(target)
        assert in_a_fork(lambda line=line: save(line, {})) == -signal.SIGKILL
        loaded = bw.ReplayBuffer.load(target)
        assert_same_state(loaded, old if len(loaded) == len(old) else new)
        found.append(len(loaded))
    assert found == sorted(found)
    assert set(found) == {len(old), len(new)}
    old.save(target)
    kept = {path.name for path in tmp_path.iterdir() if path.stat().st_size}
    assert kept == {"replay", "notes.txt", ".replay.0123456789abcdef.draft"}


def test_a_full_disk_leaves_the_old_save_and_a_working_buffer(tmp_path):
    old, new, target = make(4), make(27), tmp_path / "replay"
    new.save(target)
    size = target.stat().st_size
    old.save(target)

    def fail():
        mapped, steps = make(path=tmp_path), World(2).run(3)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        for room in [*range(0, size, 397), size - 1]:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, size))
            with pytest.raises(OSError, match="too large"):
                new.save(target)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, size))
        with pytest.raises(OSError, match="too large"):
            mapped.extend(steps)
        assert len(mapped) == 0

    assert in_a_fork(fail) == 0
    assert list(tmp_path.iterdir()) == [target]
    assert_same_state(bw.ReplayBuffer.load(target), old)


def test_a_save_replaces_only_a_save_and_spares_one_in_progress(tmp_path, monkeypatch):
    replay, foreign = make(4), tmp_path / "mine.npz"
    np.savez(foreign, x=[1])
    with pytest.raises(FileExistsError, match="is not a saved buffer"):
        replay.save(foreign)
    with pytest.raises(bw.FormatError, match=r"mine.npz.*not a saved replay buffer"):
        bw.ReplayBuffer.load(foreign)
    assert np.load(foreign)["x"] == [1]

    def another_save_comes_between(descriptor):
        monkeypatch.undo()
        make(27).save(tmp_path / "replay")

    monkeypatch.setattr(os, "fsync", another_save_comes_between)
    replay.save(tmp_path / "replay")
    assert_same_state(bw.ReplayBuffer.load(tmp_path / "replay"), replay)


def test_a_signal_handler_can_save_in_the_middle_of_a_call(tmp_path):
    replay = make(4)

    class Interrupted(dict):
        def items(self):
            signal.raise_signal(signal.SIGUSR1)
            return super().items()

    before = signal.signal(signal.SIGUSR1, lambda *_: replay.save(tmp_path))
    try:
        replay.add(Interrupted(World(2).step().to_dict()))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_same_state(bw.ReplayBuffer.load(tmp_path), make(4))
    assert len(replay) == 10


def test_a_flipped_byte_or_a_cut_file_is_refused_or_harmless(tmp_path):
    replay, target = make(27), tmp_path / "replay"
    replay.save(target)
    whole, refused = target.read_bytes(), 0
    for at in [*range(0, len(whole), 41), *range(len(whole) - 150, len(whole))]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :]):
            target.write_bytes(damaged)
            try:
                assert_same_state(bw.ReplayBuffer.load(target), replay)
            except bw.FormatError as error:
                refused += str(target) in str(error)
    assert refused > 2 * len(whole) // 41


def edit_header(change):
    def edit(members):
        header = json.loads(members[archive.HEADER])
        change(header)
        members[archive.HEADER] = json.dumps(header)

    return edit


def overwrite(name, value):
    return lambda members: members.update({name: members[name][: -value.nbytes] + value.tobytes()})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (edit_header(lambda header: header.update(version=2)), "version 2 .* Upgrade batchwire"),
        (edit_header(lambda header: header["ring"].update(counts=[27, -1])), "a count of steps"),
        (edit_header(lambda header: header["ring"].update(counts=[27])), "count of steps for each"),
        (edit_header(lambda header: header["ring"].update(counts=[27, 3])), '"rows" is not the size'),
        (edit_header(lambda header: header["ring"]["pools"][0].__setitem__(1, 7)), "frames do not fit"),
        (edit_header(lambda header: header["ring"]["pools"][0].__setitem__(2, 10**12)), "is not the size"),
        (overwrite("links-0", np.int32(10**6)), "a frame that was not saved"),
        (overwrite("links-0", np.int32(-1)), "a frame that was not saved"),
        (overwrite("priorities", np.float64("nan")), "priority that is negative or not finite"),
        (lambda members: members.pop("ends"), "damaged"),
    ],
)
def test_a_newer_or_inconsistent_save_is_refused(tmp_path, edit, message):
    target = tmp_path / "replay"
    make(27).save(target)
    with zipfile.ZipFile(io.BytesIO(target.read_bytes())) as saved, zipfile.ZipFile(target, "w") as edited:
        members = {name: saved.read(name) for name in saved.namelist()}
        edit(members)
        for name, content in members.items():
            edited.writestr(name, content)
    with pytest.raises(bw.FormatError, match=message):
        bw.ReplayBuffer.load(target)


@pytest.mark.parametrize("num_envs", [1, 3, 4])
def test_a_buffer_exports_to_a_dataset_and_fills_from_one(tmp_path, monkeypatch, num_envs):
    monkeypatch.setattr(offline, "_PIECE_BYTES", 3000)
    world, replay, model = World(3, end=0.05), bw.ReplayBuffer(30, 3, 3, frame_stack=STACK), Model(30, 3, 3)
    for t in range(14):
        mask = np.array([True, t % 2 == 0, True])
        step = world.step(mask)
        for buffer in (replay, model):
            buffer.add(step, mask)
            buffer.cut(np.array([t == 8, False, False]))
    dataset = bw.write(tmp_path / "data", replay.transitions(), progress=False)
    assert dataset[:]["id"].tolist() == model.ids
    assert_same(dataset[:], bw.open(replay.transitions())[:])

    filled, live_step = (
        bw.ReplayBuffer(48, num_envs, 3, compact=True),
        World(num_envs, end=0).step().set("id", -torch.ones(num_envs).long()),
    )
    filled.add(live_step)
    filled.extend(dataset)
    filled.add(live_step)
    assert [first for first in stored_ids(filled) if first > 0] == model.ids
    model.last |= {model.ids[27 * share // num_envs - 1] for share in range(1, num_envs)}
    batch = filled.sample(400)
    model.check(batch[batch["id"] > 0])
    assert batch["steps_to_next_obs"][batch["id"] < 0].unique().tolist() == [1]


def test_an_export_refuses_a_transition_that_was_overwritten():
    replay = make(27)
    transitions = replay.transitions()
    newest = transitions[-1]
    replay.add(World(2).step())
    assert_same(transitions[-1], newest)
    with pytest.raises(bw.PlanError, match="overwritten"):
        transitions[0]
    with pytest.raises(IndexError):
        transitions[20]
