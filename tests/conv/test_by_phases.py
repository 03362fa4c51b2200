import pytest
import torch
from helpers import Layer, assert_close, lay_out

from faltung.conv import reference, select
from faltung.conv.algorithms.vendor import phases
from faltung.conv.problem import Pass
from faltung.fusion.activations import Activation

SOME = {"groups": 1, "outputs": 5}


@pytest.fixture
def prepared(monkeypatch):
    """The problems that were restated, however small."""
    problems, dgrad = [], phases.dgrad
    monkeypatch.setattr(select, "ALGORITHMS", {"torch": select.ALGORITHMS["torch"]})
    monkeypatch.setattr(phases, "_FEWEST_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(phases, "dgrad", lambda *given: problems.append(given[0]) or dgrad(*given))
    return problems


@pytest.mark.parametrize("layout", ["first", "last", "sliced"])
@pytest.mark.parametrize(
    "layer",
    [
        Layer((11, 10, 13), 6, 2, **SOME),
        Layer((14, 17), (4, 3), (2, 3), padding=1, inputs=3, **SOME),
        Layer((9, 12), (3, 4), (1, 4), padding=((2, 2), (0, 0)), inputs=2, **SOME),
        Layer((23,), 4, 2, padding=3, inputs=8, **SOME),
    ],
)
def test_a_transposed_convolution_by_phases(layer, layout, prepared):
    geometry = layer.geometry
    output, weight = (
        lay_out(torch.randn(shape), layout).requires_grad_()
        for shape in (geometry.output_shape, geometry.weight_shape)
    )
    bias, residual = torch.randn(layer.inputs), torch.randn(layer.size)
    sizes = (geometry.stride, geometry.before, geometry.unread)
    results = [
        layer.function("conv_transpose{}d")(
            output, weight, bias, *sizes, residual=residual, activation="sigmoid", algorithm=name
        )
        for name in ("auto", "torch")
    ]
    assert len(prepared) == 1
    tensors = (output, weight, bias, residual, Activation("sigmoid"))
    assert_close(results[0], reference.compute(Pass.DGRAD, geometry, *tensors))
    assert results[0].movedim(1, -1 if layout == "last" else 1).is_contiguous()
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), (output, weight)) for x in results))
