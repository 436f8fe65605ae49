"""The examples that need published models or a cluster."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import transformers
import yaml
from paddle_models import MODELS, assert_close, recorded
from PIL import Image, ImageDraw, ImageFont
from processes import run

from benchmarks.downloads import MODELS as PUBLISHED

EXAMPLES = Path(__file__).parents[2] / "examples"
LINES = ["Kernels for every chip", "Total: 1234.50", "Read without a framework"]


def example(name, *words):
    return run(sys.executable, EXAMPLES / name, *map(str, words)).splitlines()


@pytest.fixture
def picture(tmp_path):
    image = Image.new("RGB", (500, 220), "white")
    ImageDraw.Draw(image).text(
        (20, 20), "\n".join(LINES), "navy", ImageFont.load_default(32), spacing=30
    )
    image.save(tmp_path / "picture.png")
    return tmp_path / "picture.png"


def test_pp_ocr_reads_a_picture(picture, tmp_path):
    (recognizer := tmp_path / "inference.onnx").symlink_to(PUBLISHED["ocr_recognition"]())
    notes = {each.key: each.value for each in onnx.load(recognizer).metadata_props}
    settings = {"PostProcess": {"character_dict": notes["character"].splitlines()}}
    (tmp_path / "inference.yml").write_text(yaml.safe_dump(settings))
    words = "--detector", PUBLISHED["ocr_detection"](), "--recognizer", recognizer
    assert example("read_text.py", picture, *words) == LINES


def test_minilm_finds_a_sentence_without_a_word_in_common():
    best, *others = example("search_sentences.py", "sleeping cat")
    assert "kitten" in best and len(others) == 2


def test_dask_workers_give_what_paddle_gave(tmp_path, rng):
    ((images,), (chances,)), rows = recorded("mobilenet_v3"), rng.integers(0, 2, 23)
    np.save(tmp_path / "in.npy", images[rows])
    files = MODELS / "mobilenet_v3", tmp_path / "in.npy", tmp_path / "out.npy"
    example("dask_batches.py", *files, "--batch", 4)
    assert_close([np.load(tmp_path / "out.npy")], [chances[rows]])


def test_a_users_norm_runs_in_a_language_model(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=50257, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(tmp_path)
    lines = example("own_norm.py", tmp_path)
    assert sum(line.endswith("tokens a second") for line in lines) == 3
    assert lines[-1].startswith("my_norm ran 96 times")
