"""Measuring faltung beside its peers. docs/benchmarks.md describes the method."""
