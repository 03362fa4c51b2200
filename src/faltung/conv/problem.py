"""What is to be computed, as hashable values with no data in them."""

import enum
import math
from typing import NamedTuple

import torch

from faltung.fusion import stages
from faltung.fusion.activations import IDENTITY, Activation
from faltung.fusion.stages import Epilogue, Prologue
from faltung.runtime import cache
from faltung.runtime.axis import Axis
from faltung.runtime.borders import Border
from faltung.runtime.layout import Operand, Shape
from faltung.runtime.plan import Buffer
from faltung.runtime.sizes import reach, window_count


class Pass(enum.StrEnum):
    """A convolution ties an input, a weight and an output together. A pass computes one of them."""

    FPROP = "forward"
    DGRAD = "input gradient"  # which is a transposed convolution
    WGRAD = "weight gradient"


# The two tensors that a pass reads, and the one that it writes. In dgrad and wgrad, "output" is the
# output's gradient.
ROLES = {
    Pass.FPROP: ("input", "weight", "output"),
    Pass.DGRAD: ("output", "weight", "input"),
    Pass.WGRAD: ("input", "output", "weight"),
}


class Mode(enum.Enum):
    EAGER = "eager"
    COMPILED = "compiled"  # Torch's compiler chooses layouts, and fuses what we leave to it.
    FROZEN = "frozen"  # The weight never changes, and images and volumes stay channels last.


class Geometry(NamedTuple):
    """A convolution in 1, 2 or 3 dimensions, always described in its forward direction.

    Along each axis, tap t of output i reads the input at `i * stride + t * dilation - before`.
    """

    input_shape: Shape
    weight_shape: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    after: Shape  # Negative only where a transposed convolution's output_padding makes it so.
    groups: int
    border: Border
    is_local: bool = False  # If so, each output position has a weight of `weight_shape`.

    @property
    def dims(self) -> int:
        return len(self.stride)

    @property
    def axes(self) -> list[Axis]:
        sizes = (self.input_shape[2:], self.output_shape[2:], self.filter_size)
        columns = zip(*sizes, self.stride, self.dilation, self.before, strict=True)
        return [Axis(*axis, padding=before, border=self.border) for *axis, before in columns]  # type: ignore[misc]

    @property
    def filter_size(self) -> Shape:
        return self.weight_shape[2:]

    @property
    def inputs_per_group(self) -> int:
        return self.weight_shape[1]

    @property
    def outputs_per_group(self) -> int:
        return self.weight_shape[0] // self.groups

    @property
    def is_depthwise(self) -> bool:
        return self.inputs_per_group == 1 or self.outputs_per_group == 1

    @property
    def reach(self) -> Shape:
        """The filter's size with its dilation."""
        return tuple(reach(*axis) for axis in zip(self.filter_size, self.dilation, strict=True))

    @property
    def strides_tile_the_filter(self) -> bool:
        """Whether there is a stride, and each of its phases meets equally many taps."""
        axes = zip(self.filter_size, self.stride, strict=True)
        is_strided = max(self.stride) > 1 and max(self.dilation) == 1
        return is_strided and all(taps % stride == 0 for taps, stride in axes)

    @property
    def padded_size(self) -> Shape:
        sides = zip(self.before, self.input_shape[2:], self.after, strict=True)
        return tuple(before + size + after for before, size, after in sides)

    @property
    def output_shape(self) -> Shape:
        axes = zip(self.padded_size, self.reach, self.stride, strict=True)
        size = tuple(window_count(*axis) for axis in axes)
        return (self.input_shape[0], self.weight_shape[0], *size)

    @property
    def full_weight_shape(self) -> Shape:
        return (*self.output_shape[2:], *self.weight_shape) if self.is_local else self.weight_shape

    @property
    def unread(self) -> Shape:
        """How much padded input lies past the last window."""
        axes = zip(self.padded_size, self.reach, self.stride, strict=True)
        return tuple((padded - reach) % stride for padded, reach, stride in axes)

    @property
    def output_padding(self) -> Shape:
        """That of a transposed convolution whose `padding` is `before`."""
        axes = zip(self.unread, self.before, self.after, strict=True)
        return tuple(unread + before - after for unread, before, after in axes)

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.output_shape) * math.prod(self.weight_shape[1:])

    def result_shape(self, pass_: Pass) -> Shape:
        if pass_ == Pass.FPROP:
            return self.output_shape
        return self.input_shape if pass_ == Pass.DGRAD else self.full_weight_shape


