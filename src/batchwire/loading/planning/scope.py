"""The keys that a list of stages sees, and which of them a stage applies to."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence

from batchwire.errors import PlanError
from batchwire.fields.meaning import FRAMES, lies_on_pixels
from batchwire.fields.table import field_of, layout_of
from batchwire.fields.video import VIDEO
from batchwire.loading.planning.key_plan import FollowerPlan, KeyPlan
from batchwire.loading.planning.picture_plan import PicturePlan
from batchwire.loading.steps.base import Placed, Step
from batchwire.schema import Key, Schema, Spec, is_under, key_name, key_names, quote, shared_depth
from batchwire.stages.base import Stage
from batchwire.stages.images import is_clip, is_image, is_video


def plan_key(key: Key, stored: Spec, decoded: bool = False) -> KeyPlan:
    """Starts the plan that suits a key. `decoded` says that a picture's pixels are raw already."""
    if layout_of(stored).has_size:
        return PicturePlan(key, stored, decoded)
    return FollowerPlan(key, stored) if field_of(stored).follows_image else KeyPlan(key, stored)


@contextlib.contextmanager
def about(stage: str, key: Key | None = None) -> Iterator[None]:
    """Tells a `PlanError` from inside the block which stage and key it is about."""
    try:
        yield
    except PlanError as error:
        raise error.at(stage=stage, key=key) from None


def expand(keys: Sequence[Key], known: Collection[Key], argument: str) -> list[Key]:
    """The known leaves at or under the keys that an argument names."""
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


def leaders_first(plans: Iterable[KeyPlan]) -> list[KeyPlan]:
    """An image's steps run before those of the keys that follow it, which need its sizes."""
    return sorted(plans, key=lambda plan: (plan.runs_last, field_of(plan.spec).follows_image))


