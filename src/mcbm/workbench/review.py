"""A review's cards and line-ups, from the model that is served, so that none waits for a refit."""

from typing import Any

from mcbm.concepts.spots import Spot
from mcbm.editing.edits import ConfirmName, Reject
from mcbm.editing.lineup import Patch, Showing, gate_of
from mcbm.model.concept import Ref
from mcbm.runtime.errors import McbmError
from mcbm.workbench.requests import Order
from mcbm.workbench.snapshot import Snapshot
from mcbm.workflows.review import showing


def card(now: Snapshot, concept_id: str) -> list[dict[str, Any]]:
    return [_describe(now, spot) for spot in _showing(now, concept_id).card()]


def lineup(now: Snapshot, concept_id: str) -> list[dict[str, Any]]:
    return [_describe(now, patch.spot) | {"id": patch.id} for patch in _lineup(now, concept_id)]


def confirmation(now: Snapshot, concept: Ref, order: Order) -> ConfirmName:
    patches = _lineup(now, concept.id)
    if order.shown != [patch.id for patch in patches]:
        raise McbmError(f"{concept.name!r} has changed since its patches were shown. Look again.")
    return ConfirmName.of(concept, order.new, patches, order.ticked, now.fitted.features.encoder)


def rejection(now: Snapshot, concept: Ref) -> Reject:
    shown = _showing(now, concept.id)
    return Reject(concept, shown.look(), shown.share)


def _lineup(now: Snapshot, concept_id: str) -> list[Patch]:
    return _showing(now, concept_id).lineup(gate_of(now.fitted.draft))


def _showing(now: Snapshot, concept_id: str) -> Showing:
    if now.features is None:
        raise McbmError("A review needs the photos' features, which are not loaded yet.")
    if (k := Ref(concept_id, "").find(now.saved.parts.concepts)) is None:
        raise McbmError("That concept is no longer in the model.")
    return showing(now.saved.parts, k, now.features.seen, now.view)


def _describe(now: Snapshot, spot: Spot) -> dict[str, Any]:
    return {"photo": now.describe([now.row_of[spot.digest]])[0], "box": spot.box(now.view)}
