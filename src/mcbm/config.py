"""Every setting, once: these dataclasses are the Python keywords, the flags and the TOML keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le

Count = Annotated[int, Gt(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Share = Annotated[float, Ge(0), Le(1)]
Method = Literal["mcbm", "lf", "vlg", "vlg-ca", "dn"]

SIGLIP = "google/siglip-base-patch16-224"
LEVELS = (5, 10, 15, 20, 25, 30)
"""The sparsities at which a head is kept. Their mean accuracy is the paper's "NCC=avg"."""


@dataclass(frozen=True, kw_only=True)
class Columns:
    image: str | None = None
    """Label table: the column that names the photo."""
    label: str | None = None
    """Label table: the column of class names."""
    split: str | None = None
    """The column that says train, val or test; "" for none."""
    group: str | None = None
    """The column whose groups must each stay in one split; "" for none."""
    match_case: bool = False
    """Label table: keep apart labels that differ only in letter case."""
    boxes: bool = True
    """Where the labels have boxes, make each box an example, in place of the whole photo."""


@dataclass(frozen=True, kw_only=True)
class PreprocessOverrides:
    size: tuple[Count, Count] | Count | None = None
    """The side of the square that the backbone sees, or a height and a width."""
    resize: Annotated[int, Ge(0)] | None = None
    """The short side before the centre crop; 0 squeezes the whole photo in."""
    mean: tuple[float, float, float] | None = None
    """Subtracted from red, green and blue, which run from 0 to 1."""
    std: tuple[Positive, Positive, Positive] | None = None
    """What each channel is then divided by."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = None
    """The resampling filter."""


@dataclass(frozen=True, kw_only=True)
class SaeSettings:
    width: Count | None = None
    """The number of latents. Searched for if not given."""
    penalty: Positive | None = None
    """The L1 coefficient. Searched for if not given."""
    focus: Annotated[float, Ge(0), Le(0.95)] | None = None
    """The least share of the loss for what the black box's head reads. If not given: 0.9 in a
    grounded fit; else 0, as in the paper, or 0.7 where that recovers too little."""
    learning_rate: Positive | None = None
    """Adam's step, held constant. If not given, a fast decaying schedule."""
    epochs: Count | None = None
    """The most passes over the training photos."""
    patience: Count = 50
    """Stop after this many epochs without a better validation loss."""
    normalise: bool = True
    """Centre and scale the features first. The paper does not."""
    tolerance: Share = 0.01
    """The recovered loss that pruning may cost."""


@dataclass(frozen=True, kw_only=True)
class HeadSettings:
    measure: Literal["ncc", "nec"] = "ncc"
    """What --ncc counts: contributing concepts, or non-zero weights per class."""
    tau: Annotated[float, Gt(0), Le(1)] = 0.95
    """The share of a decision that the contributing concepts cover."""
    alpha: Annotated[float, Gt(0), Le(1)] = 0.99
    """The L1 share of the elastic net."""
    balance: bool | None = None
    """Weight the loss by class. If not given: when one class is 5 times another."""


@dataclass(frozen=True, kw_only=True)
class QuestionSettings:
    samples: Count = 500
    """The most active photos to ask about per concept, with as many inactive ones."""
    grid: Annotated[int, Ge(1), Le(10)] = 5
    """Photos per side of a grid; 1 asks about single photos."""
    references: Annotated[int, Ge(0), Le(100)] = 25
    """Top photos shown beside each question; 0 turns the reference grid off."""
    test_share: Annotated[float, Ge(0), Le(0.5)] = 0.2
    """The share of questions spent on test photos, for evaluation only."""
    adaptive: bool = False
    """Ask about the least certain photos, and stop when labels no longer help."""


@dataclass(frozen=True, kw_only=True)
class LlmSettings:
    key_env: str | None = None
    """The environment variable that holds the key for --base-url."""
    input_price: NonNegative | None = None
    """USD per million input tokens."""
    output_price: NonNegative | None = None
    """USD per million output tokens."""
    image_tokens: Count = 765
    """Tokens per picture until the server reports them. If unchanged, a known model's own."""
    max_tokens: Count = 256
    """The longest reply, hidden reasoning included."""
    temperature: NonNegative | None = None
    """If not given: 0, or the model's own where it reasons."""
    reasoning_effort: str | None = None
    """Passed to the server, for example "none"."""
    concurrency: Count = 4
    """The most requests in flight."""
    attempts: Count = 3
    """Tries per question before it is left unanswered."""
    timeout: Positive = 300
    """Seconds to wait for one reply."""
    embedder: str | None = None
    """What merges names: "openai:MODEL", or a local sentence model's id."""
    merge_threshold: Share | None = None
    """The cosine above which two names are one concept."""


@dataclass(frozen=True, kw_only=True)
class BaselineSettings:
    concepts_from: str | None = None
    """lf, vlg: "openai:MODEL" to generate the concept set, or a JSON file of class lists."""
    per_class: Count = 8
    """vlg: the length of a class's list, when it is chosen from the vocabulary."""
    detector: str | None = None
    """vlg: a Grounding DINO model. If not given, --annotator stands in."""
    threshold: Share = 0.15
    """vlg: the detector confidence above which a concept is present."""
    crop_share: Share = 0.5
    """vlg: the share of training photos that also add a crop to a detected box."""
    sae_data: Path | None = None
    """dn: a folder of other photos to train the SAE on."""


@dataclass(frozen=True, kw_only=True)
class Compute:
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """auto uses bfloat16, or int8 for the annotator, where a trial passes. float32 never does."""
    ray: str | None = None
    """Embed photos on Ray: "local", or from inside a cluster "auto" or its HOST:PORT."""