class Problem(NamedTuple):
    """One pass over particular tensors, with what is fused around it."""

    pass_: Pass
    geometry: Geometry
    input: Operand
    weight: Operand
    output: Operand
    prologue: Prologue = Prologue()  # of the source
    epilogue: Epilogue = Epilogue()  # of the result
    allows_tf32: bool = False
    mode: Mode = Mode.EAGER

    @classmethod
    def of(
        cls,
        pass_: Pass,
        geometry: Geometry,
        source: Operand,
        other: Operand,
        channels_last: bool | None = None,
    ) -> "Problem":
        """For the two tensors that the pass reads. The result is dense, in the source's format."""
        shape = geometry.result_shape(pass_)
        if channels_last is None:
            is_filters = pass_ == Pass.WGRAD and geometry.is_depthwise
            channels_last = source.is_channels_last and not is_filters
        result = other.dense(channels_last, shape)
        if pass_ == Pass.WGRAD and geometry.is_local:
            result = result.in_order(local_order(geometry.dims))
        tensors = dict(zip(ROLES[pass_], (source, other, result), strict=True))
        return cls(pass_, geometry, **tensors, allows_tf32=cache.allows_tf32(other.dtype))  # type: ignore[arg-type]

    @property
    def source(self) -> Operand:
        """The feature map whose windows the pass reads."""
        return self.output if self.pass_ == Pass.DGRAD else self.input

    @property
    def source_shape(self) -> Shape:
        """With the channels that the prologue has beside it."""
        return self.geometry.result_shape(Pass.FPROP if self.pass_ == Pass.DGRAD else Pass.DGRAD)

    @property
    def result(self) -> Operand:
        return getattr(self, ROLES[self.pass_][2])

    @property
    def dtype(self) -> torch.dtype:
        """That of the products' factors. The source and the result may be converted."""
        return getattr(self, ROLES[self.pass_][1]).dtype

    @property
    def device(self) -> torch.device:
        return self.input.device

    @property
    def arguments(self) -> dict[str, Operand | None]:
        """What a plan's function takes: the pass's two tensors, bias, residual, and any others."""
        read = {name: getattr(self, name) for name in ROLES[self.pass_][:2]}
        fused = stages.operands(self.epilogue) | stages.operands(self.prologue, "prologue_")
        return read | {"bias": None, "residual": None} | fused

    @property
    def results(self) -> list[Buffer]:
        statistics = self.epilogue.statistics
        moments = [
            Buffer(f"moment_{n}", statistics.layout(self.result)) for n in (1, 2) if statistics
        ]
        return [self.buffers[2], *moments]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """The source, the other tensor that is read, and the result."""
        return tuple(Buffer(name, getattr(self, name)) for name in ROLES[self.pass_])

    @property
    def addends(self) -> tuple[Buffer | None, Buffer | None]:
        """The bias, and the residual in the result's shape."""
        bias, residual = self.epilogue.bias, self.epilogue.residual
        return (
            bias and Buffer("bias", bias),
            residual and Buffer("residual", residual.broadcast(self.result.shape)),
        )

    def with_layouts(self, source: Operand, result: Operand) -> "Problem":
        names = ROLES[self.pass_]
        return self._replace(**{names[0]: source, names[2]: result})  # type: ignore[arg-type]


def local_order(dims: int) -> Shape:
    """The fast order in memory for a locally connected weight's axes: input channels innermost."""
    return (*range(dims + 1), *range(dims + 2, 2 * dims + 2), dims + 1)


class Request(NamedTuple):
    """A call without its tensors, once it has been checked."""

    pass_: Pass
    geometry: Geometry
    algorithm: str
    activation: Activation = IDENTITY
    like_torch: bool = False  # If so, the result must have the strides that torch would give it.
    channels_last: bool | None = None  # of the result, unless it follows the source

    def problem(
        self, source: Operand, other: Operand, bias: Operand | None, residual: Operand | None
    ) -> Problem:
        plain = Problem.of(self.pass_, self.geometry, source, other, self.channels_last)
        return plain._replace(epilogue=Epilogue(None, bias, residual, self.activation))