class Scope:
    """The plans of the keys that a list of stages sees: all of a sample's, or those of one view of a `Views`.

    In a view, the keys of `plans` leave out the `prefix` that each plan's `key` starts with. `outside` are the plans
    that `Views` could not take along, although nothing said to leave them alone.
    """

    def __init__(self, plans: dict[Key, KeyPlan], prefix: Key = (), outside: Sequence[KeyPlan] = ()) -> None:
        self.plans, self.prefix, self._outside = plans, prefix, outside
        self.outer: dict[Key, KeyPlan] = {}
        """In a view, the plans of the keys that `Views` did not take along."""
        self.knows_keys = True
        """Whether `plans` say what a batch holds. After a user's function of the whole batch they need not."""
        self.takes_videos = False
        """Whether a stage without `keys=` takes torchvision's videos for clips. It does so anyway beside a clip."""
        self.added: set[Key] = set()
        """The whole keys that a user's function has added."""

    @property
    def specs(self) -> dict[Key, Spec]:
        return {key: plan.spec for key, plan in self.plans.items()}

    @property
    def videos(self) -> list[Key]:
        """The keys of torchvision's videos, and of a replay buffer's frames, that are still plain arrays."""
        return [key for key, plan in self.plans.items() if is_video(plan.unconverted)]

    def named_keys(self, placed: Placed[Stage]) -> list[Key]:
        """The leaves that a stage's `keys=` names, or without that argument all of them."""
        with about(placed.label):
            return list(self.plans) if placed.stage.keys is None else expand(placed.stage.keys, self.plans, "keys=")

    def targets(self, placed: Placed[Stage], as_images: bool, with_followers: bool = False) -> list[Key]:
        """The keys that a stage applies to: those that its `keys=` names, or else every image.

        Args:
            as_images: Whether the stage needs images. Plain arrays that it names are then images from here on.
            with_followers: Whether it also applies to the keys that follow an image, such as masks and boxes.
        """
        named = placed.stage.keys
        has_frames = any(is_clip(spec) or spec.meaning == FRAMES for spec in self.specs.values())
        if named is None and (self.takes_videos or has_frames):
            self.plans |= {key: PicturePlan.of_array(self.plans[key]) for key in self.videos}
        specs = self.specs
        if named is None:
            self._check_has_image(placed)
            keys = [
                key
                for key, spec in specs.items()
                if is_image(spec) or (with_followers and field_of(spec).follows_image)
            ]
        else:
            keys = self.named_keys(placed)
            if as_images:
                keys = [key for key in keys if with_followers or key in named or not field_of(specs[key]).follows_image]
                for key in keys:
                    with about(placed.label, self.prefix + key):
                        self._take_for_image(key, with_followers)
        for key in keys:
            self.plans[key].last_stage = placed.label
        return keys

    def batch_targets(self, placed: Placed[Stage], as_images: bool) -> Sequence[Key]:
        """The keys that a step on whole batches applies to. Once the keys are unknown, `keys=` is taken on trust."""
        named = placed.stage.keys
        if self.knows_keys or not named:
            return self.targets(placed, as_images)
        for key in named:
            if as_images and key in self.plans and not is_image(self.plans[key].spec):
                raise placed.refusal(f"{key_name(key)} was no image before PerBatch. Move this stage before that")
        return named

    def _check_has_image(self, placed: Placed[Stage]) -> None:
        specs = self.specs
        if any(map(is_image, specs.values())):
            return
        for key, spec in specs.items():
            if spec == VIDEO:
                raise placed.refusal("is a whole video. Put RandomClip or UniformTemporalSubsample first", key)
        raise placed.refusal(
            f"there is no image key in {Schema(specs)}. Declare paths, bytes or uint8 arrays as one, with "
            "batchwire.open(..., fields={key: fields.Image()}). Floats cannot be one, so drop any ToTensor. "
            "Name a clip with keys=. Convert takes any array that is named so"
        )

    def _take_for_image(self, key: Key, with_followers: bool) -> None:
        spec = self.plans[key].spec
        if field_of(spec).follows_image and not with_followers:
            raise PlanError(f"is {spec}, but this stage is for images")
        if not (is_image(spec) or field_of(spec).follows_image):
            self.plans[key] = PicturePlan.of_array(self.plans[key])

    def left_behind(self, stage: Stage, targets: Sequence[Key]) -> list[KeyPlan]:
        """The plans of keys that lie on an image's pixels, but would stay as they are if the stage moved its targets.

        `keys=` is the user's word that the rest should stay, unless it names a plain array, which has to be named.
        """
        named = [self.plans[key] for key in targets if key in self.plans]
        names_an_array = any(
            plan.was_array or (layout_of(plan.spec).is_fixed and plan.spec.meaning is None) for plan in named
        )
        if stage.keys is not None and not names_an_array:
            return []
        others = [*(plan for key, plan in self.plans.items() if key not in targets), *self._outside]
        return [plan for plan in others if lies_on_pixels(plan.spec)]

    def check_nothing_stays(self, placed: Placed[Stage], targets: Sequence[Key], moves: bool) -> None:
        """Refuses a stage that leaves a key behind. `moves` is false for one that mixes pixels where they are."""
        stranded = self.left_behind(placed.stage, targets)
        if not stranded:
            return
        key, problem = stranded[0].key, f"is {quote(stranded[0].spec.meaning)}, which this stage would leave behind"
        if key in self.added:
            raise placed.refusal(
                f'{problem}. Say what it is in kinds= of the PerSample that adds it: "array" to keep it as it is, or '
                'such a kind as "image", "mask", "boxes" or "keypoints" if it is one and should go along',
                key,
            )
        if placed.stage.keys is not None:
            fix = "If it should stay as it is, make it a plain tensor, with as_subclass(torch.Tensor)"
        else:
            fix = "If it should stay as it is, name the images in this stage's keys="
            fix += ". To move it, use torchvision's transform in a PerSample instead" if moves else ""
        raise placed.refusal(f"{problem}. If it is not needed, leave it out with the loader's keys=. {fix}", key)

    def leader(self, follower: Key, targets: Iterable[Key]) -> Key | None:
        """The image among `targets` that a key follows: the nearest in the tree of keys. Clips lose a tie."""
        images = [key for key in targets if is_image(self.plans[key].spec)]
        images.sort(key=lambda key: is_clip(self.plans[key].spec))
        return max(images, key=lambda image: shared_depth(image, follower), default=None)

    def canvas(self, key: Key) -> Key | None:
        """The key whose last two sides are the height and width that a key's coordinates count in."""
        grids = (other for other, plan in self.plans.items() if plan.spec.meaning in ("image", "video"))
        nearest = max(grids, key=lambda other: shared_depth(other, key), default=None)
        return self.leader(key, self.plans) or nearest

    def settle(self, placed: Placed[Stage]) -> list[Step]:
        """Hands over the steps of all keys, for a stage that needs their values as they are at this point."""
        steps = []
        for plan in leaders_first(self.plans.values()):
            with about(placed.label, plan.key):
                steps += plan.settle()
        return steps
