"""Tests that need a process of their own."""

import os
import subprocess
import sys

import pytest


def run_python(*arguments, **variables):
    """Returns the standard output. Fails the test unless the process succeeds."""
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path if path)
    variables = {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": paths} | variables,
        capture_output=True,
        text=True,
        timeout=None if os.environ.get("STRESS") == "long" else 300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def stand_in_folder():
    if "FUSEJIT_STAND_IN" not in os.environ:
        pytest.skip("FUSEJIT_STAND_IN does not name the stand-in driver's folder")
    return os.environ["FUSEJIT_STAND_IN"]


def in_new_process(body, stand_in=False, runtime=False):
    """Makes a test of `body`, which runs in a new interpreter with an empty cache."""

    def test(tmp_path):
        variables = {"FUSEJIT_CACHE_DIR": tmp_path / "cache"}
        if stand_in:
            variables["LD_LIBRARY_PATH"] = stand_in_folder()
        if runtime:  # This keeps the session's cache, for its precompiled headers.
            variables["LD_PRELOAD"] = f"{stand_in_folder()}/libstand_in_runtime.so"
            del variables["FUSEJIT_CACHE_DIR"]
        module = body.__module__
        run_python("-c", f"import {module}; {module}.{body.__name__}.body()", **variables)

    test.body = body
    return test


def on_stand_in_driver(body):
    return in_new_process(body, stand_in=True)


def on_stand_in_runtime(body):
    return in_new_process(body, stand_in=True, runtime=True)


def in_forked_child(work):
    """Returns what `work` raised, as text; empty if it succeeded."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            work()
        except BaseException as error:
            os.write(writer, f"{type(error).__name__}: {error}".encode())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        message = pipe.read()
    assert os.waitpid(child, 0)[1] == 0
    return message
