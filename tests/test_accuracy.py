import pytest
import timm
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import batchwire as bw
from batchwire import stages as S
from tests.helpers import MEAN, STD, pack

pytestmark = pytest.mark.slow


def test_a_real_model_scores_packed_photos_as_it_scores_torchvisions(public_data, tmp_path):
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except OSError as error:
        pytest.skip(f"needs timm/resnet18.a1_in1k: {error}")
    ds = pack(tmp_path, public_data / "photos", {"image": bw.fields.Image(max_side=500, quality=90)})
    imagenet_class = torch.tensor([int(name) for name in ds.classes])

    @torch.no_grad()
    def score(batches):
        return sum(int((model(images).argmax(1) == imagenet_class[labels]).sum()) for images, labels in batches)

    ours = bw.Loader(ds, 50, stages=[S.CenterCrop(224, resize=256), S.Normalize(MEAN, STD)])
    steps = [
        v2.Resize(256),
        v2.CenterCrop(224),
        v2.ToImage(),
        v2.ToDtype(torch.float32, True),
        v2.Normalize(MEAN, STD),
    ]
    theirs = torch.utils.data.DataLoader(ImageFolder(public_data / "photos", v2.Compose(steps)), 50)
    scores = score(batch.values() for batch in ours), score(theirs)
    print("batchwire, torchvision:", scores)
    assert scores[1] > 150
    assert abs(scores[0] - scores[1]) <= 4
