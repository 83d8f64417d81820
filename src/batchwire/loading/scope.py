"""The keys that a list of stages sees, and which of them a stage applies to."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence

from batchwire.errors import PlanError
from batchwire.loading.picture_track import PictureTrack
from batchwire.loading.steps.base import Step
from batchwire.loading.track import Track
from batchwire.schema import Key, Schema, is_under, key_name, key_names, shared_depth
from batchwire.stages.base import Stage

FOLLOWERS = ("mask", "boxes")


@contextlib.contextmanager
def about(label: str, key: Key) -> Iterator[None]:
    """Completes an error that reads on from a key's name."""
    try:
        yield
    except PlanError as error:
        raise PlanError(f"{label}: {key_name(key)} {error}") from None


def expand(keys: Sequence[Key], known: Collection[Key], argument: str) -> list[Key]:
    """The leaves at or under the given keys."""
    if not keys:
        raise PlanError(f"{argument} is empty. Name a key, or leave it out")
    leaves: list[Key] = []
    for key in keys:
        under = [leaf for leaf in known if is_under(leaf, key)]
        if not under:
            hint = " (A tuple is one nested key; a list is several keys.)" if len(key) > 1 else ""
            raise PlanError(f"{argument} names the unknown key {key_name(key)}. The keys are {key_names(known)}.{hint}")
        leaves += under
    return list(dict.fromkeys(leaves))


def leaders_first(tracks: Iterable[Track]) -> list[Track]:
    return sorted(tracks, key=lambda track: track.spec.kind in FOLLOWERS)


class Scope:
    """Inside `Views`, the keys of `tracks` leave out `prefix`, which the tracks' own keys start with."""

    def __init__(self, tracks: dict[Key, Track], prefix: Key = ()) -> None:
        self.tracks, self.prefix = tracks, prefix

    @property
    def schema(self) -> Schema:
        return Schema({key: track.spec for key, track in self.tracks.items()})

    def targets(self, stage: Stage, label: str) -> list[Key]:
        """Plain arrays among them become images, if the stage needs that."""
        if stage.keys is None:
            if not any(track.spec.kind == "image" for track in self.tracks.values()):
                raise PlanError(
                    f"{label}: there is no image key in {self.schema}. Name the array to apply it to with keys="
                )
            kinds = ("image", *FOLLOWERS) if stage.moves else ("image",)
            keys = [key for key, track in self.tracks.items() if track.spec.kind in kinds]
        else:
            keys = expand(stage.keys, self.tracks, f"{label}: keys=")
            keys = [key for key in keys if not stage.images_only or self._suits(stage, label, key)]
        for key in keys:
            self.tracks[key].last_stage = label
        return keys

    def _suits(self, stage: Stage, label: str, key: Key) -> bool:
        track = self.tracks[key]
        with about(label, track.key):
            if track.spec.kind in FOLLOWERS:
                if not stage.moves and key in (stage.keys or ()):
                    raise PlanError(f"is {track.spec}, but this stage is for images")
                return stage.moves
            if track.spec.kind != "image":
                self.tracks[key] = PictureTrack.of_array(track)
        return True

    def leader(self, follower: Key, targets: Sequence[Key]) -> Key | None:
        """The image that is nearest in the tree of keys, and the first of those."""
        images = (key for key in targets if self.tracks[key].spec.kind == "image")
        return max(images, key=lambda image: shared_depth(image, follower), default=None)

    def settle(self, label: str) -> list[Step]:
        steps = []
        for track in leaders_first(self.tracks.values()):
            with about(label, track.key):
                steps += track.settle()
        return steps
