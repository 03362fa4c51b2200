"""Random fused layers, each in one pass of direct convolution, against the stages' definition."""

import torch
from torch import Tensor

from faltung.conv import reference
from faltung.conv.fused import forms
from faltung.conv.problem import ROLES, Pass
from faltung.fusion.stages import Statistics
from faltung.verify import layers
from faltung.verify.trial import Errors, Names, Script, Trial, check_kind

_IMPORTS = (
    "from faltung.conv.fused.passes import FusedPass",
    "from faltung.conv.problem import Geometry, Pass, Request",
    "from faltung.fusion.activations import Activation",
    "from faltung.fusion.stages import Epilogue, Prologue, Slope, Statistics",
    "from faltung.runtime.borders import Border",
)
_LIMIT_OF_STATISTICS = 1e-5


def draw(script: Script) -> Trial:
    geometry = layers.draw_geometry(layers.DIRECT, script)
    pass_ = script.pick(Pass.FPROP, *list(Pass)[: 2 + script.is_gpu])  # A CPU has no wgrad.
    statistics, dtype = script.pick(*Statistics), script.pick(*script.dtypes)
    script.lines += [*_IMPORTS, f"torch.backends.cudnn.allow_tf32 = {script.is_gpu}"]
    for name in ("input", "weight", "output"):
        script.tensor(name, getattr(geometry, f"{name}_shape"), dtype)
    _draw_norm(script, geometry.input_shape, statistics)
    stages = {
        Pass.FPROP: f"norm, Epilogue(residual=output, statistics={statistics})",
        Pass.DGRAD: f"Prologue(), Epilogue(slope=Slope(input, norm), statistics={statistics})",
        Pass.WGRAD: "norm",
    }
    script.lines += [
        f"geometry = Geometry(*{geometry[:7]}, Border.{geometry.border.name})",
        f"request = Request(Pass.{pass_.name}, geometry, 'direct')",
        f"layer = FusedPass(request, {', '.join(ROLES[pass_][:2])}, {stages[pass_]})",
    ]

    def errors(names: Names) -> Errors:
        layer, (result, *gathered) = names["layer"], names["result"]
        prologue, epilogue = (forms.mapped(Tensor.double, stage) for stage in layer[3:])
        source = prologue.apply(layer.source.double()).to(dtype)
        sums = reference.compute(pass_, geometry, source, layer.other)
        expected = epilogue._replace(statistics=None).apply(sums)
        check_kind(result, dtype, expected.shape)
        allows_tf32 = script.is_gpu and dtype == torch.float32
        limit = reference.error_limit(pass_, dtype, allows_tf32, "direct")
        found = {"error": (reference.error(result, expected), limit * layers.latitude(expected))}
        exact = epilogue.statistics_of(result.double())
        for name, ours, wanted in zip(("first", "second"), gathered, exact, strict=False):
            # A few sums may all happen to cancel.
            error = reference.error(ours, wanted, float(result.double().square().mean().sqrt()))
            found[f"error of the {name} statistic"] = (error, _LIMIT_OF_STATISTICS)
        return found

    return script.trial("layer.launch()", errors)


def _draw_norm(script: Script, shape: tuple[int, ...], statistics: Statistics) -> None:
    """An instance norm, or for statistics of pixels a layer norm over channels."""
    per_channel, per_pixel = (*shape[:2], *[1] * len(shape[2:])), (shape[0], 1, *shape[2:])
    shapes = dict.fromkeys(("mean", "scale", "shift"), per_channel)
    if statistics is Statistics.PIXELS:
        shapes |= {"mean": per_pixel, "pixel_scale": per_pixel}
    script.lines += [
        f'{name} = torch.randn({shapes[name]}).to("{script.device}")' for name in shapes
    ]
    terms = ", ".join(f"{name}={name}" for name in shapes)
    activation = script.pick("identity", "silu", "gelu", "tanh")
    script.lines.append(f"norm = Prologue({terms}, activation=Activation({activation!r}))")
