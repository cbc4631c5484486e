"""A pass or fail check of solar cells: the normal class, both targets, and the monitor."""

import shutil
from dataclasses import replace

import torch
from PIL import Image, ImageEnhance, ImageFilter

import mcbm
from mcbm import maths
from mcbm.evaluation.drift import Sample
from mcbm.store.run import Folder
from mcbm.workflows import monitor
from mcbm.workflows.saved import read_fitted, read_saved

DRAWS, BATCH = 100, 100
SPOILED = {
    "blurred": lambda photo: photo.filter(ImageFilter.GaussianBlur(1.5)),
    "darker": lambda photo: ImageEnhance.Brightness(photo).enhance(0.75),
}


def unsure_of_good(run):
    rows = [row for row in run.table() if (row["split"], row["label"]) == ("test", "good")]
    return sum(row["unsure"] for row in rows) / len(rows)


def targets(out):
    run = mcbm.Run(out)
    m = run.evaluate()
    found = {"accuracy": m["accuracy"], "black box": m["black_box"]["accuracy"]}
    found["good that are unsure"] = unsure_of_good(run)
    m = run.target(accuracy=0.95)["after"]
    found["accuracy 0.95"] = {name: m[name] for name in ("unsure", "accuracy_when_sure")}
    found["recall 0.95"] = run.target({"defective": 0.95})["after"]["per_class_recall"]
    m = run.keep(*(card["name"] for card in run.review(3)))["after"]
    found["recall 0.95, three concepts kept"] = m["per_class_recall"]
    run.target(clear=True)
    return found | {"good that are unsure, three concepts kept": unsure_of_good(run)}


def take(sample, rows):
    return Sample(*(column[rows] for column in vars(sample).values()))


def alarms(out, test):
    """The drawn photos are taken out of the run's held-out sample, except for its light."""
    saved, model = read_saved(Folder(out)), mcbm.load(out)
    paths = sorted(test.rglob("*.jpg"))
    plain = monitor.watch(model, paths)
    bad = torch.tensor([path.parent.name == "defective" for path in paths])
    (train, held), light = saved.usual, read_fitted(Folder(out), saved).light
    place = torch.cdist(plain.sample.features.float(), held.features.float()).argmin(1)

    def found(watched, weights, draws):
        results = []
        for seed in range(draws):
            rows = weights(maths.generator(seed))
            drawn = replace(watched, sample=take(watched.sample, rows), light=watched.light[rows])
            rest = take(held, ~torch.isin(torch.arange(len(held.doubts)), place[rows]))
            results.append(monitor.compared(saved.parts, [train, rest], light, drawn))
        return {
            "draws": draws,
            "alarms": sum(result["changed"] for result in results),
            "with concepts": sum(bool(result["concepts"]) for result in results),
        }

    def any_of(random):
        return torch.randperm(len(paths), generator=random)[:BATCH]

    def doubled(random):
        order, count = (
            torch.randperm(len(paths), generator=random),
            round(2 * BATCH * bad.float().mean().item()),
        )
        return torch.cat([order[bad[order]][:count], order[~bad[order]][: BATCH - count]])

    results = {
        "unchanged": found(plain, any_of, DRAWS),
        "twice the defects": found(plain, doubled, DRAWS),
    }
    for name, spoil in SPOILED.items():
        watched = monitor.watch(model, [spoil(Image.open(path)) for path in paths])
        results[name] = found(watched, any_of, DRAWS // 5)
    return results


def run(cub, work):
    photos, out = cub.parent / "solar" / "photos", work / "pass-or-fail"
    if not out.exists():
        mcbm.fit(photos, out=out, normal="good")
    shutil.rmtree(copy := work / "pass-or-fail-edited", ignore_errors=True)
    return {"targets": targets(shutil.copytree(out, copy)), "monitor": alarms(out, photos / "test")}
