"""Random norms, with their gradients and running statistics, against float64."""

import math

import torch

from faltung.conv.reference import error
from faltung.fusion.activations import Activation
from faltung.norm import Kind, Norm, moments, reference
from faltung.verify import data
from faltung.verify.trial import Errors, Names, Script, Trial, call, check_kind

_TENSORS = ("input", "weight", "bias", "old_mean", "old_var", "residual")
_POSITIVE = "torch.rand({}).add(0.5)"
_BACKWARD = (
    "grad_output *= (result > 0.01) | (result < -1e-4)  # Near 0, rounding chooses the slope.",
    "result.backward(grad_output)",
    "mean, squares = faltung.norm.moments(input.detach())",
)


def draw(script: Script) -> Trial:
    is_over_channels = script.pick(True, False, False, False, False)
    return _over_channels(script) if is_over_channels else _over_positions(script)


def _over_channels(script: Script) -> Trial:
    """Only frozen models call it, and their checks would hide a miss. So this calls its layer."""
    shape = (script.pick(1, 2, 17), script.pick(3, 37, 96, 384, 1024), script.pick(1, 7, 50))
    dtype = script.pick(*script.dtypes)
    script.tensor("input", shape, dtype)
    has_offset = script.vary("input", [2], [data.offset]) is not None
    is_centred, is_unit_length = script.pick((True, False), (False, False), (False, True))
    options = f"{is_centred}, 1e-5, {dtype}, {is_unit_length}"
    script.lines += [
        "from faltung.fusion.activations import Activation",
        "from faltung.graph.channel_norms import ChannelNorm, ChannelNormLayer",
        f'scale, shift = (torch.randn({shape[1]}).to("{script.device}") for _ in range(2))',
        f"norm = ChannelNorm({options}, Activation.of({script.pick(None, 'silu', 'gelu')!r}))",
    ]

    def errors(found: Names) -> Errors:
        check_kind(found["result"], dtype, torch.Size(shape))
        x, exactly = found["input"].double(), found["norm"]._replace(dtype=torch.float64)
        exact = exactly.in_torch(x.mT, found["scale"], found["shift"]).mT
        limit = reference.ERROR_LIMITS[dtype] + _rounding_of_the_mean(x) * has_offset
        return {"error": (error(found["result"], exact, 1), limit)}

    result = "result = ChannelNormLayer(norm, 1, scale, shift)(input)"
    return Trial("\n".join([*script.lines, result]), errors)


def _rounding_of_the_mean(x: torch.Tensor) -> float:
    """In float32. It counts in units of the deviation."""
    return 2 * torch.finfo(torch.float32).eps * float(x.abs().max())


def _over_positions(script: Script) -> Trial:
    kind, groups = script.pick(Kind.BATCH, Kind.INSTANCE, Kind.GROUP), script.pick(1, 2, 5)
    size = script.pick((37,), (2048,), (7, 7), (24, 20), (3, 5, 8), (9, 16, 16))
    shape = (script.pick(1, 2, 17), groups * script.pick(1, 3, 8, 32), *size)
    dtype = script.pick(torch.float32, torch.float16, torch.bfloat16)
    script.tensor("input", shape, dtype)
    has_offset = script.vary("input", range(2, len(shape)), [data.offset]) is not None
    script.tensor("grad_output", shape, dtype)
    given = [name for name in ("weight", "bias", "residual") if script.pick(False, True, True)]
    vector_dtype = script.pick(dtype, torch.float32)
    for name in given:
        layout = (shape, dtype) if name == "residual" else (shape[1:2], vector_dtype, _POSITIVE)
        script.tensor(name, *layout)
    script.lines += [f"{name}.requires_grad_()" for name in ("input", *given)]

    activation = script.pick(None, "leaky_relu", "silu", "gelu")
    names, options = ["input", "None", "None"], {"activation": activation}
    uses_input_stats = True
    if kind == Kind.GROUP:
        names = ["input", str(groups)]
    elif script.pick(False, True):
        for name in ("mean", "var"):
            script.tensor(f"running_{name}", shape[1:2], torch.float32, _POSITIVE)
            script.lines.append(f"old_{name} = running_{name}.clone()")
        names[1:], uses_input_stats = (
            ["running_mean", "running_var"],
            script.pick(False, True, True),
        )
    if kind != Kind.GROUP:
        options["training" if kind == Kind.BATCH else "use_input_stats"] = uses_input_stats
    norm = Norm(kind, groups, uses_input_stats, activation=Activation.of(activation))

    def errors(found: Names) -> Errors:
        check_kind(found["result"], dtype, torch.Size(shape))
        x = found["input"].detach().double()
        exact = reference.compute(norm, found["grad_output"], *map(found.get, _TENSORS))
        exact |= dict(zip(("mean", "squares"), moments(x), strict=True))
        results = {f"grad_{name}": found[name].grad for name in ("input", *given)}
        results |= {"output": found["result"], **found}
        limit = reference.ERROR_LIMITS[dtype] + _rounding_of_the_mean(x) * has_offset
        # A few sums may all happen to cancel.
        typical = dict.fromkeys(["grad_weight", "grad_bias"], math.sqrt(x.numel())) | {"mean": 1}
        return {
            f"error of {name}": (error(results[name], expected, typical.get(name, 0)), limit)
            for name, expected in exact.items()
        }

    result = call(f"{kind}_norm", *names, *(f"{name}={name}" for name in given), **options)
    return Trial("\n".join([*script.lines, f"result = {result}", *_BACKWARD]), errors)
