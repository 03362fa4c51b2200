"""The pooling layers of a frozen graph that have a kernel."""

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from faltung.graph import nodes
from faltung.graph.hooks import Unhooked
from faltung.pooling import Pool, kernel_for
from faltung.runtime.axis import Axis
from faltung.runtime.layout import Operand


class PoolLayer(Unhooked):
    """`max_pool2d` or `avg_pool2d`. Inputs that the kernel does not take go to torch."""

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self.pool, self.steps = pool, ["average pool" if pool.is_mean else "max pool"]
        self.algorithms: dict[str, None] = {}  # Its keys are those that have run.

    def forward(self, input: Tensor) -> Tensor:
        run = kernel_for(self.pool, Operand.at(input))
        self.algorithms["own kernel" if run else "torch"] = None
        if run:
            return run(input)
        axes = (self.pool.rows, self.pool.cols)
        taps, stride, padding = zip(*[(a.taps, a.stride, a.padding) for a in axes], strict=True)
        return (F.avg_pool2d if self.pool.is_mean else F.max_pool2d)(input, taps, stride, padding)


def layer_for(node: Node) -> PoolLayer | None:
    """One that does what the node does, if there is any."""
    if nodes.operation(node) not in ("max_pool2d", "avg_pool2d"):
        return None
    given, result = nodes.arguments(node), nodes.traced(node)
    options = (given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"])
    is_plain = set(given.get("dilation", [1])) == {1} and not given.get("divisor_override")
    is_fixed = all(isinstance(number, int) for option in options for number in option)
    if not (is_plain and is_fixed and result.is_floating_point()) or given["ceil_mode"]:
        return None
    taps, stride, padding = options
    rows, cols = (Axis(taps=taps[i], stride=stride[i], padding=padding[i]) for i in (0, -1))
    pool = Pool(rows, cols, is_mean=nodes.operation(node) == "avg_pool2d")
    is_ours = result.dim() == 4 and pool.has_kernel(result.device, result.dtype)
    return PoolLayer(pool) if is_ours else None
