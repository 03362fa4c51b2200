"""Whole networks, compiled or frozen. docs/architecture.md maps this folder."""

from faltung import binary
from faltung.graph.bits.freeze import freeze as freeze_in_bits
from faltung.graph.compiled import compile
from faltung.graph.frozen import Frozen, freeze

binary.freeze = freeze_in_bits  # That package lies below this one, and cannot import it.

__all__ = ["Frozen", "compile", "freeze"]
