"""The constants that shape a fit's results, each with its reason. They are in every stage's key.

Those that a stored model reads when it predicts must never change, and stand beside their code.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class _Regions:
    """Clustering cells into regions."""

    photos: int = 512  # A sample, so that the cost does not grow with the data.
    clusters: int = 40  # Enough to part the subject from its backgrounds.
    subject_clusters: int = 28  # So that a part as small as a bill gets one of its own.
    axes: int = 384  # Of the cells; this bounds the stored features of a wide backbone.
    common: float = 0.4  # A cluster on the subject shows in at least this share of photos,
    compact: float = 2.3  # and is at most this many times as spread as the tightest one.
    narrow: int = 8  # A region of more clusters hides parts, so those stay regions too.


@dataclass(frozen=True)
class _Gate:
    """Finding the windows that matter to the black box."""

    squares: int = 400  # Each costs a pass of the backbone.
    per_photo: int = 4  # More squares of one photo would repeat each other.
    side: float = 1 / 4  # Of the crop: a window with a margin, so that its look is gone.
    blur: float = 1 / 20  # Of the crop; it removes detail and adds no foreign colour.
    trusted: float = 0.4  # Under this held-out correlation, a gate would shut windows by chance.
    focus: float = 0.7  # While learning; else patterns also fire beside a small thing.


@dataclass(frozen=True)
class _Patterns:
    """Learning detectors of one look in one small place."""

    photos: int = 2500  # A sample, so that the cost does not grow with the data.
    photos_per_class: int = 25  # With many classes, each still needs its examples,
    most_photos: int = 6000  # as far as their windows fit in memory,
    fewest_per_class: int = 3  # and none may go without.
    width_per_class: int = 5  # About as many latents as a decision has reasons.
    widths: tuple[int, int] = (32, 1024)  # Few classes still have many looks; more is slow.
    kept_windows: int = 20  # Of a photo's 49, for speed; the gate all but shuts the others.
    drawn: int = 20_000  # Windows for the autoencoder: 20 a latent at its widest.
    abnormal: int = 4  # Beside a normal class: the windows of a photo that may hold its defect,
    defects_per_class: int = 12  # and the latents for each other class.
    typical: int = 40  # The windows whose mean is a pattern's look, when a fold learns it again.
    active: int = 2  # Latents a window; so few make each latent one look.
    sae_steps: int = 200  # Its latents are only the start of the tuning,
    sae_batch: int = 256  # so small batches
    sae_rate: float = 5e-3  # and long steps will do.
    sharpness: float = 12.0  # Log-odds per unit of cosine; half of it cost a point on flowers.
    steps: int = 150  # Of the tuning; untuned latents decide far worse.
    batch: int = 128  # Photos a step, so that the cost does not grow with the data.
    rate: float = 1e-2  # Small beside a unit direction, so a pattern keeps its look.
    head_rate: float = 0.05  # The throwaway head has further to go.
    dropout: float = 0.3  # So that no class rests on one pattern.
    deciding: int = 2  # Beside a normal class only a photo's best patterns learn from it,
    boost: float = 1.8  # and they count for more, since they are so few.
    ridge: float = 0.2  # Holds a pattern near its latent.
    found: float = 0.25  # Present from about one window in three that surely has the look.
    softness: float = 1.0  # A pattern levels off less than a name: its strength tells classes.
    lies_in: float = 0.7  # It takes a region's name only if that holds this share of its peaks,
    small: float = 0.25  # and is under this share of the crop, so that it says something.


@dataclass(frozen=True)
class _Overall:
    """Whole-photo patterns, which are there for accuracy."""

    focus: float = 0.9  # Else most latents go to what the black box's head ignores.
    softness: float = 0.25  # They hardly level off, which would cost accuracy.
    typical_odds: float = 3.0  # A latent at its usual strength is present with 95%.


@dataclass(frozen=True)
class _Scoring:
    """An image-text model's chances for phrases."""

    photos: int = 1000  # A sample, so that the cost does not grow with the data.
    photos_per_class: int = 20  # Enough to tell how usual a name is in each.
    squares: int = 1200  # Each costs a pass; three a feature hold the regression steady.
    per_photo: int = 3  # More squares of one photo would repeat each other.
    sides: tuple[int, int] = (4, 7)  # In sixteenths, less the last: a window with some context.
    centred: float = 0.75  # Of a word's mean score; full centring boosts absent words.
    temperature: float = 0.005  # Cosines of words differ by only hundredths.
    likely: float = 0.16  # The share for a chance of a half; true words share a window.
    family: int = 6  # A lone phrase counts as this many words, to compete with families.
    detail: float = 0.5  # The trust in the colour of a part that is smaller than a cell.
    trace: float = 0.02  # Added to each colour's share of pixels, so that none is ruled out.
    present: float = 1 / 3  # Looks compete, so few reach a chance of a half.
    clearly: float = 0.4  # Only photos above this count towards admission,
    clearly_not: float = 0.25  # and test photos between the two are left unlabelled.


