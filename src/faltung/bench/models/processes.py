"""Running jobs side by side, and timing them one at a time.

Compiling takes most of a run, and needs only a core. But a compiler also tries kernels on the GPU,
at moments that we cannot know, and a busy host slows launches. So while one job is timed, the
processes of all others are suspended.
"""

import contextlib
import dataclasses
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from faltung.bench.models import worker
from faltung.bench.models.tasks import Job
from faltung.bench.results import Settings

_CACHES = ("FALTUNG_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_COMPILE_THREADS = 4  # Inductor's default is all cores, in each job.
_CONTEXT_GIGABYTES = 1  # what CUDA and its libraries take in each process
_LONGEST_TURN = 60  # seconds, after which a job that runs alone is taken to hang
_LONGEST_EXIT = 3  # seconds for a process to print its traceback and end
_LOG_LETTERS = 8000
_OUT_OF_TIME = "The time limit was reached."


@dataclasses.dataclass
class Outcome:
    job: Job
    findings: dict[str, Any] = dataclasses.field(default_factory=dict)
    failure: str | None = None


class _Process:
    """It leads a process group, which holds its compilers too."""

    def __init__(self, program: Sequence[str], job: Job, settings: Settings, folder: Path) -> None:
        self.outcome, self._log = Outcome(job), folder / "log"
        self.connection, theirs = multiprocessing.Pipe()
        # Empty caches make each start a cold one.
        environment = os.environ | {name: str(folder / name) for name in _CACHES}
        environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(_COMPILE_THREADS))
        threads = 1 if settings.device.type == "cuda" else torch.get_num_threads()
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, *program, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment | {"OMP_NUM_THREADS": str(threads)},
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.connection.send((job, settings))

    def receive(self) -> Any:
        """None if the process has closed its end."""
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            return None

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def end(self, reason: str | None = None, has_failed: bool = True) -> Outcome:
        if has_failed:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_LONGEST_EXIT)
        self.signal(signal.SIGKILL)
        status = self._process.wait()
        self.connection.close()
        if has_failed:
            log = self._log.read_text(errors="replace")[-_LOG_LETTERS:].strip()
            reason = reason or (f"It ended on signal {-status}." if status < 0 else "")
            self.outcome.failure = f"{log}\n{reason}".strip()
        return self.outcome


def run(
    jobs: Sequence[Job],
    settings: Settings,
    most_at_once: int,
    seconds: float,
    program: Sequence[str] = ("-m", worker.__name__),
) -> Iterator[Outcome]:
    """The outcome of every job, as it ends. Those that take over `seconds` in all have failed.

    `program` has Python's arguments for a process. It must send the messages of worker.py.
    """
    deadline, waiting, pool = time.monotonic() + seconds, list(jobs), _Pool()
    memory = _free_gigabytes(settings.device)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            while (waiting or pool.running) and time.monotonic() < deadline:
                # In order, or small jobs would keep a large one, such as a reference, waiting.
                while waiting and pool.has_room(waiting[0], most_at_once, memory):
                    place = Path(tempfile.mkdtemp(dir=folder))
                    pool.running.append(_Process(program, waiting.pop(0), settings, place))
                yield from pool.serve()
            for process in pool.running:
                process.signal(signal.SIGTERM)
            while pool.running:
                yield pool.running.pop().end(_OUT_OF_TIME)
            yield from (Outcome(job, failure=_OUT_OF_TIME) for job in waiting)
        finally:
            for process in pool.running:
                process.end(has_failed=False)


def _free_gigabytes(device: torch.device) -> float:
    """A CPU runs small inputs, whose memory is no concern."""
    return torch.cuda.mem_get_info(device)[0] / 1e9 if device.type == "cuda" else float("inf")


class _Pool:
    def __init__(self) -> None:
        self.running: list[_Process] = []
        self._suspended_seconds = 0.0
        self._starts: dict[_Process, float] = {}

    def has_room(self, job: Job, most_at_once: int, gigabytes: float) -> bool:
        jobs = [job, *(process.outcome.job for process in self.running)]
        needed = sum(each.gigabytes + _CONTEXT_GIGABYTES for each in jobs)
        return not self.running or (len(jobs) <= most_at_once and needed <= gigabytes)

    def serve(self) -> Iterator[Outcome]:
        """Answers the messages of the next second. Gives the outcomes of the jobs that end."""
        ready = multiprocessing.connection.wait([each.connection for each in self.running], 1)
        for process in [each for each in self.running if each.connection in ready]:
            if outcome := self._answer(process, process.receive()):
                self.running.remove(process)
                yield outcome

    def _answer(self, process: _Process, message: Any) -> Outcome | None:
        now, findings = time.monotonic() - self._suspended_seconds, process.outcome.findings
        match message:
            case worker.STARTING:
                self._starts[process] = now
            case worker.STARTED:
                findings["cold_start"] = now - self._starts.pop(process)
            case worker.ALONE:
                return self._leave_alone(process)
            case worker.FINISHED:  # Python would take seconds to exit, and hold the GPU's memory.
                return process.end(has_failed=False)
            case None:
                return process.end()
            case _:
                findings.update(message)
        return None

    def _leave_alone(self, process: _Process) -> Outcome | None:
        others, start = [each for each in self.running if each is not process], time.monotonic()
        for other in others:
            other.signal(signal.SIGSTOP)
        with contextlib.suppress(ConnectionError):  # A process that has died is found below.
            process.connection.send(worker.ALONE)
        has_answered = process.connection.poll(_LONGEST_TURN)
        for other in others:
            other.signal(signal.SIGCONT)
        self._suspended_seconds += time.monotonic() - start
        if not has_answered:
            process.signal(signal.SIGTERM)
            return process.end(f"Its steps took over {_LONGEST_TURN} s.")
        return None if process.receive() == worker.DONE else process.end()
