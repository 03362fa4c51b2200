"""`faltung bench models`: its order of jobs, its checks, and its processes."""

import json
from unittest import mock

import numpy as np
import pytest
import torch

from faltung.bench.models import kernels, processes, rows, tasks
from faltung.bench.models.processes import Outcome
from faltung.bench.models.tasks import REFERENCE, Job
from faltung.bench.results import Settings

CPU = Settings(torch.device("cpu"))
TASKS = {task.name: task for task in tasks.TASKS}
SMALL = TASKS["extra-infer:esrgan"]


def test_the_longest_jobs_start_first_and_none_before_its_reference():
    jobs = tasks.jobs(tasks.TASKS[:15], tasks.ROUTES, ())
    assert [(job.task.name, job.route, job.layout) for job in jobs[:3]] == [
        ("infer:wan-vae", REFERENCE, "first"),
        ("infer:wan-vae", "torch.compile", "first"),
        ("infer:wan-vae", "torch.compile", "last"),
    ]
    assert all(jobs.index(Job(job.task, REFERENCE, "first")) <= n for n, job in enumerate(jobs))
    assert {job.task.trains for job in jobs if job.route == "freeze"} == {False}


@pytest.mark.parametrize(("factor", "time"), [(1.02, 0.5), (1.04, None), (np.nan, None)])
def test_a_row_waits_for_its_reference_and_has_a_time_only_if_it_is_right(factor, time):
    def samples(factor):
        return {"output": np.ones(9), "gradients": factor * np.ones(9)}

    outcomes = [
        Outcome(Job(SMALL, "convert", "last"), {"samples": samples(factor), "time": 0.5}),
        Outcome(Job(SMALL, REFERENCE, "first"), {"exact": samples(1), "rounded": samples(1.01)}),
    ]
    (row,) = rows.checked(outcomes, CPU)
    assert (row.time, row.failure) == (time, None if time else "The result was wrong.")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("triton_poi_fused_convolution_native_group_norm_3", "Inductor"),
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc", "convolutions"),
        ("void cudnn::engines_precompiled::nchwToNhwcKernel<__nv_bfloat16>", "copies"),
        ("void at::native::RowwiseMomentsCUDAKernel<float>", "norms"),
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", "products"),
        ("void at::native::vectorized_elementwise_kernel<8, silu_kernel>", "other"),
    ],
)
def test_kinds_of_kernel(name, kind):
    shares = kernels.shares([kernels.Kernel(name, 3.0, 1)], step_time=4.0)
    assert {kind: share for kind, share in shares.items() if share} == {kind: 0.75, "idle": 0.25}


def test_jobs_past_the_time_limit_fail():
    jobs = tasks.jobs([SMALL], ["eager"], ())
    outcomes = list(processes.run(jobs, CPU, most_at_once=1, seconds=0.1))
    assert [outcome.job for outcome in outcomes] == jobs
    assert all(outcome.failure.endswith("The time limit was reached.") for outcome in outcomes)


def test_no_job_overtakes_one_that_waits_for_memory(monkeypatch):
    jobs = [Job(SMALL._replace(gigabytes=n), "eager", "last") for n in (4, 8, 1)]
    monkeypatch.setattr(processes, "_free_gigabytes", lambda _: 10)
    with mock.patch.object(processes, "_Process", wraps=processes._Process) as start:
        list(processes.run(jobs, CPU, 3, seconds=0.1, program=["-c", "import time; time.sleep(9)"]))
    assert [call.args[1] for call in start.call_args_list] == jobs[:1]


@pytest.mark.slow
def test_a_crash_costs_only_its_own_row():
    broken = SMALL._replace(name="infer:no-such-model")
    outcomes = processes.run(tasks.jobs([broken, SMALL], ["eager"], ()), CPU, 2, seconds=300)
    found = {row.case: row for row in rows.checked(outcomes, CPU)}
    assert found[SMALL.name].time > 0
    assert found[broken.name].time is None
    assert "Traceback" in found[broken.name].failure
    assert "no_such_model" in found[broken.name].failure


@pytest.mark.slow
def test_the_command(run, device, tmp_path):
    line = f"bench models --device {device} --quick --case *esrgan --route eager --route freeze"
    code, output = run(f"{line} --jobs 2 --json", tmp_path / "f")
    assert code == 0
    assert "extra-infer:esrgan, freeze, channels last: " in output
    recorded = json.loads((tmp_path / "f").read_text())["rows"]
    assert sorted((row["route"], *row["errors"]) for row in recorded) == [
        ("eager", "output"),
        ("eager", "output", "gradients"),
        ("freeze", "output"),
    ]
    for row in recorded:
        assert min(row["time"], row["cold_start"]) > 0
        if (device, row["route"]) != ("cpu", "freeze"):  # The profiler sees no native plan.
            assert row["kernels"][0][1] > 0
        assert sum(row["shares"].values()) == pytest.approx(1)