@dataclass(frozen=True)
class _Naming:
    """Which phrases are proposed, and which are admitted."""

    top_photos: int = 20  # About one class's photos, on which a pattern is surely present.
    named_from: float = 0.25  # A phrase with a lower chance on those is not true of them.
    per_pattern: int = 24  # Generous, since admission and the head choose among them.
    short: int = 100  # A vocabulary of up to this many phrases is cheap to try whole.
    often: float = 0.25  # A class has a field or setting if this share of its photos shows it.
    synonym: float = 0.7  # A phrase this close to a class's name would give the class away.
    fits: float = 0.65  # Deviations by which a fitting vocabulary beats every random word.
    shuffles: int = 200  # Enough to estimate the next quantile.
    lucky: float = 0.98  # So that 2% of the names that no detector can learn pass.
    needed_share: float = 0.02  # Of the photos; a rarer name cannot be checked,
    fewest: int = 3  # nor can one on fewer photos than this,
    most_needed: int = 12  # but this many always do, since one class of many may have it.
    matters: float = 0.55  # Of the average gate; below it, a name is of the background.


@dataclass(frozen=True)
class _Detectors:
    """The ridge penalties. Those of regions are multiples of `ridge`."""

    ridge: float = 2.5  # For features of about unit length.
    for_scores: float = 1.0  # An image-text model's scores are noisy.
    for_answers: float = 0.5  # Answers deserve more trust.
    for_squares: float = 1.5  # From a square's features to its embedding, or to its effect.
    for_windows: float = 2e-6  # Slight, since there are 49 labels a photo.


@dataclass(frozen=True)
class _Twins:
    """When two concepts are one reason."""

    together: float = 0.85  # Their correlation; at 0.9 a reader already sees a repetition.
    near: float = 0.15  # Of the crop: their peaks are in the same or in adjoining windows,
    often: float = 0.5  # in most of the photos that have both.
    within: float = 0.75  # One lies within another that is in this share of its photos.
    says_more: float = 2.0  # The favour for "brown fur" over "fur".


@dataclass(frozen=True)
class _Prices:
    """What the head pays for a weight."""

    usual: float = 0.25  # A name that is rarer in a class would be a false reason for it.
    rare: float = 0.1  # Only a name that a class hardly has may count against it,
    against: float = 20.0  # and dearly, since "not red" tells a reader little.
    more_usual: float = 0.2  # A name that differs less between classes would only fit noise.
    # A ridge, divided by photos times classes. Patterns are tuned to part the head's own photos, so
    # without it a weight can grow without bound. It gains a point on things and on blood.
    ridge: float = 6.0
    doubt: float = 0.01  # Label smoothing, which keeps a normal class's scale finite.
    without_words: float = 0.6  # The lean; under 1, so that words taught later are preferred.
    # Closer together where the accuracy starts to fall.
    leans: tuple[float, ...] = (1.0, 0.7, 0.56, 0.49, 0.44, 0.4, 0.36, 0.33, 0.3, 0.27, 0.24, 0.0)
    # Just over 1 offsets that the head overrates tuned patterns.
    overall: tuple[float, ...] = (1.1, 0.4, 0.0)
    most_lost: float = 0.02  # Of the accuracy, by words; with a margin, new photos keep 97%.
    most_lost_overall: float = 0.045  # The same where they replace reasons that have no place.
    more_mistakes: float = 0.5  # Nor may words add more than this share to the mistakes.
    few: int = 4  # But a sign test cannot tell so few lost photos from chance,
    few_share: float = 0.03  # so they are free, up to this share of all.
    folds: int = 5  # Each learns its own patterns, so more would be slow.
    spare_patterns: int = 48  # Kept though unused, for denser heads and for edits.


@dataclass(frozen=True)
class _Paper:
    """The paper's method: what it sets by hand, and its use with an image-text model."""

    penalties: tuple[float, ...] = (0.4, 0.2, 0.1, 0.05)  # Of the autoencoder, the sparsest first.
    good_enough: float = 0.97  # The recovered loss at which the search ends.
    worthwhile: float = 0.02  # The gain in it that justifies a denser or a wider one.
    most_active: int = 40  # The L0 of the paper's largest autoencoder.
    poor: float = 0.93  # Below this, the latents have missed what the head reads,
    focus: float = 0.7  # so that gets this share of the loss.
    near_misses: float = 0.25  # More makes names describe the difference, not the photos.
    clearly_seen: float = 2.0  # A word that the model sees varies this much more than others.
    surely_present: float = 0.7  # Of the best phrase's lead over random words.
    references: float = 0.35  # Their weight; under a half, so that the name decides.
    passes: float = 0.65  # The ROC-AUC of a name on photos that did not choose it.
    nearly_as_good: float = 0.7  # Of the best fit; such a name is taken to avoid a merge.
    indispensable: float = 1 / 3  # The share of latents that accuracy needs, however named.
    twins: float = 0.9  # Two decoder rows this close are one feature.
    lean: float = 0.5  # Half-way from a name's scores to its latents.
    latent_share: float = 0.7  # At a lean of 1, the name still has a say.
    slope: float = 0.4  # Gentle, so that the layer learns the order of present photos too.
    for_scores: float = 0.3  # The ridge; soft labels hold the weights back by themselves.
    for_answers: float = 1.0  # The ridge of a unit Gaussian prior.


@dataclass(frozen=True)
class Recipe:
    regions: _Regions = _Regions()
    gate: _Gate = _Gate()
    patterns: _Patterns = _Patterns()
    overall: _Overall = _Overall()
    scoring: _Scoring = _Scoring()
    naming: _Naming = _Naming()
    detectors: _Detectors = _Detectors()
    twins: _Twins = _Twins()
    prices: _Prices = _Prices()
    paper: _Paper = _Paper()


RECIPE = Recipe()