@dataclass(frozen=True, kw_only=True)
class ReadingSettings:
    images: Path | None = None
    """The folder of a label table's photos, if it is not the table's own."""
    skip_unreadable: bool = False
    """Leave out photos that cannot be read, instead of stopping."""
    columns: Columns = Columns()


@dataclass(frozen=True, kw_only=True)
class DataSettings(ReadingSettings):
    test: str | Path | None = None
    """A second data set to test on."""
    seed: Annotated[int, Ge(0), Le(2**31)] = 0
    """The same seed gives the same splits and the same model."""
    bit_depth: Annotated[int, Ge(1), Le(32)] | None = None
    """How many bits a 16-bit or float photo really has, such as 12. If not given, an existing run
    keeps its own, and a new one takes the least that holds the training photos."""
    value_range: tuple[float, float] | None = None
    """The values that are black and white in such photos, in place of a bit depth."""
    bands: tuple[Count, Count, Count] | None = None
    """Of a TIFF with further bands: those that are red, green and blue, from 1. The same band
    three times gives grey."""
    page: Count | Literal["max", "mean"] | None = None
    """Of a TIFF or DICOM stack: the page to read, from 1, or a projection of all."""
    join_near_copies: bool = True
    """Keep photos that look nearly the same, such as frames of a video, in one split."""


@dataclass(frozen=True, kw_only=True)
class BackboneSettings:
    backbone: str = "facebook/dinov2-small"
    """A hub id, a local folder, torchvision:NAME, pytorchcv:NAME or package.module:factory."""
    weights: Path | None = None
    """Your weights for that architecture: safetensors, or a PyTorch state dict."""
    code: str | None = None
    """If --backbone is a folder saved from your own architecture: its package.module:factory."""
    layer: str | None = None
    """The module whose output is the features. If not given, the head's input."""
    preprocess: PreprocessOverrides = PreprocessOverrides()


@dataclass(frozen=True, kw_only=True)
class AnnotatorSettings:
    domain: str | None = None
    """What the photos show, such as "bird species"."""
    annotator: str = "siglip"
    """What labels concepts: siglip, siglip:MODEL, openai:MODEL, hf:MODEL or table:FILE."""
    base_url: str | None = None
    """An OpenAI-compatible server other than OpenAI's."""
    budget: NonNegative | None = None
    """The most USD that this run may spend, earlier attempts included."""
    questions: QuestionSettings = QuestionSettings()
    llm: LlmSettings = LlmSettings()


@dataclass(frozen=True, kw_only=True)
class Settings(Compute, AnnotatorSettings, BackboneSettings, DataSettings):
    normal: str | None = None
    """The class that means that nothing was found, such as "good". Concepts then speak only for
    the other classes, and this one is explained by their absence. "" for none."""
    ncc: Positive = 5
    """How many concepts a decision should rest on."""
    method: Method = "mcbm"
    """M-CBM, or one of the paper's baselines."""
    grounding: Literal["auto", "on", "off"] = "auto"
    """Make each concept read a place in the photo. auto does so if the backbone has a spatial
    map; off is the paper's method, whose maps are estimates."""
    follow: Literal["labels", "black-box"] = "labels"
    """What the head is fitted to. With black-box, it also explains that model's mistakes."""
    classes: Path | None = None
    """A file of class names, one a line, in the order of your model's outputs."""
    probe: bool = False
    """Fit a linear probe even if the backbone has a head that fits."""
    words: bool = True
    """Name concepts where words fit the photos. Without, no image-text model is downloaded or
    loaded, and patterns decide."""
    vocabulary: Path | None = None
    """A file of phrases to name concepts with, in place of the built-in ones."""
    namer: str | None = None
    """What names concepts, if not the annotator."""
    judge: str | None = None
    """A second annotator that checks the names independently."""
    lean: Share | None = None
    """From 0, for words only, to 1, for the highest accuracy. If not given: the most words that
    cost little cross-validated accuracy, or 0.5 with --grounding off."""
    max_concepts: Count | None = None
    """Name only this many latents: those that matter most to the black box."""
    controls: bool = True
    """Run the leakage controls that cost nothing."""
    random_words: bool = False
    """Replace every name with a random word: the paper's leakage experiment."""
    layer_passes: Count = 100
    """The most passes over the features for the probe and the concept layer."""
    sae: SaeSettings = SaeSettings()
    head: HeadSettings = HeadSettings()
    baseline: BaselineSettings = BaselineSettings()


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(BackboneSettings, DataSettings):
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    epochs: Count = 20
    """The most passes over the training photos."""
    patience: Count = 6
    """Stop this many epochs after the best on validation photos, not counting the frozen probe."""
    learning_rate: Positive | None = None
    """AdamW's peak step. If not given: 2e-5, or with batch normalisation 0.5% of the size of a
    typical convolution weight, and 1.5% when training from a named layer."""
    train_from: str | None = None
    """Leave all layers before this one as they are, such as "layer4", which is faster. If not
    given, all layers are trained."""
    batch_size: Annotated[int, Ge(2)] = 32
    """Photos per step."""
    flip_vertical: bool = False
    """Also flip upside down: for photos with no "up", such as dermoscopy."""


@dataclass(frozen=True, kw_only=True)
class AuditSettings(Compute, AnnotatorSettings, DataSettings):
    max_questions: Count = 7000
    """The most photos to ask about, over all concepts and conditions."""
    grids_only: bool = False
    """Ask a language model about grids alone, and not about single photos too, which cost more."""
