"""What the public functions accept, and what they say when they do not."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import faltung

pytestmark = pytest.mark.usefixtures("depthwise_at_any_size")
INPUT, WEIGHT = torch.randn(2, 4, 8, 9), torch.randn(4, 1, 3, 3)


def conv(**changes):
    return faltung.conv2d(**{"input": INPUT, "weight": WEIGHT, "groups": 4, **changes})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": INPUT.numpy()}, "input must be a torch.Tensor, not ndarray"),
        ({"weight": None}, "weight must be a torch.Tensor, not NoneType"),
        ({"bias": 1.0}, "bias must be a torch.Tensor, not float"),
        ({"input": INPUT[0, 0]}, r"input must have 4 dimensions.*\(8, 9\)"),
        ({"input": INPUT[:, :3]}, "input must have 4 channels.*has 3"),
        ({"input": INPUT[:, :, :0]}, "input may be empty only in batch or channels"),
        ({"input": INPUT[..., :2], "stride": 2}, r"weight must fit in the padded input.*\(8, 2\)"),
        ({"weight": WEIGHT.double()}, "weight must have input's dtype torch.float32"),
        ({"weight": WEIGHT.to("meta")}, "weight must be on input's device cpu, not meta"),
        ({"weight": WEIGHT[0]}, "weight must have 4 dimensions"),
        ({"bias": torch.ones(3)}, r"bias must have shape \(4,\)"),
        ({"residual": torch.ones(5)}, r"residual must broadcast to .*\(2, 4, 6, 7\)"),
        ({"stride": 0}, "stride must be at least 1, not 0"),
        ({"stride": 1.5}, "stride takes integers, not 1.5"),
        ({"stride": (1, 1, 1)}, "stride must be one int, or a sequence of length 2"),
        ({"dilation": {1}}, "dilation takes integers"),
        ({"padding": 2**62}, "padding must be at most 2147483647"),
        ({"padding": 2**31 - 1}, "which no memory holds"),
        ({"input": INPUT.to_sparse()}, "input must be dense"),
        ({"groups": 3}, "multiple of groups=3"),
        ({"padding": -1}, "padding must be at least 0, not -1"),
        ({"padding": "full"}, "padding must be one of 'valid', 'same', not 'full'"),
        ({"padding": [(1, 2, 3), 0]}, r"padding must pair up as \(before, after\)"),
        ({"padding": 8, "padding_mode": "reflect"}, "padding can be at most 7"),
        ({"padding": 9, "padding_mode": "circular"}, "padding can be at most 8"),
        ({"padding_mode": "mirror"}, "padding_mode must be one of 'zeros', .*not 'mirror'"),
        ({"activation": torch.relu}, "activation must be one of None, 'relu'"),
        ({"algorithm": "strassen"}, "algorithm must be one of 'auto', .*not 'strassen'"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(faltung.ArgumentError, match=message) as caught:
        conv(**changes)
    assert isinstance(caught.value, ValueError)
    assert isinstance(caught.value, RuntimeError)


def test_bad_arguments_of_the_other_passes():
    with pytest.raises(faltung.ArgumentError, match="output_padding must be less than stride"):
        faltung.conv_transpose2d(INPUT, WEIGHT, stride=2, output_padding=2, groups=4)
    with pytest.raises(faltung.ArgumentError, match="padding must leave some output"):
        faltung.conv_transpose2d(INPUT, WEIGHT, padding=5, groups=4)
    with pytest.raises(faltung.ArgumentError, match=r"grad_output must have .*\(2, 4, 6, 7\)"):
        faltung.conv2d_weight(INPUT, WEIGHT.shape, INPUT, groups=4)
    with pytest.raises(faltung.ArgumentError, match="weight_size must be a shape"):
        faltung.conv2d_weight(INPUT, WEIGHT, INPUT, groups=4)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"weight": torch.ones(4, 2, 3, 3), "groups": 2}, "one input or one output channel"),
        ({"input": INPUT.double(), "weight": WEIGHT.double()}, "not torch.float64"),
        ({"dilation": 5000, "padding": 5000}, r"no filter that spans as much as \(10001, 10001\)"),
        ({"stride": 9}, "strides up to 8, not 9"),
        ({"weight": torch.ones(4, 1, 65, 65), "padding": 32}, "at most 4096 taps"),
    ],
)
def test_a_named_algorithm_never_falls_back(changes, reason):
    with pytest.raises(faltung.ArgumentError, match=reason):
        conv(algorithm="depthwise", **changes)
    torch.testing.assert_close(conv(**changes), conv(algorithm="torch", **changes))


@pytest.mark.parametrize(
    "stride", [2, (2,), [2, 2], np.int64(2), np.array([2, 2]), torch.Size([2, 2])]
)
def test_spellings_of_a_size(stride):
    for _ in range(2):
        torch.testing.assert_close(conv(stride=stride), F.conv2d(INPUT, WEIGHT, stride=2, groups=4))


@pytest.mark.parametrize("algorithm", ["depthwise", "torch"])
@pytest.mark.parametrize(
    ("size", "taps", "stride", "sides"),
    [
        (8, 3, 2, (0, 1)),
        (9, 3, 2, (1, 1)),
        (8, 4, 1, (1, 2)),
        (10, 5, 3, (2, 2)),
        (8, 1, 3, (0, 0)),
    ],
)
def test_same_padding_puts_the_odd_element_after(algorithm, size, taps, stride, sides):
    input, weight = torch.randn(1, 1, size), torch.randn(1, 1, taps)
    output = faltung.conv1d(input, weight, None, stride, "same", algorithm=algorithm)
    torch.testing.assert_close(output, F.conv1d(F.pad(input, sides), weight, None, stride))
    back = faltung.conv_transpose1d(output, weight, None, stride, "same", algorithm=algorithm)
    assert back.shape[2] == output.shape[2] * stride


@pytest.mark.parametrize("algorithm", ["depthwise", "torch"])
def test_output_padding_within_the_dilation(device, algorithm):
    arguments = (INPUT.to(device), WEIGHT.to(device).requires_grad_(), None, 1, 1, 2, 4, 3)
    outputs = (
        faltung.conv_transpose2d(*arguments, algorithm=algorithm),
        F.conv_transpose2d(*arguments),
    )
    torch.testing.assert_close(*outputs)
    gradients = (torch.autograd.grad(output.square().mean(), arguments[1]) for output in outputs)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("algorithm", ["depthwise", "torch"])
def test_unbatched_and_empty_inputs(device, algorithm):
    weight = WEIGHT.to(device, copy=True).requires_grad_()
    for input in (INPUT[0].to(device), INPUT[:0].to(device)):
        output = conv(input=input, weight=weight, algorithm=algorithm)
        expected = F.conv2d(input, weight, groups=4)
        torch.testing.assert_close(output, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(t.sum(), weight) for t in (output, expected))
        )


def test_views_whose_values_are_not_what_memory_holds(device):
    weight = WEIGHT.to(device)
    negated = torch.complex(INPUT, INPUT).to(device).conj().imag
    for input in (negated, INPUT[:1, :1, :1].to(device).expand(INPUT.shape)):
        output = conv(input=input, weight=weight, algorithm="depthwise")
        torch.testing.assert_close(output, F.conv2d(input, weight, groups=4))


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_weight_gradients_match_torch(device, dims):
    input, gradient = (torch.randn(2, 4, *[size] * dims, device=device) for size in (9, 5))
    arguments = (input, (4, 1, *[3] * dims), gradient, 2, 1, 1, 4)
    result = getattr(faltung, f"conv{dims}d_weight")(*arguments, algorithm="depthwise")
    expected = getattr(torch.nn.grad, f"conv{dims}d_weight")(*arguments)
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-5)


def test_an_option_held_in_a_tensor_is_read_on_every_call():
    padding = torch.tensor(1)
    assert conv(padding=padding).shape[2] == 8
    assert conv(padding=padding.add_(1)).shape[2] == 10
