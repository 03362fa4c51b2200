"""Converting a subclass of torch's layers, whose `forward` may do anything.

Its modules take a class that is derived from theirs, and that runs their own `forward` under
`Rerouting`. A wrapper on the module would stay bound to the original in `DataParallel`'s replicas.
"""

import functools
import inspect
from typing import Any, SupportsIndex, cast

from torch import nn
from torch.compiler import is_dynamo_compiling

from faltung.nn import norm
from faltung.nn.channels_last import turned
from faltung.nn.rerouting import Rerouting
from faltung.nn.stand_in import StandIn
from faltung.runtime.torch_compat import is_exporting, with_side_effects


class _Converted(StandIn):
    _stands_for: Any

    def __init_subclass__(cls, **options: Any) -> None:
        # The original's hook may need arguments, or file our class in a registry under its name.
        if "_stands_for" not in vars(cls):
            super().__init_subclass__(**options)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """As the original is pickled or copied. Our class cannot be found by its name."""
        make, arguments, *rest = cast(tuple[Any, ...], super().__reduce_ex__(protocol))
        call = [self._stands_for if each is type(self) else each for each in (make, *arguments)]
        return rebuild, tuple(call), *rest


def can_be_derived_from(kind: type) -> bool:
    """`super(self.__class__, self)` and `super(type(self), self)` would then find themselves."""
    owners = [each for each in kind.__mro__ if not each.__module__.startswith("torch.")]
    methods = [m for owner in owners for name, m in vars(owner).items() if name != "__init__"]
    names = [set(m.__code__.co_names) for m in methods if inspect.isfunction(m)]
    return not any("super" in each and each & {"__class__", "type"} for each in names)


@functools.cache
def converted(original: Any) -> type:
    kind = next((kind for bases, kind in norm.KINDS.items() if issubclass(original, bases)), None)
    forward = _norm_forward(original, kind) if kind else _convolution_forward(original)
    members = {"forward": functools.wraps(original.forward)(forward), "_stands_for": original}
    members |= {"__module__": original.__module__, "__doc__": original.__doc__}
    return type(original.__name__, (_Converted, original), members)


def _convolution_forward(original: Any) -> Any:
    @_with_own_code
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._channels_last and args:
            args = (turned(args[0], len(self.kernel_size)), *args[1:])
        if is_exporting():  # Its graph holds torch's convolutions anyway.
            return original.forward(self, *args, **kwargs)
        if is_dynamo_compiling():
            return with_side_effects(rerouted, self, args, kwargs)
        return rerouted(self, args, kwargs)

    @_with_own_code
    def rerouted(self: nn.Module, args: Any, kwargs: Any) -> Any:
        with Rerouting():
            return original.forward(self, *args, **kwargs)

    return forward


def _norm_forward(original: Any, kind: str) -> Any:
    @_with_own_code
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if args and (mode := norm.rerouting(self, kind, args[0])):
            with mode:
                return original.forward(self, *args, **kwargs)
        return original.forward(self, *args, **kwargs)

    return forward


def _with_own_code(function: Any) -> Any:
    """Dynamo limits the compilations of each code object, so classes must not share one."""
    function.__code__ = function.__code__.replace()
    return function


def rebuild(make: Any, *arguments: Any) -> nn.Module:
    """Pickled models name this function."""
    module = make(*arguments)
    if not isinstance(module, StandIn):
        module.__class__ = converted(module.__class__)
    return module
