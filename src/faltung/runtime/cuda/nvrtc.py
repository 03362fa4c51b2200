"""CUDA C++ to machine code, at run time. Needs no GPU and no CUDA installation."""

import enum
import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from faltung.runtime import disk_cache
from faltung.runtime.cuda import driver
from faltung.runtime.plan import Launch, by_name

INCLUDE = Path(__file__).parent / "include"
_TYPE_NAMES = {
    None: "void",
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.bool: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long long",
    torch.uint8: "unsigned char",
    torch.uint16: "unsigned short",
    torch.uint32: "unsigned",
    torch.uint64: "unsigned long long",
}


class Program(NamedTuple):
    """A `.cu` file, which holds one kernel of the same name, and what to specialise it on."""

    path: Path
    declarations: str
    shared_bytes: int = 0  # that it takes dynamically

    @classmethod
    def of(cls, path: Path, **constants: object) -> "Program":
        """Make `constants` known to the file.

        A dtype or None becomes a type, a named tuple a struct, and a string a function of x.
        """
        return cls(path, "\n".join(_declare(*constant) for constant in constants.items()))

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def source(self) -> str:
        return f'#include <scalar.cuh>\n{self.declarations}\n#include "{self.path.name}"\n'

    def launch(self, blocks: int, threads: int, **parameters: Any) -> Launch:
        """Each parameter is a struct: bytes, or 64-bit integers by the names of its fields."""
        return Launch(self, blocks, threads, by_name(**parameters))

    @functools.cache  # noqa: B019
    def load(self, device: torch.device) -> tuple[int, int]:
        cubin = machine_code(self, driver.architecture(device))
        return driver.load(cubin, self.name, device, self.shared_bytes), self.shared_bytes


def _declare(name: str, value: Any) -> str:
    if isinstance(value, torch.dtype | None):
        return f"using {name} = {_TYPE_NAMES[value]};"
    if isinstance(value, enum.EnumType):  # It is as wide as a field of a parameter.
        members = ", ".join(value.__members__).lower()
        return f"enum class {name} : long long {{ {members} }};"
    if isinstance(value, enum.Enum):
        kind = type(value)
        chosen = f"constexpr auto {name} = {kind.__name__}::{value.name.lower()};"
        return f"{_declare(kind.__name__, kind)}\n{chosen}"
    if isinstance(value, str):
        return f"inline float {name}(float x) {{ return {value}; }}"
    if isinstance(value, float):
        return f"constexpr float {name} = {value!r};"
    if isinstance(value, int):
        return f"constexpr auto {name} = {str(value).lower()};"
    fields = " ".join(
        "static " * isinstance(member, int) + _declare(field, member)
        for field, member in value._asdict().items()
        if not isinstance(member, enum.Enum)
    )
    return f"struct {name} {{ {fields} }};"


@functools.cache
def version() -> tuple[int, int] | None:
    """NVRTC's version, or None if it is not installed."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        return None
    return major, minor


def knows(architecture: str) -> bool:
    from cuda.bindings.nvrtc import nvrtcGetSupportedArchs

    return int(architecture.removeprefix("sm_")) in nvrtcGetSupportedArchs()[1]


def machine_code(program: Program, architecture: str) -> bytes:
    """The cubin of `program` for an architecture such as "sm_90", from the disk cache if there."""
    key = (program.source, architecture, version(), disk_cache.fingerprint("**/*.cu", "**/*.cuh"))
    return disk_cache.fetch(program.name, key, lambda: compiled(program, architecture)[0])


def compiled(program: Program, architecture: str) -> tuple[bytes, str]:
    """The cubin, and the compiler's warnings."""
    from cuda.bindings import nvrtc

    options = [
        # Only sm_90a has Hopper's own instructions.
        f"--gpu-architecture={architecture}{'a' * (architecture == 'sm_90')}",
        "--std=c++17",
        "--device-as-default-execution-space",
        f"--include-path={INCLUDE}",
        f"--include-path={program.path.parent}",
    ]
    _, handle = nvrtc.nvrtcCreateProgram(program.source.encode(), b"program.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), [o.encode() for o in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(handle)[1])
        nvrtc.nvrtcGetProgramLog(handle, log)
        if status:
            raise RuntimeError(f"{program.name} did not compile:\n{log.decode()}\n{program.source}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(handle)[1])
        nvrtc.nvrtcGetCUBIN(handle, cubin)
        return cubin, log.decode().rstrip("\0")
    finally:
        nvrtc.nvrtcDestroyProgram(handle)
