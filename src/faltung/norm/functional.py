"""The public norms. They take torch.nn.functional's arguments, and a residual and an activation."""

from torch import Tensor, nn

from faltung.norm.dispatch import call
from faltung.norm.problem import Kind


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | nn.Module | None = None,
) -> Tensor:
    """`activation(F.batch_norm(input, ...) + residual)`, with statistics for each channel.

    Args:
        input: (N, C, ...), in either memory format.
        running_mean: (C,). In training it is updated in place, and may be None.
        running_var: (C,), likewise.
        weight: (C,). It and the other vectors may have another float type than the input.
        bias: (C,).
        training: whether to use the statistics of the input, and not the running ones.
        momentum: the share of the input's statistics in the updated running ones.
        eps: is added to the variance.
        residual: is added before the activation. It broadcasts to the input, and takes its type.
        activation: a name or one of torch's modules, as for `conv2d`.

    Returns:
        A tensor with the input's shape, memory format and type, also under autocast.

    Raises:
        ArgumentError: if an argument does not fit the others, or a mean would be of one value.

    >>> x = torch.tensor([[1.0], [3.0]])
    >>> batch_norm(x, None, None, training=True, eps=0, activation="relu")
    tensor([[0.],
            [1.]])
    """
    fields = (Kind.BATCH, 1, training, momentum, eps)
    return call(fields, activation, input, weight, bias, running_mean, running_var, residual)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | nn.Module | None = None,
) -> Tensor:
    """`activation(F.instance_norm(input, ...) + residual)`, with statistics for each sample and
    channel.

    The input is (N, C, L, ...). `use_input_stats` is the `training` of `batch_norm`, which has the
    other arguments, the result and the errors.

    >>> instance_norm(torch.tensor([[[1.0, 3.0], [10.0, 50.0]]]), eps=0)
    tensor([[[-1.,  1.],
             [-1.,  1.]]])
    """
    fields = (Kind.INSTANCE, 1, use_input_stats, momentum, eps)
    return call(fields, activation, input, weight, bias, running_mean, running_var, residual)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | nn.Module | None = None,
) -> Tensor:
    """`activation(F.group_norm(input, ...) + residual)`, with statistics for each sample and group
    of channels.

    `num_groups` must divide the channels. `batch_norm` has the other arguments, the result and the
    errors.

    >>> x = torch.randn(2, 32, 8, 8).to(memory_format=torch.channels_last)
    >>> y = group_norm(x, 4, activation="silu")
    >>> y.stride() == x.stride()
    True
    """
    fields = (Kind.GROUP, num_groups, True, 0.0, eps)
    return call(fields, activation, input, weight, bias, None, None, residual)
