"""Packs a folder of images, with a subfolder for each class, then trains or evaluates a timm model on it.

    python examples/supervised/image_folder.py pack imagenet/train packed/train
    python examples/supervised/image_folder.py pack imagenet/val packed/val
    python examples/supervised/image_folder.py train packed/train --val packed/val --checkpoint run.ckpt
    python examples/supervised/image_folder.py evaluate packed/val --checkpoint run.ckpt
    python examples/supervised/image_folder.py evaluate packed/val        # the model's published weights

`pack` keeps each file as it is. With `--max-side 500 --quality 90` it re-encodes them, which loses a little detail and
loads faster. Training goes on from the checkpoint if there is one.
"""

import argparse
from pathlib import Path

import timm
import torch
from tqdm import tqdm

import batchwire as bw
from batchwire import stages as S
from batchwire.integrations.lightning import Fabric


def loader_for(fabric, model, data, args, training):
    config = timm.data.resolve_model_data_config(model)
    crop = [S.CenterCrop(args.size, resize=round(args.size * 256 / 224))]
    if training:
        crop = [S.RandomResizedCrop(args.size), S.RandomHorizontalFlip()]
    loader = bw.Loader(
        data,
        args.batch_size,
        shuffle=training,
        drop_last=training,
        stages=[*crop, S.Normalize(config["mean"], config["std"])],
        device=fabric.device,
        memory_format=torch.channels_last,
    )
    return fabric.setup_dataloaders(loader)


@torch.no_grad()
def evaluate(fabric, model, loader, output_of_label):
    model.eval()
    results = []
    for batch in tqdm(loader, desc="Evaluating", disable=not fabric.is_global_zero):
        results.append(model(batch["image"]).argmax(1) == output_of_label.to(fabric.device)[batch["label"]])
    correct = bw.td_all_gather(torch.cat(results), mode="cat")
    fabric.print(f"Top-1: {int(correct.sum())} of {len(correct)} ({correct.double().mean():.2%})")


def train(fabric, data, args):
    val = bw.open(args.val, classes=data.classes) if args.val else None  # Its labels then mean the same classes.
    network = timm.create_model(args.model, num_classes=len(data.classes)).to(memory_format=torch.channels_last)
    loader = loader_for(fabric, network, data, args, training=True)
    val_loader = val and loader_for(fabric, network, val, args, training=False)
    if not len(loader):
        raise SystemExit(f"{len(data)} images do not fill one batch on each rank; lower --batch-size")
    rate = 0.1 * args.batch_size * fabric.world_size / 256
    optimizer = torch.optim.SGD(network.parameters(), rate, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
    model, optimizer = fabric.setup(network, optimizer)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    state |= {"classes": data.classes, "epochs": 0}
    if args.checkpoint and args.checkpoint.exists():
        fabric.load(args.checkpoint, state)
    while state["epochs"] < args.epochs:
        model.train()
        for batch in tqdm(loader, desc=f"Epoch {state['epochs']}", disable=not fabric.is_global_zero):
            optimizer.zero_grad()
            fabric.backward(torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"]))
            optimizer.step()
            schedule.step()
        state["epochs"] += 1
        if args.checkpoint:
            fabric.save(args.checkpoint, state)
        if val_loader:
            evaluate(fabric, model, val_loader, torch.arange(len(data.classes)))


def evaluate_saved(fabric, data, args):
    if args.checkpoint:
        saved = fabric.load(args.checkpoint)
        network = timm.create_model(args.model, num_classes=len(saved["classes"]))
        network.load_state_dict(saved["model"])
        outputs = saved["classes"]
    else:
        network = timm.create_model(args.model, pretrained=True)
        # ImageNet's class folders are named by WordNet id, or by index.
        numbered = all(name.isdigit() for name in data.classes)
        outputs = list(range(network.num_classes)) if numbered else timm.data.ImageNetInfo().label_names()
    names = [int(name) if isinstance(outputs[0], int) else name for name in data.classes]
    if unknown := [name for name in names if name not in outputs]:
        raise SystemExit(f"the model has no output for the class {unknown[0]!r}")
    loader = loader_for(fabric, network, data, args, training=False)
    evaluate(fabric, fabric.setup(network), loader, torch.tensor([outputs.index(name) for name in names]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    pack = commands.add_parser("pack", help="store an image folder in a few large files")
    pack.add_argument("folder")
    pack.add_argument("destination")
    pack.add_argument("--max-side", type=int, help="shrink larger images to this size, such as 500")
    pack.add_argument("--quality", type=int, help="re-encode at this JPEG quality; by default files are kept")
    for name in ("train", "evaluate"):
        command = commands.add_parser(name)
        command.add_argument("data", help="a packed dataset, or an image folder")
        command.add_argument("--model", default="resnet18.a1_in1k")
        command.add_argument("--checkpoint", type=Path)
        command.add_argument("--size", type=int, default=224)
        command.add_argument("--batch-size", type=int, default=64, help="on each rank")
        command.add_argument("--devices", default="auto")
        command.add_argument("--precision", default="32-true")
        if name == "train":
            command.add_argument("--val")
            command.add_argument("--epochs", type=int, default=90)
    args = parser.parse_args()
    if args.command == "pack":
        field = bw.fields.Image(max_side=args.max_side, quality=args.quality)
        print(bw.write(args.destination, bw.open(args.folder), fields={"image": field}))
        return
    fabric = Fabric(devices=args.devices, precision=args.precision)
    fabric.launch()
    (train if args.command == "train" else evaluate_saved)(fabric, bw.open(args.data), args)


if __name__ == "__main__":
    main()
