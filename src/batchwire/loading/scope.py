"""The keys that a list of stages sees, and which of them a stage applies to."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence

from batchwire.data.kinds.meaning import lies_on_pixels
from batchwire.errors import PlanError
from batchwire.loading.picture_track import PictureTrack
from batchwire.loading.steps.base import Step
from batchwire.loading.track import Track
from batchwire.schema import Key, Schema, is_under, key_name, key_names, quote, shared_depth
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


def _is_plain_array(track: Track) -> bool:
    return track.spec.kind == "array" and track.spec.meaning is None


def leaders_first(tracks: Iterable[Track]) -> list[Track]:
    return sorted(tracks, key=lambda track: track.spec.kind in FOLLOWERS)


class Scope:
    """Inside `Views`, the keys of `tracks` leave out `prefix`, which the tracks' own keys start with.

    `outside` are the tracks that `Views` could not take along, although nothing said to leave them alone.
    """

    def __init__(self, tracks: dict[Key, Track], prefix: Key = (), outside: Sequence[Track] = ()) -> None:
        self.tracks, self.prefix, self._outside = tracks, prefix, outside
        self.made: set[Key] = set()
        """The whole keys of the tracks that a `PerSample` added."""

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
                self.tracks[key].was_array = True
        return True

    def left_behind(self, stage: Stage, targets: Sequence[Key]) -> list[Track]:
        """The tracks that lie on an image's pixels, but would stay as they are if the stage moved its targets.

        `keys=` is the user's word that the rest should stay, unless it names a plain array, which has to be named.
        """
        named = [self.tracks[key] for key in targets if key in self.tracks]
        if stage.keys is not None and not any(track.was_array or _is_plain_array(track) for track in named):
            return []
        others = [*(track for key, track in self.tracks.items() if key not in targets), *self._outside]
        return [track for track in others if lies_on_pixels(track.spec)]

    def check_nothing_stays(self, stage: Stage, label: str, targets: Sequence[Key]) -> None:
        stranded = self.left_behind(stage, targets)
        if not stranded:
            return
        key, meaning = stranded[0].key, stranded[0].spec.meaning
        problem = f"{label}: {key_name(key)} is {quote(meaning)}, which this stage would leave behind"
        if key in self.made:
            raise PlanError(
                f'{problem}. Say what it is in kinds= of the PerSample that adds it: "array" to keep it as it is, or '
                '"image", "mask" or "boxes" if it is one and should go along'
            )
        if stage.keys is not None:
            fix = "If it should stay as it is, make it a plain tensor, with as_subclass(torch.Tensor)"
        else:
            fix = "If it should stay as it is, name the images in this stage's keys="
            fix += ". To move it, use torchvision's transform in a PerSample instead" * stage.moves
        raise PlanError(f"{problem}. If it is not needed, leave it out with the loader's keys=. {fix}")

    def leader(self, follower: Key, targets: Sequence[Key]) -> Key | None:
        """The image that is nearest in the tree of keys, and the first of those."""
        images = (key for key in targets if self.tracks[key].spec.kind == "image")
        return max(images, key=lambda image: shared_depth(image, follower), default=None)

    def canvas(self, key: Key) -> Key | None:
        """The key whose last two sides are the height and width that a key's coordinates count in."""
        grids = (other for other, track in self.tracks.items() if track.spec.meaning in ("image", "video"))
        nearest = max(grids, key=lambda other: shared_depth(other, key), default=None)
        return self.leader(key, list(self.tracks)) or nearest

    def settle(self, label: str) -> list[Step]:
        steps = []
        for track in leaders_first(self.tracks.values()):
            with about(label, track.key):
                steps += track.settle()
        return steps
