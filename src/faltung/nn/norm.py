"""Torch's norm modules on faltung's kernels: same arguments, same `state_dict`.

Torch's own `forward` runs, with all of its bookkeeping. Where our kernels pay, it runs under
`NormRerouting`, which takes over its one call of torch.nn.functional.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Proxy

from faltung.nn.rerouting import NormRerouting
from faltung.nn.stand_in import StandIn, export_as_torchs, record_module, trace_again
from faltung.norm import Kind, pays
from faltung.runtime.modes import is_python_subclass
from faltung.runtime.torch_compat import missing

KINDS: dict[Any, str] = {
    (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d): Kind.BATCH,
    (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d): Kind.INSTANCE,
    (nn.GroupNorm,): Kind.GROUP,
}


def rerouting(module: Any, kind: str, input: Any) -> NormRerouting | None:
    """The mode under which a norm module should run this input, if any."""
    if is_compiling() or not (type(input) is Tensor or is_python_subclass(type(input))):
        return None
    keeps_format = module._channels_last and kind != Kind.BATCH  # Torch's batch norm keeps it.
    if not (keeps_format or pays(kind, input, module.training, keeps_format)):
        return None
    # A cumulative average has a new momentum in each step, which would need a new plan.
    return None if kind == Kind.BATCH and module.momentum is None else NormRerouting(keeps_format)


class _Norm(StandIn):
    _kind: str

    def forward(self, input: Tensor) -> Tensor:
        if mode := rerouting(self, self._kind, input):
            with mode:
                return super().forward(input)
        if type(input) is not Tensor:
            if isinstance(input, Proxy):
                return self._traced(input)
            export_as_torchs()
        return super().forward(input)

    def _traced(self, input: Any) -> Any:
        if self._steps_aside_for(input):
            return trace_again(self, input)
        return super().forward(input) if input.tracer.root is self else record_module(self, input)


class _BatchNorm(_Norm):
    _kind = Kind.BATCH

    def forward(self: Any, input: Tensor) -> Tensor:
        """In inference it finds its tensors faster than torch does, which pays for our choosing."""
        is_plain = type(input) is Tensor and not (self.training or missing or is_compiling())
        if is_plain and not pays(Kind.BATCH, input, False, False):
            buffers, parameters = self._buffers, self._parameters
            mean, variance = buffers.get("running_mean"), buffers.get("running_var")
            weight, bias = parameters.get("weight"), parameters.get("bias")
            if not (mean is None or variance is None or weight is None or bias is None):
                self._check_input_dim(input)
                return F.batch_norm(input, mean, variance, weight, bias, False, 0.0, self.eps)
        return super().forward(input)


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on `faltung.batch_norm`.

    It takes torch's arguments, and input (N, C) or (N, C, L). See `BatchNorm2d`.

    >>> BatchNorm1d(4)(torch.randn(2, 4, 5)).shape
    torch.Size([2, 4, 5])
    """


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on `faltung.batch_norm`.

    It is a subclass of torch's, with the same arguments, errors and `state_dict`. It maps
    (N, C, H, W) to the same shape, with the type and the strides that torch's module would give.
    It leaves the call to torch where that is as fast, as on a CPU and for small inputs.

    >>> BatchNorm2d(4)(torch.randn(2, 4, 5, 6)).shape
    torch.Size([2, 4, 5, 6])
    """


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on `faltung.batch_norm`.

    It takes torch's arguments, and input (N, C, D, H, W). See `BatchNorm2d`.

    >>> BatchNorm3d(4)(torch.randn(2, 4, 3, 5, 6)).shape
    torch.Size([2, 4, 3, 5, 6])
    """


class InstanceNorm1d(_Norm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on `faltung.instance_norm`.

    It takes torch's arguments, and input (N, C, L). See `BatchNorm2d`.

    >>> InstanceNorm1d(4)(torch.randn(2, 4, 5)).shape
    torch.Size([2, 4, 5])
    """

    _kind = Kind.INSTANCE


class InstanceNorm2d(_Norm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on `faltung.instance_norm`.

    It takes torch's arguments, and input (N, C, H, W). See `BatchNorm2d`.

    >>> InstanceNorm2d(4)(torch.randn(2, 4, 5, 6)).shape
    torch.Size([2, 4, 5, 6])
    """

    _kind = Kind.INSTANCE


class InstanceNorm3d(_Norm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on `faltung.instance_norm`.

    It takes torch's arguments, and input (N, C, D, H, W). See `BatchNorm2d`.

    >>> InstanceNorm3d(4)(torch.randn(2, 4, 3, 5, 6)).shape
    torch.Size([2, 4, 3, 5, 6])
    """

    _kind = Kind.INSTANCE


class GroupNorm(_Norm, nn.GroupNorm):
    """`torch.nn.GroupNorm` on `faltung.group_norm`.

    It takes torch's arguments, and input (N, C, ...). See `BatchNorm2d`.

    >>> GroupNorm(2, 4)(torch.randn(2, 4, 5, 6)).shape
    torch.Size([2, 4, 5, 6])
    """

    _kind = Kind.GROUP
