"""Times the way to a GPU: python benchmarks/transfer.py

Each contender feeds normalised 224x224 batches to the same stand-in for a training step, which reads its loss as a
logging loop does. Contenders take turns, and the median epoch is shown. Without a GPU it says so and ends.
"""

import statistics
import time

import torch
from tensordict import TensorDict

import batchwire as bw
from batchwire import stages as S

SAMPLES, BATCH_SIZE, ROUNDS = 8192, 256, 5


def contenders(pixels):
    def loader(on, device):
        stages = [S.Normalize(0.5, 0.25, keys="image", on=on)]
        data = TensorDict({"image": pixels}, [SAMPLES])
        return bw.Loader(data, BATCH_SIZE, True, stages=stages, device=device, memory_format=torch.channels_last)

    auto, host, plain = loader("auto", "cuda"), loader("host", "cuda"), loader("auto", None)
    stock = torch.utils.data.DataLoader(
        pixels, BATCH_SIZE, True, num_workers=4, pin_memory=True, persistent_workers=True
    )
    resident = auto.peek()["image"]
    return {
        'device="cuda"': lambda: (batch["image"] for batch in auto),
        'device="cuda", on="host"': lambda: (batch["image"] for batch in host),
        'batch.to("cuda") in the loop': lambda: (batch.to("cuda")["image"] for batch in plain),
        "DataLoader, pinned uint8": lambda: (
            (x.cuda(non_blocking=True).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25 for x in stock
        ),
        "the step alone": lambda: (resident for _ in range(SAMPLES // BATCH_SIZE)),
    }


def main():
    if not torch.cuda.is_available():
        print("Skipped: this benchmark needs a CUDA device.")
        return
    epochs = contenders(torch.randint(256, (SAMPLES, 224, 224, 3), dtype=torch.uint8))
    step = torch.nn.Conv2d(3, 64, 7, 2).to("cuda", memory_format=torch.channels_last)
    seconds = {name: [] for name in epochs}
    for _ in range(ROUNDS + 1):
        for name, epoch in epochs.items():
            began = time.perf_counter()
            for images in epoch():
                loss = step(images).square().mean()
                loss.backward()
                loss.item()
            seconds[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    print(torch.cuda.get_device_name())
    for name, median in medians.items():
        print(f"{name:30}{SAMPLES / median:10,.0f} images/s{median / medians['the step alone']:7.2f}x the step's time")


if __name__ == "__main__":
    main()
