from typing import NamedTuple

import pytest
import torch

from faltung.runtime import cpu
from faltung.runtime.simd import Accumulator, Pointer, Vector
from faltung.runtime.tracing import loop, tasks


class Job(NamedTuple):
    source: int
    target: int
    number: int


def run(function, specialisation, source, target, number, threads=1):
    job = cpu.pack((source.data_ptr(), target.data_ptr(), number))
    cpu.Kernel(function, Job, specialisation)(job, threads)
    return target.tolist()


def test_division_rounds_down():
    def divide(job, divisor):
        table, target = Pointer.at(job.source) + 10, Pointer.at(job.target) + 10
        for number in loop(-job.number, job.number):
            (target + number).store_one(
                (table + number // divisor * 2 + number % divisor).load_one()
            )

    result = run(divide, 3, torch.arange(-10.0, 10), torch.empty(20), 10)
    assert result == [number // 3 * 2 + number % 3 for number in range(-10, 10)]


@pytest.mark.parametrize("threads", [1, 4])
def test_each_task_is_taken_once(threads):
    def count(job, _):
        for task in tasks(job.number):
            place = Pointer.at(job.target) + task
            place.store_one(place.load_one() + Pointer.at(job.source).load_one())

    assert run(count, None, torch.ones(1), torch.zeros(1001), 1000, threads) == [1] * 1000 + [0]


@pytest.mark.parametrize("length", [0, 1, 16, 37])
def test_partial_vectors(length):
    def sum_squares(job, lanes):
        sums = Accumulator(Vector.zeros())
        for index in loop(0, job.number, lanes):
            values = (Pointer.at(job.source) + index).load_first(job.number - index)
            sums.add_product(values, values)
        Pointer.at(job.target).store_first(sums.value.total(), 2)

    result = run(sum_squares, cpu.processor().lanes, torch.arange(64.0), -torch.ones(3), length)
    assert result == [sum(number**2 for number in range(length))] * 2 + [-1]


def test_python_cannot_branch_on_a_run_time_value():
    with pytest.raises(TypeError, match="run-time value"):
        cpu.Kernel(lambda job, _: job.number > 0 and None, Job, None)
