"""Plans the stages that pick a clip from a video."""

import torch

from batchwire.fields.video import VIDEO
from batchwire.loading.planning.key_plan import KeyPlan
from batchwire.loading.planning.picture_plan import PicturePlan
from batchwire.loading.planning.planner import Planner, add_to_plan
from batchwire.loading.planning.scope import Scope
from batchwire.loading.steps.base import Placed
from batchwire.loading.steps.clips import MarkPads, PickFrames
from batchwire.schema import Key, Schema, Spec, clash, key_name, pad_key
from batchwire.stages.clips import FrameChoice


@add_to_plan.register
def _add_frame_choice(stage: FrameChoice, placed: Placed[FrameChoice], scope: Scope, planner: Planner) -> None:
    """A video's plan has no steps of its own, so these can go straight into the planner's."""
    placed.check_unconditional()
    for key in _videos(placed, scope):
        whole_key, clip = scope.plans[key].key, Spec("image", torch.uint8, (stage.count, 3, None, None))
        planner.steps.append(PickFrames(whole_key, placed, clip))
        if stage.pads:
            marks, pads = pad_key(key), Spec("array", torch.bool, (stage.count,))
            if clash(marks, scope.plans):
                raise placed.refusal(f"is needed for the pads of {key_name(key)}. Leave it out with keys=", marks)
            scope.plans[marks] = KeyPlan(scope.prefix + marks, pads)
            planner.steps.append(MarkPads(scope.prefix + marks, whole_key, placed.label, pads))
        source = planner.source
        if planner.trusts_sizes and len(source) and source.specs.get(whole_key) == VIDEO:
            with source.naming(0):
                clip = clip.sized(source.read_one(0, [whole_key])[whole_key].table[0].index.size)
        scope.plans[key] = PicturePlan(whole_key, clip)
        scope.plans[key].last_stage = placed.label


def _videos(placed: Placed[FrameChoice], scope: Scope) -> list[Key]:
    specs = scope.specs
    keys = [key for key in scope.named_keys(placed) if placed.stage.keys is not None or specs[key] == VIDEO]
    if not keys:
        raise placed.refusal(
            f"there is no video key in {Schema(specs)}. Declare paths or bytes as one, with batchwire.open(..., "
            "fields={key: fields.Video()}). If each row is one frame, make clips with Dataset.windows"
        )
    for key in keys:
        if specs[key] != VIDEO:
            raise placed.refusal(f"is {specs[key]}, but this stage is for keys that are fields.Video()", key)
    return keys
