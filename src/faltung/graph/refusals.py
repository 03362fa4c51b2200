"""Why a model cannot be frozen, and what a frozen one cannot do."""

from torch import jit, nn

from faltung.errors import ArgumentError


class NoCapture(ArgumentError):
    """No one graph does what the model does. Its submodules may still have graphs."""

    reason = ""


def refusal(model: nn.Module, reason: str, error: Exception | None = None) -> ArgumentError:
    route = "enable()" if isinstance(model, jit.ScriptModule) else "convert(model)"
    return ArgumentError(
        f"model, a {type(model).__name__}, {reason}{cause(error) if error else ''}, so it cannot "
        f"be frozen; faltung.{route} speeds up its convolutions without a capture"
    )


def no_capture(model: nn.Module, reason: str, error: Exception | None = None) -> NoCapture:
    result = NoCapture(*refusal(model, reason, error).args)
    result.reason = reason
    return result


def misuse(what: str, remedy: str) -> ArgumentError:
    return ArgumentError(f"a frozen model cannot be {what}; {remedy}")


def cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f" ({type(error).__name__}: {first_line})"
