"""The error of quantised, pretrained models on unseen inputs, against ONNX Runtime's quantiser.

Both get the same file and samples. The peer has its best of three calibrations, and weights in
uint8, whose products do not saturate on any processor.
"""

import logging
import os
import pydoc_data.topics
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import skimage.data
from huggingface_hub import hf_hub_download
from onnxruntime import quantization as peer
from PIL import Image

import opreg
from benchmarks.harness import Row
from examples.resnet import preprocess

Feeds = list[dict[str, np.ndarray]]

CALIBRATION = ("rocket", "immunohistochemistry", "hubble_deep_field", "camera", "coins", "brick")
UNSEEN = ("chelsea", "coffee", "astronaut", "retina", "grass", "page")
TIMM = {
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
}
MINILM = "Xenova/all-MiniLM-L6-v2"
TOKENS = 48


class Reader(peer.CalibrationDataReader):
    def __init__(self, feeds: Feeds) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def photographs(names: tuple[str, ...]) -> Feeds:
    return [{"x": preprocess(Image.fromarray(getattr(skimage.data, name)()))} for name in names]


def passages() -> Feeds:
    """Of the reference manual that comes with Python."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.no_padding()
    texts = [text for each in pydoc_data.topics.topics.values() for text in each.split("\n\n")]
    prose = [text for text in texts if len(text.split()) > TOKENS and not text.startswith(" ")]
    encoded = (np.int64([each.ids]) for each in tokenizer.encode_batch(prose[:256:4]))
    return [
        {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        for ids in encoded
    ]


def exported(name: str, folder: Path) -> Path:
    import timm
    import torch

    model, path = timm.create_model(name, pretrained=True).eval(), folder / "float.onnx"
    torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), path, dynamo=False, input_names=["x"])
    return path


def outputs(path: Path, feeds: Feeds) -> np.ndarray:
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def theirs(path: Path, mode: str, samples: Feeds, folder: Path) -> Iterator[Path]:
    prepared, out = folder / "prepared.onnx", folder / "theirs.onnx"
    proto = onnx.load(path)
    if proto.opset_import[0].version < 13:  # which has no scales for each channel
        proto = onnx.version_converter.convert_version(proto, 13)
    peer.quant_pre_process(proto, prepared, skip_symbolic_shape=True)
    form = {"per_channel": True, "weight_type": peer.QuantType.QUInt8}
    if mode == "dynamic":
        peer.quantize_dynamic(prepared, out, **form)
        yield out
        return
    # Its default also quantises the norms and masks of a transformer, which ruins it.
    kinds = None if "x" in samples[0] else ["MatMul"]
    form |= {"activation_type": peer.QuantType.QUInt8, "op_types_to_quantize": kinds}
    for method in ("MinMax", "Percentile", "Entropy"):
        calibration = peer.CalibrationMethod[method]
        peer.quantize_static(prepared, out, Reader(samples), calibrate_method=calibration, **form)
        yield out


def compared(case: str, path: Path, mode: str, samples: Feeds, unseen: Feeds, folder: Path) -> Row:
    want = outputs(path, unseen)

    def error(got: np.ndarray) -> float:
        return 100 * float(np.linalg.norm(got - want) / np.linalg.norm(want))

    quantized = opreg.quantize(opreg.load(path), samples, mode=mode)
    ours = error(np.concatenate([quantized(**feed)[0].numpy() for feed in unseen]))
    quantized.save(saved := folder / "ours.onnx")
    if not 0.8 < (written := error(outputs(saved, unseen))) / ours < 1.25:
        raise AssertionError(f"{case} is off by {ours:.2f}%, but its file by {written:.2f}%")
    best = min(error(outputs(each, unseen)) for each in theirs(path, mode, samples, folder))
    return Row(f"{case}, {mode}: error", "ONNX Runtime", ours, best, 1.0, "%")


def measure() -> Iterator[Row]:
    """The variable MODELS may hold a regular expression for some of them."""
    logging.disable(logging.WARNING)
    is_chosen = re.compile(os.environ.get("MODELS", "")).search
    with tempfile.TemporaryDirectory() as name:
        folder, images = Path(name), (photographs(CALIBRATION), photographs(UNSEEN))
        for case in filter(is_chosen, TIMM):
            yield compared(case, exported(TIMM[case], folder), "static", *images, folder)
        for mode in ("static", "dynamic") if is_chosen("MiniLM") else ():
            path, texts = Path(hf_hub_download(MINILM, "onnx/model.onnx")), passages()
            yield compared("MiniLM", path, mode, texts[:32], texts[32:], folder)
