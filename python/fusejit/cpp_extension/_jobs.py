"""Runs a build's steps side by side, within MAX_JOBS, and stops them all at the first refusal.

NVRTC cannot be interrupted, and its threads wait for each other. So it runs in worker processes.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from fusejit.cpp_extension._request import RefusalError
from fusejit.cpp_extension._tools import refusal_from

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Process = subprocess.Popen[bytes]

_SERVE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class _StoppedError(Exception):
    """Another step has failed."""


def serve() -> None:
    """A worker's life: it answers calls until its input ends."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            answer: tuple[object, Exception | None]
            try:
                answer = function(*arguments), None
            except Exception as error:
                answer = None, error
            pickle.dump(answer, answers)
            answers.flush()


def results(futures: Sequence[Future[_Result]]) -> list[_Result]:
    """Raises as soon as any has."""
    done, _ = wait(futures, return_when=FIRST_EXCEPTION)
    for each in futures:
        if each in done:
            each.result()
    return [each.result() for each in futures]


class Jobs:
    def __init__(self, verbose: bool) -> None:
        given, cores = os.environ.get("MAX_JOBS", ""), len(os.sched_getaffinity(0))
        count = int(given) if given.isdigit() and int(given) else cores + 1
        self.cores = min(count, cores)
        self._verbose = verbose
        self._slots = threading.Semaphore(count)
        self._lock = threading.Lock()
        self._is_stopped = False
        self._processes: set[_Process] = set()
        self._idle: list[_Process] = []
        self._threads: list[threading.Thread] = []
        self._environment = {
            **{
                name: value for name, value in os.environ.items() if not name.startswith("FUSEJIT_")
            },
            "LC_ALL": "C",  # Compilers' messages are read.
        }

    def start(
        self,
        step: Callable[_Parameters, _Result],
        *arguments: _Parameters.args,
        **keywords: _Parameters.kwargs,
    ) -> Future[_Result]:
        """On a thread of its own, since a step may wait for others."""
        future: Future[_Result] = Future()

        def work() -> None:
            try:
                future.set_result(step(*arguments, **keywords))
            except Exception as error:
                future.set_exception(error)

        with self._lock:
            if self._is_stopped:
                raise _StoppedError
            self._threads.append(threading.Thread(target=work))
            self._threads[-1].start()
        return future

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            for process in self._processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        for thread in self._threads:
            thread.join()
        while self._processes:
            with contextlib.suppress(BrokenPipeError), self._processes.pop():
                pass

    def run(self, command: Sequence[str | Path], folder: Path, scratch: Path) -> str:
        """Gives all that the program wrote. What it leaves when it is stopped is in `scratch`."""
        words = [os.fspath(word) for word in command]
        with self._slot():
            if self._verbose:
                print(shlex.join(words), flush=True)
            variables = {"TMPDIR": str(scratch)}
            process = self._spawn(words, variables, cwd=folder, stderr=subprocess.STDOUT)
            log = process.communicate()[0].decode(errors="replace")
            with self._lock:
                self._processes.remove(process)
        if self._verbose:
            print(log, end="", flush=True)
        if process.returncode != 0:
            raise refusal_from(log, f"{words[0]} ended with status {process.returncode}")
        return log

    def start_worker(self) -> None:
        """One that is started early is ready when it is needed."""
        self._idle.append(self._spawn([sys.executable, "-c", _SERVE, *sys.path], {}))

    def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """In a worker."""
        with self._slot():
            while True:
                with contextlib.suppress(IndexError):
                    worker = self._idle.pop()
                    break
                self.start_worker()
            assert worker.stdin is not None
            assert worker.stdout is not None
            try:
                pickle.dump((function, arguments), worker.stdin)
                worker.stdin.flush()
                result: _Result
                result, error = pickle.load(worker.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                problem = f"a compiling process ended with status {worker.wait()}"
                raise RefusalError(problem, is_lasting=False) from None
            self._idle.append(worker)
        if error is not None:
            raise error
        return result

    @contextlib.contextmanager
    def _slot(self) -> Iterator[None]:
        with self._slots:
            if self._is_stopped:
                raise _StoppedError
            yield
        if self._is_stopped:
            raise _StoppedError

    def _spawn(self, words: list[str], variables: dict[str, str], **options: Any) -> _Process:
        with self._lock:
            if self._is_stopped:
                raise _StoppedError
            try:
                process = subprocess.Popen(
                    words,
                    env=self._environment | variables,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,  # So that a compiler's children are stopped with it.
                    **options,
                )
            except OSError as error:
                raise RefusalError(f"cannot start {words[0]}: {error}", is_lasting=False) from None
            self._processes.add(process)
        return process
