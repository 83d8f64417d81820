import pytest
import torch

from tests.ffcv.pipelines import PIPELINES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", PIPELINES)
def test_every_order_gives_on_a_gpu_what_it_gives_on_the_cpu(files, name):
    expected = list(next(PIPELINES[name](files[name])))
    for loader in PIPELINES[name](files[name], "cuda"):
        for batch, wanted in zip(loader, expected, strict=True):
            images, labels = batch.values()
            assert (images.device.type, labels.device.type) == ("cuda", "cuda")
            assert images.is_contiguous(memory_format=torch.channels_last)
            torch.testing.assert_close(batch.cpu().to_dict(), wanted.to_dict())
