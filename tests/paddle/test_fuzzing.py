"""A damaged file runs, or raises one of our errors. FUZZ_ROUNDS=5000 looks further."""

import json
import os
import random
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from paddle_models import MODELS

import opreg
from opreg.paddle.lowerings import control
from opreg.paddle.messages import parse

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "25"))
NUMBERS = [0, 1, -1, 2, 3, -7, 64, 2**31 - 1, -(2**31)]
ODDITIES = [*NUMBERS, 2**63, 0.5, 1e300, None, True, "", "1.add", "0.a_array", [], {}, [[]], [-1]]


def with_other_bytes(data, rng):
    at = rng.randrange(rng.choice([40, len(data)]))
    return data[:at] + rng.randbytes(rng.choice([0, 1, 1, 4])) + data[at + rng.choice([1, 1, 4]) :]


def with_another_json_value(data, rng):
    def places(tree):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from places(tree[key]) if isinstance(tree[key], dict | list) else ()

    found = list(places(program := json.loads(data)))
    kind = rng.choice(["%", "#", "D", "N", "I", 0, 1])
    (tree, key), (other, _) = rng.choices([each for each in found if each[1] == kind], k=2)
    tree[key] = json.loads(json.dumps(rng.choice([other[key], rng.choice(ODDITIES)])))
    return json.dumps(program).encode()


def with_another_field(data, rng):
    program = parse("Program", data)
    op, other = rng.choices([op for block in program.blocks for op in block.ops], k=2)
    attr, slot = rng.choice(op.attrs), rng.choice([*op.inputs, *op.outputs])
    match rng.randrange(5):
        case 0:
            op.type = other.type
        case 1:
            slot.variables[:] = rng.choice([*other.inputs, *other.outputs]).variables
        case 2:
            slot.variables.extend(other.outputs[0].variables)
        case 3:
            attr.i = rng.choice(NUMBERS)
        case 4:
            attr.ints[:] = rng.choices(NUMBERS, k=rng.randrange(5))
    return program.SerializeToString()


@pytest.mark.parametrize(
    ("source", "file", "damage"),
    [
        ("crnn_lstm", "inference.json", with_other_bytes),
        ("crnn_lstm", "inference.json", with_another_json_value),
        ("crnn_lstm", "inference.pdiparams", with_other_bytes),
        ("resnet_vd_legacy", "inference.pdmodel", with_other_bytes),
        ("resnet_vd_legacy", "inference.pdmodel", with_another_field),
        ("3.3.1/control", "inference.json", with_another_json_value),
        ("2.6.2/control", "inference.pdmodel", with_another_field),
    ],
)
def test_damage_gives_a_result_or_our_error(source, file, damage, tmp_path, monkeypatch):
    monkeypatch.setattr(control, "MAX_ITERATIONS", 8)
    version, _, name = source.rpartition("/")
    archive = Path(__file__).parent / f"recorded/paddle-{version}.zip"
    for path in (zipfile.Path(archive, f"{name}/") if version else MODELS / name).iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    sound, refusals = (tmp_path / file).read_bytes(), 0
    shapes = [(each.dtype, each.shape) for each in opreg.load(tmp_path).inputs]
    inputs = [
        np.ones([shape[0] or 2, *(n or 8 for n in shape[1:])], dtype) for dtype, shape in shapes
    ]
    for seed in range(ROUNDS):
        (tmp_path / file).write_bytes(damage(sound, random.Random(seed)))
        refusals += 1
        with suppress(opreg.OpregError):
            opreg.load(tmp_path, backend="reference").explain(*inputs)
            refusals -= 1
    assert 0 < refusals < ROUNDS
