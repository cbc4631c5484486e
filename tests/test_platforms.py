"""Machines without a network, with other fonts, or with Windows' defaults."""

import io
import json
import shutil
import sqlite3
import sys
from functools import partial

import httpx2
import pytest
import safetensors.torch
import torch
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from huggingface_hub import constants
from matplotlib import font_manager
from PIL import Image

import mcbm
from mcbm import progress
from mcbm.cli import main
from mcbm.config import Compute
from mcbm.store import index
from mcbm.words.clip import Clip
from tests.support.browser import until


def test_a_cached_model_is_loaded_without_asking_the_hub(quick, tmp_path, monkeypatch):
    cached, commit = tmp_path / "hub/models--some--clip", "0" * 40
    shutil.copytree(quick["annotator"].removeprefix("siglip:"), cached / "snapshots" / commit)
    (cached / "refs").mkdir(), (cached / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    asked = []

    def send(_client, request, **_):
        asked.append(request.url)
        raise RuntimeError("There is no network.")

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", send)
    assert Clip("some/clip", Compute(device="cpu")).texts(["a new phrase"]).shape == (1, 16)
    assert not asked and not constants.HF_HUB_OFFLINE


@pytest.mark.parametrize("changed", ["weights", "tokeniser"])
def test_another_text_encoder_gets_its_own_embeddings(changed, quick, tmp_path):
    folder = shutil.copytree(quick["annotator"].removeprefix("siglip:"), tmp_path / "clip")
    before = Clip(str(folder), Compute(device="cpu")).texts(["red paint"])
    if changed == "weights":
        state = safetensors.torch.load((folder / "model.safetensors").read_bytes())
        state["text_model.final_layer_norm.bias"] += 1
        (folder / "new").write_bytes(safetensors.torch.save(state, {"format": "pt"}))
        (folder / "new").replace(folder / "model.safetensors")
    else:
        content = json.loads((folder / "tokenizer.json").read_text())
        words = content["model"]["vocab"]
        words["red"], words["blue"] = words["blue"], words["red"]
        (folder / "tokenizer.json").write_text(json.dumps(content))
    after = Clip(str(folder), Compute(device="cpu")).texts(["red paint"])
    assert not torch.allclose(before, after, atol=1e-3)


def test_a_locked_index_is_kept_and_a_damaged_one_is_not(tmp_path, monkeypatch):
    index.insert(file := tmp_path / "index.sqlite", {"a": "1"})
    other = sqlite3.connect(file)
    other.execute("BEGIN EXCLUSIVE")
    monkeypatch.setattr(
        sqlite3, "connect", lambda path, timeout, real=sqlite3.connect: real(path, 0)
    )
    index.insert(file, {"b": "2"})
    assert index.look_up(file, "a") == {}
    other.close()
    assert index.look_up(file, "a") == {"a": "1"}
    file.write_bytes(b"damaged" * 99)
    assert index.look_up(file, "a") == {} and not file.exists()


def test_csv_is_utf_8_with_single_line_ends_on_any_stream(fitted, photos, tmp_path, monkeypatch):
    photo = shutil.copy(photos / "test/alfa/alfa-test0.png", tmp_path / "猫.png")
    monkeypatch.setattr(
        sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "cp1252", newline="\r\n")
    )
    assert main(["predict", str(fitted), str(photo), "--csv"]) == 0
    sys.stdout.flush()
    assert raw.getvalue().count(b"\r") == 2 and "猫.png,alfa" in raw.getvalue().decode()


def font_with(character, path):
    pen, font = TTGlyphPen(None), FontBuilder(1000)
    pen.moveTo((0, 0)), pen.lineTo((900, 0)), pen.lineTo((450, 800)), pen.closePath()
    glyphs = {".notdef": TTGlyphPen(None).glyph(), "it": pen.glyph()}
    font.setupGlyphOrder(list(glyphs)), font.setupCharacterMap({ord(character): "it"})
    font.setupGlyf(glyphs), font.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    font.setupHorizontalHeader(ascent=800), font.setupOS2(), font.setupPost()
    (
        font.setupNameTable(
            {"familyName": "One Glyph", "styleName": "Regular", "psName": "OneGlyph"}
        ),
        font.save(path),
    )
    return str(path)


def test_a_figure_finds_a_font_for_a_name_or_says_so(run, photos, tmp_path, monkeypatch):
    photo = photos / "test/alfa/alfa-test0.png"
    mcbm.Run(run).rename(mcbm.load(run).explain(photo).contributions[0].concept, "猫")
    why, drawn = mcbm.load(run).explain(photo), []
    for fonts in ([], [font_with("猫", tmp_path / "own.ttf")]):
        monkeypatch.setattr(font_manager, "findSystemFonts", partial(list, fonts))
        with progress.collect_warnings() as warnings:
            why.save(tmp_path / "why.svg")
        drawn.append(("OneGlyph" in (tmp_path / "why.svg").read_text(), len(warnings)))
    assert drawn == [(False, 1), (True, 0)]


@pytest.mark.parametrize("size", [(4096, 2), (1, 3000), (1, 1)])
def test_a_figure_of_a_photo_of_any_shape(size, grounded, tmp_path):
    mcbm.load(grounded).explain(Image.new("RGB", size, "red")).save(tmp_path / "why.png")
    assert min(Image.open(tmp_path / "why.png").size) > 300


def test_a_log_file_gets_plain_lines_during_long_steps(capsys, monkeypatch):
    monkeypatch.setattr(progress._log, "every", 0.01)
    with progress.forecasting():
        progress.expect("Embedding", 10, 600)
        with progress.bar("Embedding", 10) as advance:
            advance(1)
            until(lambda: "... Embedding: 1 of 10, about 45 min left\n" in capsys.readouterr().err)
        progress.say("Solving.")
        until(lambda: "... Solving.\n" in capsys.readouterr().err)
