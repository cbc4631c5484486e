"""What `mcbm evaluate` prints."""

from mcbm.cli.printing import Figures, accuracy, headline, number, table, target, with_interval
from mcbm.errors import some

_SHOWN = 20


def evaluation(m: Figures) -> None:
    if m["at_chance"]:
        print(f"{m['at_chance']}\n")
    headline(m, [("Concept model, NCC=avg", m["ncc_avg"])])
    auc, size = m["concept_auc"], m["parameters"]
    print()
    table(
        [
            ("Unfamiliar photos", number(m.get("unfamiliar"), ".1%")),
            ("Unsure photos", number(m["unsure"], ".1%")),
            ("Calibration error", f"{m['calibration_error']:.1%}"),
            ("NCC of the predicted class; NEC", f"{m['ncc_predicted_class']:.2f}; {m['nec']:.2f}"),
            (
                "Concept ROC-AUC: macro; worst 10%",
                f"{number(auc['macro'])}; {number(auc['worst_10'])}",
            ),
            ("Parameters: backbone; concept model", f"{size['backbone']:,}; {size['cbm']:,}"),
            ("", ""),
            ("Class", "Recall"),
            *((name, f"{recall:.1%}") for name, recall in m["per_class_recall"].items()),
        ]
    )
    if m["target"]:
        print()
        target(m)
    for column, groups in m.get("groups", {}).items():
        _groups(column, groups)
    if "against" in m:
        _against(m["against"])
    if pointing := m.get("boxes"):
        print("\nHow often each of these points into a box:")
        _pointing("Class", {"All": pointing} | pointing["by_class"])
        _pointing("Top reason", pointing["by_concept"])


def _pointing(title: str, groups: dict[str, Figures]) -> None:
    others = ("chance", "centre", "activation_map")
    rows = [
        (
            name,
            str(figures["photos"]),
            with_interval(figures["reason"], figures["reason_interval"], ".0%"),
            *(number(figures[other], ".0%") for other in others),
        )
        for name, figures in groups.items()
    ]
    print()
    table([(title, "Photos", "Top reason", "Chance", "Centre", "Black box's map"), *rows])


def _groups(column: str, groups: dict[str, Figures]) -> None:
    rows = [(column, "", "Photos", "Right (95% interval)", "")]
    for value, group in groups.items():
        measures = [("accuracy", group["photos"], accuracy(group, "accuracy"))]
        for label, recall in group["recall"].items():
            share = with_interval(recall, group["recall_interval"][label], ".1%")
            measures.append((f"recall of {label}", group["photos_by_class"][label], share))
        for k, (name, photos, share) in enumerate(measures):
            if (worse := name in group["worse_in"]) or not k or len(measures) <= _SHOWN:
                rows.append((value * (not k), name, f"{photos:,}", share, "clearly worse" * worse))
    print()
    table(rows)


def _against(found: Figures) -> None:
    print()
    rows = [
        (title, accuracy(found[run], "accuracy"), accuracy(found[run], "balanced_accuracy"))
        for title, run in (("This run", "this"), ("The other run", "other"))
    ]
    title = f"{found['photos']:,} photos that neither learned from"
    table([(title, "Accuracy (95% interval)", "Balanced accuracy"), *rows])
    verdicts = {"this": "This run is better", "other": "The other run is better"}
    print(
        f"{verdicts.get(found['better'], 'Neither is clearly better')}: only this run is right on "
        f"{found['gained']:,} photos, and only the other on {found['lost']:,} "
        f"(McNemar's p = {found['p_value']:.2g})."
    )
    for title, name in (("Concepts that came", "new"), ("Concepts that went", "gone")):
        print(f"{title}: {some(found['concepts'][name], _SHOWN) or 'none'}")
    if changed := found["changed"]:
        print()
        rows = [tuple(photo.values()) for photo in changed[:_SHOWN]]
        table([("Photo", "Label", "This run", "The other run"), *rows])
        print(f"--json gives all {len(changed):,}.\n" * (len(changed) > _SHOWN), end="")
