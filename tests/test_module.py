"""The model as a torch module."""

import pytest
import torch

import mcbm
from mcbm.features.place import Place
from mcbm.model.layer import ConceptLayer, Layer, Probes


@pytest.fixture
def model(fitted):
    return mcbm.load(fitted)


@pytest.fixture
def photo(photos):
    return photos / "test" / "alfa" / "alfa-test0.png"


def test_a_loaded_state_changes_forward_predict_and_explain_alike(model, photo):
    state = {
        name: value.roll(1, 0) if "_head" in name and value.ndim else value
        for name, value in model.state_dict().items()
    }
    model.load_state_dict(state)
    chances = model(model.preprocess(photo)[None]).softmax(1)[0]
    why = model.explain(photo)
    assert model.classes[chances.argmax()] == why.label == "bravo"
    assert why.probability == pytest.approx(float(chances.max()))
    assert [model.predict(photo, ncc=n)[0].label for n in (None, 10)] == ["bravo"] * 2


def test_a_state_dict_of_the_first_release_loads(model, photo):
    kept = ("_backbone.", "_layer.weight", "_layer.bias", "_head.weight", "_head.bias")
    state = {name: value for name, value in model.state_dict().items() if name.startswith(kept)}
    model.load_state_dict(state | {name: state[name].roll(1, 0) for name in kept[3:]})
    assert model.predict(photo)[0].label == "bravo"


def test_hooks_reach_predict_and_explain(model, photo):
    with model.register_forward_hook(lambda _, __, logits: logits.roll(2, 1)):
        assert model.predict(photo)[0].label == model.explain(photo).label == "charlie"
    layer = next(module for module in model.modules() if isinstance(module, ConceptLayer))
    with layer.register_forward_hook(lambda _, __, values: 0 * values + 1.5):
        assert set(model.predict(photo)[0].concepts.values()) == {1.5}
        assert {c.value for c in model.explain(photo).contributions} == {1.5}


@pytest.mark.parametrize(("dtype", "slack"), [(torch.float64, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("kind", ["fitted", "grounded"])
def test_to_converts_every_weight(dtype, slack, kind, request, pair_photos):
    model, photo = mcbm.load(request.getfixturevalue(kind)), min(pair_photos.rglob("*.png"))
    expected = model.explain(photo)
    model.to(dtype)
    assert {t.dtype for t in model.state_dict().values() if t.is_floating_point()} == {dtype}
    assert model.explain(photo).probability == pytest.approx(expected.probability, abs=slack)
    assert model.explain(photo)._repr_png_().startswith(b"\x89PNG")


def test_the_concept_layer_reads_region_features_after_pooled_ones():
    one, second = torch.ones(2), torch.tensor([1])
    probes = [Probes(Place.of(1), second, torch.tensor([[1.0, 2]]), second < 0, torch.ones(1))]
    weight = torch.tensor([[1.0, 1], [0, 0]])
    layer = ConceptLayer(Layer(weight, 0 * one, one, -one, one, probes=probes))
    pooled, regions = torch.tensor([[1.0, 2]]), torch.tensor([[[9.0, 9], [3, 4]]])
    assert layer(pooled, regions).tolist() == [[3, 11]]
    assert layer(torch.cat([pooled, regions.flatten(1)], dim=1)).tolist() == [[3, 11]]
