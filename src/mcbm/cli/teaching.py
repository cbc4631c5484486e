"""The results of teaching, rules and checks, as they appear on stdout."""

from mcbm.cli.printing import Figures, change, number, table, with_interval
from mcbm.errors import ADVICE, some


def regions(listed: list[Figures]) -> None:
    if not listed:
        print("This run has no regions. Fit it with --grounding on.")
        return
    rows = [(str(r["id"]), r["name"] or "", some(map(repr, r["concepts"]), 3)) for r in listed]
    table([("Id", "Name", "Concepts"), *rows])


def _auc(figures: Figures, name: str) -> str:
    return with_interval(figures[name], figures[f"{name}_interval"])


def taught(result: Figures) -> None:
    place = f", in region {result['region']}" if result["region"] else ""
    print(f"{result['name']}: {result['present']} present and {result['absent']} absent{place}.")
    print(
        f"ROC-AUC on held-out answers {_auc(result, 'auc')}; "
        f"within a class {_auc(result, 'within_class_auc')}."
    )
    if result["named"]:
        print("The answers confirm the name, so it counts towards the share in words.")
    elif result["too_few"]:
        print("There are too few answers to tell, so it does not count as named yet.")
    else:
        print("The answers do not confirm the name, so it does not count as named.")
    print(f"{ADVICE[result['advice']]}\n")
    change(result)


def cards(listed: list[Figures]) -> None:
    def standing(card: Figures) -> str:
        return "confirmed" if card["confirmed"] else "not confirmed" * card["reviewed"]

    rows = [(c["name"], f"{c['share']:.0%}", standing(c), some(c["classes"], 3)) for c in listed]
    table([("Concept", "Share", "Name", "Speaks for"), *rows])
    print(f"\nTogether they give {sum(card['share'] for card in listed):.0%} of all reasons.")


def lineup(patches: list[Figures]) -> None:
    rows = [(str(n), p["id"], p["image"]) for n, p in enumerate(patches, start=1)]
    table([("Number", "Id", "Photo"), *rows])


def confirmed(result: Figures) -> None:
    print(
        f"You ticked {result['hits']} of {result['firing']} patches where it fires, and "
        f"{result['false_hits']} of {result['others']} others."
    )
    verdict = "confirms" if result["confirmed"] else "does not confirm"
    print(f"That {verdict} the name {result['name']!r}.\n")
    change(result)


def rejected(result: Figures) -> None:
    print(f"Removed with their look: {some(map(repr, result['removed']), 10)}.\n")
    rule(result, "That")


def rule(figures: Figures, what: str = "The rule") -> None:
    change(figures)
    measure = figures["after"]["main_measure"]
    cost = 100 * (figures["before"][measure] - figures["after"][measure])
    verb = "gains" if cost < 0 else "costs"
    print(f"\n{what} {verb} {abs(cost):.1f} points of {measure.replace('_', ' ')}.")


def checked(result: Figures) -> None:
    print(
        f"Matched on {result['matched_on']:,} training photos, and scored on "
        f"{result['scored_on']:,} held-out ones.\n"
    )
    rows = [
        (
            c["name"],
            c["attribute"] or "",
            c["matched_by"] or "",
            _auc(c, "auc"),
            _auc(c, "within_class_auc"),
        )
        for c in sorted(
            result["concepts"], key=lambda c: (c["matched_by"] != "name", -(c["auc"] or 0))
        )
    ]
    table([("Concept", "Attribute", "Matched by", "AUC", "Within class"), *rows])
    if result["missing"]:
        print(f"\nNo concept tracks: {'; '.join(result['missing'])}.")
    reasons = {name: number(share, ".0%") for name, share in result["reasons"].items()}
    print(
        f"\nThe table can score {reasons['scored']} of the reasons for the test photos. Of those:"
    )
    table(
        [
            ("  True of the photo", reasons["true"]),
            ("  Usual for its class", reasons["usual"]),
            ("  False: not in the photo, and rare in its class", reasons["false"]),
            ("  Carried: what other classes with the attribute get", reasons["carried"]),
            (f"Accuracy on {result['test_photos']:,} test photos", f"{result['accuracy']:.1%}"),
            ("  with concepts set to each photo's labels", f"{result['corrected_accuracy']:.1%}"),
            ("  or to what its class agrees on", f"{result['corrected_by_class_accuracy']:.1%}"),
        ]
    )
