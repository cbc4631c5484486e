"""The runtime, installed by itself in a fresh environment, against the full model."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import mcbm
from mcbm import runtime


@pytest.fixture(scope="module")
def exported(grounded, tmp_path_factory):
    mcbm.Run(grounded).export_onnx(path := tmp_path_factory.mktemp("export") / "model.onnx")
    return path


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("runtime"), Path(__file__).parents[1] / "runtime"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", source], check=True)
    return folder


def assert_alike(actual, expected):
    for ours, theirs in zip(
        actual.pop("contributions"), expected.pop("contributions"), strict=True
    ):
        assert ours.pop("peak") == pytest.approx(theirs.pop("peak"), abs=0.02)
        assert ours.pop("seen_in") == theirs.pop("seen_in")
        assert ours == pytest.approx(theirs, abs=0.02)
    assert actual.pop("flip") == expected.pop("flip") and actual == pytest.approx(
        expected, abs=0.02
    )


def test_it_imports_nothing_that_its_own_package_lacks():
    imported = set()
    for file in Path(runtime.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                imported.add(node.module)
    libraries = {name.split(".")[0] for name in imported} - sys.stdlib_module_names
    assert libraries == {"numpy", "onnxruntime", "PIL", "pillow_heif"}  # The last is an extra.


@pytest.mark.slow
def test_it_installs_small_without_torch_and_explains_as_the_model_does(
    installed, exported, grounded, pair_photos, tmp_path
):
    def call(*arguments):
        command = [installed / "bin" / "mcbm-runtime", *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    assert sum(file.lstat().st_size for file in installed.rglob("*")) < 250e6
    assert not list(installed.glob("lib/*/site-packages/torch*"))
    model, paths = mcbm.load(grounded), sorted(pair_photos.glob("test/*/*"))
    (tmp_path / "photo.heic").write_bytes(b"\0\0\0\x18ftypheic")
    done = call("predict", exported, tmp_path / "photo.heic", pair_photos / "test")
    assert done.returncode == 1 and "photo.heic" in done.stderr and "'heic' extra" in done.stderr
    for line, expected in zip(done.stdout.splitlines(), model.predict(paths), strict=True):
        found, wanted = json.loads(line), expected.to_dict()
        assert found.pop("probabilities") == pytest.approx(wanted.pop("probabilities"), abs=1e-3)
        assert found == pytest.approx(wanted, abs=1e-3)
    top = model.explain(paths[0]).contributions[0].concept
    explained = json.loads(call("explain", exported, paths[0], "--set", f"{top}=absent").stdout)
    assert_alike(explained, model.explain(paths[0], set={top: "absent"}).to_dict())
    assert "There is no concept" in call("explain", exported, paths[0], "--set", "x=1").stderr


@pytest.mark.parametrize("kind", ["with_overall_looks", "fitted"])
def test_its_reasons_and_maps_are_the_models(kind, request, pair_photos, tmp_path):
    run = request.getfixturevalue(kind)
    flags = {"unfamiliar": True, "maps": kind != "fitted"}
    mcbm.Run(run).export_onnx(tmp_path / "model.onnx", **flags)
    model, shipped = mcbm.load(run), runtime.load(tmp_path / "model.onnx")
    for path in sorted(pair_photos.glob("test/*/*"))[::7]:
        photo = Image.open(path).resize((90, 60))
        actual, expected = shipped.explain(photo), model.explain(photo)
        for ours, theirs in zip(actual.maps, expected.maps, strict=True):
            assert ours == (None if theirs is None else pytest.approx(theirs, abs=0.02))
        assert_alike(actual.to_dict(), expected.to_dict())
    if kind == "fitted":
        with pytest.raises(mcbm.McbmError, match="grounded"):
            mcbm.Run(run).export_onnx(tmp_path / "maps.onnx", maps=True)
    else:
        pixels = {"image": np.stack([model.preprocess(p) for p in pair_photos.glob("test/*/1-*")])}
        _, values, maps, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, pixels)
        assert np.ptp(values - maps.sum((2, 3)), axis=0).max() < 1e-2  # They differ by a constant.


def test_other_users_of_the_file_see_only_its_documented_outputs(exported, tmp_path):
    session, graph = onnxruntime.InferenceSession(exported), onnx.load(exported)
    assert [output.name for output in session.get_outputs()] == ["probabilities", "concepts"]
    onnx.checker.check_model(graph)
    onnx.save(graph, tmp_path / "large.onnx", save_as_external_data=True, location="weights")
    assert runtime.load(tmp_path / "large.onnx").explain(Image.new("RGB", (9, 9))).unsure
    graph = onnx.load(exported)
    del graph.metadata_props[:]
    onnx.save(graph, tmp_path / "old.onnx")
    for path, cause in ((tmp_path / "old.onnx", "current `mcbm export`"), (__file__, "as an ONNX")):
        with pytest.raises(mcbm.McbmError, match=cause):
            runtime.load(path)
