"""Finding the checked graph for a call, and running it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from faltung.graph import refusals, strides
from faltung.graph.checked import Checked
from faltung.graph.inputs import Inputs
from faltung.graph.replay import replay_of
from faltung.runtime import torch_compat
from faltung.runtime.cache import Cache, switches

_MOST_SHAPES = 1024
_MOST_BRANCHES = 16  # that a model takes on the values of its numbers, for one shape
_MOST_REPLAYS = 8  # Each holds the memory of a whole call.
# Both torch.export and the capture of a CUDA graph change state that all threads share.
_capturing = threading.RLock()


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Around captures and checks, which none of the caller's modes may reach."""
    with (
        _capturing,
        torch.inference_mode(False),
        torch.no_grad(),
        torch_compat.without_autocast(),
        torch_compat.without_dispatch_modes(),
    ):
        yield


class Runs:
    """Keeps what `check` gives for the first call of each signature."""

    def __init__(self, check: Callable[[Inputs], Checked], cuda_graph: bool) -> None:
        self._check, self._cuda_graph = check, cuda_graph
        self._by_signature = Cache[Checked](_MOST_SHAPES)
        # One for each graph, by the signature without the values of numbers.
        self._for_any_numbers = Cache[dict[object, Checked]](_MOST_SHAPES)
        self._replays: dict[object, Checked] = {}

    def __call__(self, inputs: Inputs) -> Any:
        with torch.no_grad(), torch_compat.without_autocast():
            return self.find(inputs).call(inputs)

    def find(self, inputs: Inputs) -> Checked:
        key = inputs.signature
        run = self._by_signature.get(key) or self._for_other_numbers(inputs) or self._new(inputs)
        if self._cuda_graph and not _is_being_captured(inputs):
            return self._replay(run, inputs, key)
        return run

    def _for_other_numbers(self, inputs: Inputs) -> Checked | None:
        alike = self._for_any_numbers.get(inputs.signature_for_any_numbers, {})
        return next((run for run in list(alike.values()) if run.serves(inputs)), None)

    def _new(self, inputs: Inputs) -> Checked:
        if _is_being_captured(inputs):
            raise refusals.misuse(
                f"given a new shape ({inputs.describe()}) while a CUDA graph is being captured",
                "call it once on such inputs before the capture",
            )
        with checking():
            if run := self._by_signature.get(inputs.signature):  # from another thread, meanwhile
                return run
            run, key = self._check(inputs), inputs.signature_for_any_numbers
            if inputs.numbers:
                alike = [*self._for_any_numbers.get(key, {}).items(), (run.source, run)]
                self._for_any_numbers.keep(key, dict(alike[-_MOST_BRANCHES:]))
            return self._by_signature.keep(inputs.signature, run)

    def _replay(self, run: Checked, inputs: Inputs, signature: object) -> Checked:
        """`run` itself once there are too many: replacing one would cost more than it saves."""
        key = (signature, switches(), torch_compat.float32_precision("cuda", "matmul"))
        if key not in self._replays and len(self._replays) < _MOST_REPLAYS:
            with checking():
                replay = replay_of(run, inputs)
                # Its copies of the results have lost any gaps between their elements.
                forward = strides.laid_out(lambda inputs: replay(*inputs.tensors), run.layouts)
                self._replays.setdefault(key, run._replace(forward=forward))
        return self._replays.get(key, run)


def _is_being_captured(inputs: Inputs) -> bool:
    """Into a CUDA graph of the caller's own."""
    return inputs.tensors[0].is_cuda and torch.cuda.is_current_stream_capturing()
