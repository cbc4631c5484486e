"""The general vocabulary, and which of a vocabulary's words a data set rules out."""

import zlib

import pytest
import torch
from PIL import Image

import mcbm
from mcbm import maths
from mcbm.words.subjects import fields_of_classes, vocabulary_fits
from mcbm.words.vocabulary import ANYTHING, Phrase, family, general, kinds_of, load_vocabulary


class KnownWords:
    """An image-text model in which every text has a random direction of its own."""

    def texts(self, texts):
        seeds = (zlib.crc32(text.encode()) for text in texts)
        rows = [torch.randn(2048, generator=maths.generator(seed)) for seed in seeds]
        return torch.nn.functional.normalize(torch.stack(rows))


def test_the_general_vocabulary_is_large_and_says_colours_only_of_its_parts():
    known = general()
    assert len(known.words) > 2000 and load_vocabulary(None).grounded == known.phrases
    assert {phrase.field for phrase in known.phrases} <= {"", *known.fields}
    for phrase in filter(lambda entry: entry.colour, known.phrases):
        if phrase.field != "drawings":  # A drawn figure is all that its picture shows.
            assert phrase.thing in known.families and phrase.thing not in ANYTHING


def test_a_users_word_gets_the_general_family_of_its_name():
    assert "spokes" in family(Phrase("Wheels")) and "stripes" in family(Phrase("a stripe"))
    assert family(Phrase("spokes")) == ("spokes",)


def test_a_file_may_have_families_and_a_field(tmp_path):
    text = '[[group]]\nfield = "{}"\n[group.families]\nbarb = ["hook", "spur"]'
    (tmp_path / "own.toml").write_text(text.format("plants"))
    (barb,) = load_vocabulary(None, tmp_path / "own.toml").grounded
    assert (family(barb), barb.field) == (("barb", "hook", "spur"), "plants")
    (tmp_path / "own.toml").write_text(text.format("plant"))
    with pytest.raises(mcbm.McbmError, match=r"field is 'plant'.*plants"):
        load_vocabulary(None, tmp_path / "own.toml")


def test_a_field_is_that_of_the_classes_that_show_its_subjects():
    clip, shown = KnownWords(), ["a horse", "a dog", "a microscope image"]
    photos = clip.texts([f"a photo of {subject}." for subject in shown])
    fields = fields_of_classes(clip, photos, torch.arange(3))
    flags = {name: fields[name].tolist() for name in ("hoofed", "everyday", "plants", "")}
    assert [sum(flag) for flag in flags.values()] == [1, 2, 0, 3] and flags["hoofed"][0]


@pytest.mark.parametrize(
    ("phrase", "subject", "fits"),
    [("a crest", "a bird", True), ("a nucleus", "a bird", False), ("a crest", "a surface", False)],
)
def test_a_vocabulary_fits_if_its_words_and_its_subject_are_seen(phrase, subject, fits):
    clip, prompts = KnownWords(), [f"a photo of something with {phrase}.", f"a photo of {subject}."]
    photos = clip.texts(prompts).sum(0, keepdim=True) / 2**0.5
    assert vocabulary_fits(clip, photos, torch.arange(1), load_vocabulary("birds")) == fits


@pytest.mark.slow
def test_no_colour_is_said_of_grey_photos_and_the_summary_says_what_was_refused(
    own_photos, by_default, cli, tmp_path
):
    for path in own_photos.rglob("*.png"):
        Image.open(path).convert("L").save(path)
    (tmp_path / "own.txt").write_text("grey paint\nblack patch\nred colour")
    settings = by_default | {"vocabulary": tmp_path / "own.txt", "out": tmp_path / "run"}
    out = cli("fit", own_photos, **settings)[1]
    assert {concept["kind"] for concept in mcbm.Run(tmp_path / "run").concepts()} == {"pattern"}
    assert "'grey paint', 'black patch', 'red colour'" in out and "teach it" in out


def test_a_users_plain_phrase_is_a_kind_of_the_thing_that_it_ends_in(tmp_path):
    (tmp_path / "phrases.txt").write_text("white petals\nruffled petals\nleaves like petals do")
    phrases = load_vocabulary(None, tmp_path / "phrases.txt").phrases
    assert kinds_of("petals", phrases) == ["white petals", "ruffled petals"]
