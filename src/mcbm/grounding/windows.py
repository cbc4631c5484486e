"""Where any phrase is in a photo. An image-text model sees some squares; the cells learn from it.

One ridge regression leads from a square's features to its embedding. It then gives an embedding for
every window of every photo, in which a phrase competes with thousands of others.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.concepts.detectors import regress_windows
from mcbm.data.dataset import Dataset
from mcbm.features.cells import COLOURS
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import WINDOWS, best_windows
from mcbm.grounding.colours import colour_chances, colour_directions, scored_rows
from mcbm.recipe import RECIPE
from mcbm.words.embedder import Embedder
from mcbm.words.subjects import can_tell, close_ups
from mcbm.words.vocabulary import (
    ANYTHING,
    Phrase,
    decoys,
    family,
    general,
    kinds_of,
    random_words,
)

_REACH = 40  # of a score, from the best word's
_AT_ONCE = 100_000  # photos times words


def square_count(dataset: Dataset) -> int:
    return min(RECIPE.scoring.squares, RECIPE.scoring.per_photo * dataset.n_train)


class Squares(NamedTuple):
    rows: Tensor
    features: Tensor
    embeddings: Tensor


def _main_colours(things: Tensor, coloured: Tensor, colours: list[int]) -> Tensor:
    """Return (N, phrases): how much of each thing has its phrase's colour, beside its main colour.

    A window with a daisy's petals also holds its yellow centre, but most of the petals are white.
    """
    amounts = things.mT @ coloured
    shares = functional.pad(amounts / amounts.amax(2, keepdim=True), (0, 1), value=1)
    return shares[:, torch.arange(len(colours)), colours].nan_to_num()


@dataclass(frozen=True)
class WindowScorer:
    embedder: Embedder
    seen: FeatureSet

    @cached_property
    def squares(self) -> Squares:
        seen, count, random = self.seen, square_count(self.seen.dataset), maths.generator(0)
        sample = scored_rows(seen.dataset)
        rows = sample[torch.arange(count) % len(sample)].sort().values
        sides = torch.randint(*RECIPE.scoring.sides, (count, 1), generator=random)
        starts = (torch.rand(count, 2, generator=random) * (17 - sides)).floor()
        boxes = torch.cat([starts, starts + sides], dim=1) / 16
        photos = seen.dataset.photos.take(rows.tolist())
        view = seen.extractor().backbone.spec.preprocess
        return Squares(
            rows, seen.inside(rows, boxes), self.embedder.clip.squares(photos, boxes, view)
        )

    def regress(self, y: Tensor) -> maths.Ridge:
        return regress_windows(self.squares.features, y)

    @cached_property
    def _lift(self) -> Tensor:
        """(F, D), from features to an embedding."""
        return self.regress(self.squares.embeddings).weight

    @cached_property
    def can_tell(self) -> bool:
        return can_tell(self.embedder.clip, self.squares.embeddings)

    @cached_property
    def _field_phrases(self) -> list[Phrase]:
        """Those that the run's vocabulary adds to the general one."""
        known = set(general().phrases)
        return [phrase for phrase in self.embedder.vocabulary.grounded if phrase not in known]

    @cached_property
    def _rivals(self) -> list[str]:
        """Return the words that a phrase competes with.

        They include the field's own phrases, or "red wing patch" would win on any red bird.
        """
        return list(dict.fromkeys(chain(general().words, *map(family, self._field_phrases))))

    def _looked_for(self, phrase: Phrase) -> tuple[str, ...]:
        """Return the words to find in windows: for "red petals", those of the petals."""
        if not phrase.colour:
            return family(phrase)
        return (
            family(Phrase(phrase.thing)) if self.can_tell and phrase.thing not in ANYTHING else ()
        )

    def _contest(self, phrases: Sequence[Phrase]) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the function from windows' embeddings and features to (N, windows, phrases)."""
        wanted, rivals = list(map(self._looked_for, phrases)), self._rivals
        words = {word: k for k, word in enumerate(dict.fromkeys(chain(rivals, *wanted)))}
        texts = close_ups(self.embedder.clip, list(words)).T / RECIPE.scoring.temperature
        usual = RECIPE.scoring.centred * self.squares.embeddings.mean(0) @ texts
        pairs = [(k, words[word]) for k, members in enumerate(wanted) for word in members]
        pairs += [
            (k, words[kind])
            for k, phrase in enumerate(phrases)
            if phrase.colour  # "Ruffled petals" count as the petals of "red petals" too.
            for kind in kinds_of(phrase.thing, self._field_phrases)
            if wanted[k] and kind not in wanted[k]
        ]
        owner, word = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T
        weight = torch.tensor(
            [RECIPE.scoring.family if len(wanted[k]) == 1 else 1 for k, _ in pairs]
        )
        anywhere = torch.tensor([not members for members in wanted])
        colours = [[*COLOURS, None].index(phrase.colour) for phrase in phrases]
        hues = colour_directions(self.embedder, self.squares.embeddings)

        def chances(embeddings: Tensor, features: Tensor) -> Tensor:
            scores = embeddings.flatten(0, 1) @ texts - usual
            top = scores[:, : len(rivals)].amax(1, keepdim=True)
            odds = (scores - top).clamp_(-_REACH, _REACH).exp_()  # exp is slow where it underflows.
            odds = (odds / odds[:, : len(rivals)].sum(1, keepdim=True)).clamp_(max=math.exp(9))
            share = torch.zeros(len(odds), len(phrases)).index_add_(
                1, owner, odds[:, word] * weight
            )
            chance = (share / (share + RECIPE.scoring.likely)).masked_fill(anywhere, 1)
            things = chance.unflatten(0, embeddings.shape[:2])
            coloured = colour_chances(embeddings @ hues, features)
            main = _main_colours(things, coloured, colours).masked_fill(anywhere, 1)
            return things * functional.pad(coloured, (0, 1), value=1)[..., colours] * main[:, None]

        return chances

    def on_squares(self, phrases: Sequence[Phrase]) -> Tensor:
        """Return (squares, phrases), by the image-text model itself."""
        _, features, embeddings = self.squares
        return self._contest(phrases)(embeddings[:, None], features[:, None])[:, 0]

    def on_photos(self, phrases: Sequence[Phrase], embeddings: Tensor) -> Tensor:
        """Like `on_squares`, for whole photos and for phrases that name no colour."""
        return self._contest(phrases)(embeddings[:, None], self.squares.features[:1])[:, 0]

    def in_windows(
        self, phrases: Sequence[Phrase], features: FeatureSet, rows: Tensor
    ) -> Iterator[Tensor]:
        """Yield (rows, windows, phrases), a few rows at a time."""
        contest = self._contest(phrases)
        for part in rows.split(1 + _AT_ONCE // (len(phrases) + len(self._rivals))):
            windows = features.read(part, WINDOWS)
            yield contest(windows @ self._lift, windows)

    def chances(self, phrases: Sequence[Phrase], test: tuple[FeatureSet, Tensor] | None) -> Tensor:
        """Return (photos, phrases), for the scored photos or for some rows of `test`."""
        photos = test or (self.seen, scored_rows(self.seen.dataset))
        return torch.cat(list(map(best_windows, self.in_windows(phrases, *photos))))

    def beside_decoys(self, phrase: Phrase) -> Tensor | None:
        """Return (squares, 1 + decoys): how well the phrase matches, and each of its decoys."""
        texts = self._looked_for(phrase)
        if len(texts) != 1 or not (rivals := decoys(texts[0])) or not self.can_tell:
            return None
        return self.squares.embeddings @ close_ups(self.embedder.clip, [*texts, *rivals]).T

    def random(self, count: int, seed: int, features: Tensor | None = None) -> Tensor:
        """Return random words' standardised scores (N, count), on the squares or these features."""
        texts = close_ups(self.embedder.clip, random_words(count, seed))
        embeddings = self.squares.embeddings if features is None else features @ self._lift
        return maths.standardise(embeddings @ (texts - texts.mean(0) * (count > 1)).T)

    @cached_property
    def averages(self) -> Tensor:
        """Each scored photo's mean window: (photos, F)."""
        rows = scored_rows(self.seen.dataset)
        return torch.cat([self.seen.read(part, WINDOWS).mean(1) for part in rows.split(256)])
