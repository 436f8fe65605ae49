"""Finding, refusing and extending: files that are unusual, damaged or beyond the table."""

import json
import shutil
import struct

import numpy as np
import pytest
from paddle_models import MODELS, assert_close, recorded

import opreg
import opreg.paddle
from opreg.paddle.messages import parse
from opreg.paddle.table import table

NEW, OLD = "crnn_lstm", "resnet_vd_legacy"


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(MODELS / name, tmp_path / name)


@pytest.fixture
def edited(copy):
    """The folder of a model whose list of ops has been through `edit`."""

    def folder_with(name, edit):
        (path,) = (folder := copy(name)).glob("*.json" if name == NEW else "*.pdmodel")
        if name == NEW:
            program = json.loads(path.read_text())
            edit(program["program"]["regions"][0]["blocks"][0]["ops"])
            path.write_text(json.dumps(program))
        else:
            edit((program := parse("Program", path.read_bytes())).blocks[0].ops)
            path.write_bytes(program.SerializeToString())
        return folder

    return folder_with


@pytest.fixture
def own_table(monkeypatch):
    monkeypatch.setattr(table, "_entries", {op: [*each] for op, each in table._entries.items()})


def first(ops, name):
    return next(op for op in ops if (op["#"][2:] if isinstance(op, dict) else op.type) == name)


def renaming(**names):
    def edit(ops):
        for op in ops:
            if isinstance(op, dict) and op["#"][2:] in names:
                op["#"] = f"1.{names[op['#'][2:]]}"
            elif not isinstance(op, dict):
                op.type = names.get(op.type, op.type)

    return edit


def refused(path, match):
    with pytest.raises(opreg.ModelFileError, match=match):
        opreg.load(path)


def test_a_folder_may_name_its_files_freely_and_hold_others(copy):
    folder = copy(NEW)
    for path in folder.glob("inference.*"):
        path.rename(path.with_stem("rec.v2"))
    for stray in ("config.json", "rec.v2.pdmodel", "._rec.v2.pdiparams", "rec.v2.pdiparams.info"):
        (folder / stray).write_text("never read")
    assert repr(opreg.load(folder)) == repr(opreg.load(folder / "rec.v2.json"))
    shutil.copy(MODELS / OLD / "inference.pdmodel", folder)
    refused(folder, "several models; name one of inference.pdmodel, rec.v2.json")


def test_a_folder_without_a_model(tmp_path):
    refused(tmp_path, "expected inference.json or a .pdmodel")
    (tmp_path / "config.json").write_text('{"hidden_size": 8}')
    refused(tmp_path / "config.json", "not a Paddle model: Object missing required field")


def test_a_program_that_an_editor_has_saved(copy):
    path = copy(NEW) / "inference.json"
    text = json.dumps(json.loads(path.read_text()), indent=2)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    inputs, outputs = recorded(NEW)
    assert_close(opreg.load(path, backend="reference")(*inputs), outputs)


@pytest.mark.parametrize(
    "file", [f"{NEW}/inference.json", f"{OLD}/inference.pdmodel", f"{OLD}/inference.pdiparams"]
)
def test_a_file_that_is_cut_short_or_a_pointer(file, copy):
    name, _, leaf = file.partition("/")
    data = (path := copy(name) / leaf).read_bytes()
    for length in (0, 10, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        refused(path.parent, f"{leaf}: .*truncated")
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    refused(path.parent, f"{leaf}: a Git LFS pointer")


def test_weights_that_are_missing_or_not_the_programs(copy):
    data = (path := copy(NEW) / "inference.pdiparams").read_bytes()
    path.write_bytes(data + data)
    refused(path.parent, "bytes follow the program's last parameter")
    shutil.copy(MODELS / "text_encoder/inference.pdiparams", path)
    refused(path.parent, r"the parameter batch_norm2d_0.b_0: float32\[8\]: the file has")
    path.unlink()
    refused(path.parent, "inference.pdiparams: no such file")


@pytest.mark.parametrize(("size", "message"), [(2**36, "truncated"), (2**62, "impossible")])
def test_sizes_that_the_file_cannot_hold(size, message, edited):
    def open_all_sizes(ops):
        for op in filter(lambda op: op["#"] == "p", ops):
            op["O"]["TT"]["D"][1] = [-1]

    (described := parse("Tensor", b"\x08\x05")).dims.append(size)
    folder, data = edited(NEW, open_all_sizes), described.SerializeToString()
    (folder / "inference.pdiparams").write_bytes(struct.pack("<IQII", 0, 0, 0, len(data)) + data)
    refused(folder, message)


def test_a_later_version_or_endless_nesting(copy):
    path = copy(NEW) / "inference.json"
    text = path.read_text()
    path.write_text(text.replace('"version":4', '"version":99'))
    refused(path, "up to version 4, got 'pir' of version 99")
    path.write_text(text.replace('"D":"x"', f'"D":{"[" * 10**5}{"]" * 10**5}'))
    refused(path, "damaged")


def test_a_cycle(edited):
    def close(ops):
        first(ops, "conv2d")["I"][0]["%"] = first(ops, "relu")["O"][0]["%"]

    refused(edited(NEW, close), "form a cycle")


def test_a_block_that_holds_itself(edited):
    def recur(ops):
        (op := first(ops, "relu")).type = "while"
        op.attrs.add(name="sub_block", block=0)

    refused(edited(OLD, recur), "block 0 is missing, or is used twice")


def test_a_fusion_of_paddles_optimiser_is_not_dropped(edited):
    folder = edited(OLD, lambda ops: first(ops, "conv2d").attrs.add(name="fuse_relu", b=True))
    refused(folder, "conv2d is not supported with fuse_relu")


@pytest.mark.parametrize("name", [NEW, OLD])
def test_all_unsupported_ops_are_named_with_their_nodes(name, edited):
    folder = edited(name, renaming(relu="mystery", softmax="riddle"))
    refused(folder, r"register_lowering.*\n  mystery, in \S*mystery\.\d+, .*\n  riddle, in riddle")


@pytest.mark.parametrize("name", [NEW, OLD])
def test_one_lowering_of_a_users_serves_both_formats(name, edited, own_table):
    @opreg.paddle.register_lowering("riddle")
    def riddle(call, x, *, axis):
        return call("exp", call("log_softmax", x, axis))

    model, (inputs, outputs) = opreg.load(edited(name, renaming(softmax="riddle"))), recorded(name)
    with opreg.use("reference"):
        assert_close(model(*inputs), outputs)
    assert "riddle" in opreg.paddle.supported_ops()


def test_a_wrong_input_is_named():
    with pytest.raises(opreg.InvalidArgumentError, match=r"x: float32\[\?, 3, 32, \?\], got"):
        opreg.load(MODELS / NEW)(np.zeros((1, 3, 48, 20), np.float32))
