"""Plans, and the functions that are built from them."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import emulator
import pytest
import torch

import faltung
from faltung.conv import planner
from faltung.conv.algorithms import ALGORITHMS
from faltung.conv.arguments import Arguments
from faltung.conv.problem import Pass
from faltung.runtime import disk_cache, executor, machines, memory, native
from faltung.runtime.cpu import threads
from faltung.runtime.cpu.compiler import Program
from faltung.runtime.cpu.simd import Pointer
from faltung.runtime.cpu.tracing import tasks
from faltung.runtime.cuda import nvrtc
from faltung.runtime.derived import DerivedWeights
from faltung.runtime.layout import Operand
from faltung.runtime.plan import Buffer, Call, Derive, Launch, Plan

CPU = torch.device("cpu")
LINE = Operand((4096,), (1,), torch.float32, CPU)
X, Y = Buffer("weight", LINE), Buffer("y", LINE)


class Params(NamedTuple):
    source: Any
    target: Any
    count: int


def reverse_and_add(params, addend):
    """Each element comes from another thread's share of the launch before."""
    for index in tasks(params.count):
        value = (Pointer.at(params.source) + (params.count - 1 - index)).load_one()
        (Pointer.at(params.target) + index).store_one(value + addend)


def increment(params, _):
    for index in tasks(params.count):
        place = Pointer.at(params.source) + index
        place.store_one(place.load_one() + 1.0)


def step(source, target, addend=1.0, threads=2):
    params = Params(source, target, source.layout.shape[0])
    return Program(reverse_and_add, Params, addend).launch(threads, params)


def chain(length):
    buffers = [X, *(Buffer.new("between", LINE) for _ in range(length - 1)), Y]
    return Plan(step(*buffers[n : n + 2], threads=1 + n % 3) for n in range(length))


def build(plan, **options):
    return executor.build(plan, {"weight": LINE}, [Y], CPU, **options)


def test_a_run_of_launches_is_one_call_with_barriers_and_shares_its_scratch():
    with (
        mock.patch.object(native, "build", wraps=native.build) as runs,
        mock.patch.object(memory, "allocator", wraps=memory.allocator) as allocators,
    ):
        run = build(chain(40))
    assert runs.call_count == 1
    assert sorted(call.args[0] for call in allocators.call_args_list) == [(4096,), (2 * 4096,)]
    x = torch.arange(4096.0)
    assert all(torch.equal(run(x), x + 40) for _ in range(50))


@pytest.mark.parametrize("limit", [1, 2, 16])
def test_every_task_runs_once_even_with_fewer_threads_than_were_asked_for(monkeypatch, limit):
    team = threads.team()
    start = threads._Parallel(team.parallel)
    limited = threads._Parallel(
        lambda body, data, n, flags: start(body, data, min(n, limit), flags)
    )
    address = ctypes.cast(limited, ctypes.c_void_p).value
    monkeypatch.setattr(threads, "team", lambda: team._replace(parallel=address))
    plan, x = Plan(), torch.zeros(4096)
    for wanted, count in itertools.product((16, 1, 3, 2, 5), (4096, 1, 7)):
        plan.append(Program(increment, Params, None).launch(wanted, Params(X, None, count)))
    executor.build(plan, {"weight": LINE}, [], CPU)(x)
    assert x.tolist() == [15] + [10] * 6 + [5] * 4089


def test_callers_at_the_same_time_have_arenas_of_their_own():
    run, inputs = build(chain(9), arenas=memory.Arenas()), torch.randn(30, 4096).round()
    with ThreadPoolExecutor(3) as pool:
        assert torch.equal(torch.stack(list(pool.map(run, inputs))), inputs.flip(1) + 9)


def test_an_arena_is_used_again_until_it_is_too_small():
    arenas = memory.Arenas()
    arenas.give_back(first := arenas.take(512))
    assert arenas.take(256) is first
    assert arenas.take(256) is not first
    arenas.give_back(first)
    assert arenas.take(513).nbytes == 513


def test_calls_of_torch_and_parts_of_buffers():
    sums, halves = Buffer.new("sums", LINE), [Y.narrow(0, start, 2048) for start in (0, 2048)]
    plan = Plan([step(X, sums), Call(torch.Tensor.neg_, (sums.narrow(0, 1, 9),))])
    plan += [step(sums.narrow(0, 2048 * n, 2048), halves[1 - n], 0.0) for n in range(2)]
    expected = torch.arange(4096.0) + 1
    expected[-10:-1] *= -1
    assert torch.equal(build(plan)(torch.arange(4096.0)), expected)


def test_plans_are_joined_by_binding_their_buffers():
    between = Buffer.new("between", LINE)
    joined = Plan(chain(3).bind(y=between) + chain(5).bind(weight=between))
    assert torch.equal(build(joined)(torch.arange(4096.0)), torch.arange(4096.0) + 8)


@pytest.mark.parametrize(("derived", "second"), [(None, 7), (DerivedWeights(), 2)])
def test_only_a_frozen_weight_is_derived_once(derived, second):
    packed, weight = Buffer.new("packed", LINE), torch.zeros(4096)
    run = build(
        Plan([Derive("form", Plan([step(X, packed)]), packed), step(packed, Y)]), derived=derived
    )
    assert [run(weight)[0], run(weight.fill_(5))[0]] == [2, second]


def test_a_plan_needs_no_device_and_can_be_read():
    operands = [
        Operand((), (), torch.bfloat16, torch.device("meta")).dense(False, (8, 8, 20, 20))
    ] * 2
    arguments = Arguments(Pass.WGRAD, 2, 1, 1, 1, 8, "auto", weight_size=(8, 1, 3, 3))
    problem = arguments.request(*operands, None, None).problem(*operands, None, None)
    with mock.patch.object(disk_cache, "fetch", side_effect=AssertionError):
        plan = planner.plan(ALGORITHMS["depthwise"], problem, machines.HOPPER)
    assert [type(each) for each in plan] == [Launch, Launch]
    assert plan[0].arguments["params.source.rows"] == 20
    assert str(plan).splitlines()[1] == (
        "reduce_splits<<<3, 512>>>(pointers.partial_sums=<partial sums>, pointers.total=<weight>)"
    )


@pytest.mark.parametrize("fields", [("elements", "splits"), ("splits",), ("splits", "items")])
def test_the_emulator_holds_the_hosts_layout_to_the_kernels(fields):
    """So every emulated test checks the names, the order and the number of a launch's arguments."""
    path = next(disk_cache.PACKAGE.rglob("reduce_splits.cu"))
    program = nvrtc.Program.of(path, Scalar=torch.float32, kWarps=1)
    pointers = ("pointers.partial_sums", "pointers.total")
    emulator.build(program, (*pointers, "params.splits", "params.elements"))
    with pytest.raises(Exception, match="non-zero exit status"):
        emulator.build(program, (*pointers, *(f"params.{field}" for field in fields)))


def test_a_launch_that_the_driver_refuses_raises():
    def refuse(*_):
        raise RuntimeError("the driver said no")

    with emulator.emulating(refuse), pytest.raises(RuntimeError, match="said no"):
        faltung.conv2d(
            torch.ones(1, 2, 9, 9), torch.ones(2, 1, 3, 3), groups=2, algorithm="depthwise"
        )
