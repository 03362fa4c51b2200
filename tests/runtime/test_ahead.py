"""Kernels compile in other threads, where Python allows it."""

import threading

import pytest

from faltung.runtime import ahead


@pytest.mark.parametrize("can_parse", [True, False])
def test_each_build_starts_once_and_only_within_the_block(can_parse, monkeypatch):
    def build(name):
        built.append((name, threading.current_thread() is threading.main_thread()))

    built = []
    monkeypatch.setattr(ahead, "_CAN_PARSE_IN_THREADS", can_parse)
    with ahead.compiling():
        for name in "aba":
            ahead.start(build, name)
    ahead.start(build, "c")
    assert sorted(built) == [("a", False), ("b", False)] * can_parse
