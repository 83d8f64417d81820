import batchwire as bw
from batchwire import ffcv
from batchwire.ffcv import transforms
from batchwire.integrations import accelerate, gymnasium, lightning


def test_the_public_names_are_these_and_all_load():
    public = {
        bw: "BatchwireError FormatError Loader MismatchError PlanError Prioritized ReplayBuffer RolloutBuffer "
        "SchemaError StageError apply fields gae move open preview "
        "stages td_all_gather td_all_reduce td_all_to_all td_broadcast td_gather td_reduce td_reduce_scatter "
        "td_scatter verify write",
        bw.fields: "Array Boxes Bytes Image Json Mask Ragged Text",
        bw.stages: "CenterCrop ColorJitter Convert CutMix Cutout GaussianBlur Grayscale Kernel MixUp Normalize Pad "
        "PerBatch PerSample RandAugment RandomAffine RandomApply RandomChoice RandomCrop RandomErasing "
        "RandomGrayscale RandomHorizontalFlip RandomResizedCrop RandomRotation RandomSolarize RandomTranslate "
        "RandomVerticalFlip Resize TrivialAugmentWide Views",
        ffcv: "DatasetWriter Loader",
        ffcv.loader: "Loader OrderOption",
        ffcv.fields: "BytesField Field FloatField IntField JSONField NDArrayField RGBImageField TorchTensorField",
        ffcv.fields.decoders: "BytesDecoder CenterCropRGBImageDecoder FloatDecoder IntDecoder NDArrayDecoder "
        "RandomResizedCropRGBImageDecoder SimpleRGBImageDecoder",
        transforms: "Convert Cutout ImageMixup LabelMixup MixupToOneHot ModuleWrapper NormalizeImage Poison "
        "RandomBrightness RandomContrast RandomHorizontalFlip RandomResizedCrop RandomSaturation RandomTranslate "
        "ReplaceLabel Squeeze ToDevice ToTensor ToTorchImage View",
        lightning: "ExactResume Fabric precision_plugin",
        accelerate: "prepare",
        gymnasium: "Stepper",
    }
    for module, names in public.items():
        assert module.__all__ == names.split()
        assert all(getattr(module, name).__doc__ for name in module.__all__)
