"""What must not leave the machine or reach a report, and limits that refuse before they hurt."""

import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mcbm
from mcbm.features.ray_data import on_this_machine


def report_data(run):
    return json.loads(
        (run / "report.html").read_text("utf-8").split('id="data">')[1].split("</script>")[0]
    )


def test_a_report_has_no_excluded_photo(grounded_run, pair_photos):
    run = mcbm.Run(grounded_run)
    run.inspect()
    before = report_data(grounded_run)
    shown = {photo["id"]: photo for photo in before["photos"]}
    (shortcut, *_), region = before["run"]["findings"]["shortcuts"], before["run"]["regions"][0]
    ids = {before["examples"][0][0], region["examples"][0][0], before["listed"][0]}
    ids |= {photo["id"] for photo in shortcut["photos"][:1]}
    run.exclude(
        next(
            pair_photos.glob(
                f"{'test' if shown[i]['split'] == 'test' else 'train'}/{shown[i]['name']}"
            )
        )
        for i in ids
    )
    page = (grounded_run / "report.html").read_text("utf-8")
    assert ids.isdisjoint(photo["id"] for photo in report_data(grounded_run)["photos"])
    covered = next(example for example in shortcut["examples"] if example["kind"] == "covered")
    assert covered["before"] not in page and not any(shown[i]["picture"] in page for i in ids)


def test_a_report_names_files_but_not_their_folders(own_photos, quick, tmp_path, tmp_path_factory):
    (own_photos / "train" / "alfa" / "broken.png").write_text("no picture")
    rows = [f"{path.name},{path.parent.name == 'alfa'}" for path in own_photos.rglob("*.png")]
    (table := tmp_path / "my notes" / "people.csv").parent.mkdir()
    table.write_text("\n".join(["image,ruddy", *rows]))
    settings = quick | {"annotator": f"table:{table}", "skip_unreadable": True}
    mcbm.fit(own_photos, out=tmp_path / "run", **settings)
    page = (tmp_path / "run" / "report.html").read_text("utf-8")
    assert all(name in page for name in ("table:people.csv", "phrases.txt", "broken.png"))
    assert tmp_path_factory.getbasetemp().name not in page and "my notes" not in page


def test_importing_mcbm_turns_off_what_libraries_report():
    names = ["ORT_DISABLE_TELEMETRY", "DISABLE_SAFETENSORS_CONVERSION"]
    script = "import mcbm, os, sys\n"
    script += "print([os.environ[name] for name in sys.argv[1:]], 'onnxruntime' in sys.modules)"
    environment = {name: value for name, value in os.environ.items() if name not in names}
    done = subprocess.run(
        [sys.executable, "-c", script, *names], env=environment, capture_output=True
    )
    assert done.stdout.strip() == b"['1', '1'] False"


def test_headers_meant_for_openai_go_to_no_other_server(
    photos, quick, server, tmp_path, monkeypatch
):
    monkeypatch.setenv(
        "OPENAI_CUSTOM_HEADERS", "X-Team: secret\nAuthorization: secret\nAccept: secret"
    )
    remote = {"annotator": "openai:model", "base_url": server.url, "max_concepts": 2}
    mcbm.fit(photos, out=tmp_path / "run", **quick | remote)
    assert server.calls and not any("secret" in str(call.headers) for call in server.calls)


def test_a_ray_that_may_ask_metadata_addresses_is_refused_before_it_starts(monkeypatch):
    """This only enters the guard. Nothing here starts Ray."""
    ray = pytest.importorskip("ray")
    with monkeypatch.context() as patch:
        patch.setattr(ray, "__version__", "9.9.0")
        with pytest.raises(mcbm.McbmError, match=r"Ray 9\.9\.0"), on_this_machine():
            pass
    monkeypatch.delattr("ray._private.services.start_api_server")
    with pytest.raises(mcbm.McbmError, match=r"has no .*start_api_server"), on_this_machine():
        pass


def test_limits_refuse_before_the_input_is_unpacked(tmp_path):
    """The process may map 2 GB, which none of these would fit in."""
    repeated = pa.DictionaryArray.from_arrays([0] * 4000, ["x" * 2**20])
    table = pa.table({"image": ["a.png"] * 4000, "label": repeated})
    options = {"store_schema": False, "dictionary_pagesize_limit": 2**22, "compression": "zstd"}
    pq.write_table(table, tmp_path / "a.parquet", **options)
    (tmp_path / "b.csv").write_text("image,label" + ",x" * 10**4 + "\na.png,a" * 10**5)
    (tmp_path / "c.csv").write_text("Labels\nimage,label" + ("," * 999 + "\n") * (10**5 + 9))
    words = json.dumps([f"word {n}" for n in range(3000)])
    (tmp_path / "d.toml").write_text(f"[[group]]\nwords = {words}\nthings = {words}")
    script = """
import resource, sys, pathlib
from mcbm import McbmError
from mcbm.words.vocabulary import load_vocabulary
from mcbm.data.tables import read_table
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        load_vocabulary(None, path) if path.suffix == ".toml" else read_table(path)
    except McbmError as error:
        print(str(error).split("over the limit of ")[1].split(".")[0])
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    cells = "100,000,000 cells"
    assert done.stdout.splitlines() == ["512 MB", cells, cells, "100,000"], done.stderr
