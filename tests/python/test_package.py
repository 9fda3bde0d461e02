import importlib
import json
import pickle
import subprocess
import sys

import pytest

import fusejit
from processes import run_python


def test_importing_loads_no_torch_or_typing_or_cuda_and_writes_nothing(tmp_path):
    """With -S, so that no .pth file imports any of them first."""
    script = """
import sys, fusejit
fusejit.rms_norm, fusejit.Kernel
print([name for name in ("torch", "numpy", "typing") if name in sys.modules])
print([line for line in open("/proc/self/maps") if "libcuda" in line or "libnvrtc" in line])
"""
    home = {name: tmp_path / name for name in ("HOME", "XDG_CACHE_HOME", "FUSEJIT_CACHE_DIR")}
    assert run_python("-S", "-c", script, **home) == "[]\n[]\n"
    assert list(tmp_path.iterdir()) == []


def test_names_that_are_imported_late_are_listed_and_public():
    script = """
import fusejit, pickle
print(set(fusejit.__all__) <= set(dir(fusejit)), hasattr(fusejit, "absent"))
from fusejit import *
print({globals()[name].__module__ for name in fusejit.__all__})
print(pickle.loads(pickle.dumps(counters())).compiles)
"""
    assert run_python("-c", script) == "True False\n{'fusejit'}\n0\n"


@pytest.mark.parametrize("package", ["fusejit", "fusejit.compat"])
def test_pickles_use_the_public_names(package):
    module = importlib.import_module(package)
    for name in module.__all__:
        assert (
            pickle.dumps(getattr(module, name), 0).split()[:2]
            == f"c{package} {name}".encode().split()
        )


def test_a_bad_variable_fails_the_first_use_and_not_the_import():
    script = """
import fusejit
try:
    fusejit.settings()
except fusejit.InvalidArgumentError as error:
    print(error)
"""
    assert "FUSEJIT_COMPILE" in run_python("-c", script, FUSEJIT_COMPILE="maybe")


def test_the_command_runs_from_the_package():
    assert fusejit.__version__ in run_python("-m", "fusejit", "--version")
    assert "rms_norm" in json.dumps(json.loads(run_python("-m", "fusejit", "ops", "--json")))
    wrong = subprocess.run([sys.executable, "-m", "fusejit", "nonsense"], capture_output=True)
    assert wrong.returncode == 2


@pytest.mark.parametrize("name", fusejit.__all__)
def test_every_public_name_has_a_docstring(name):
    assert getattr(fusejit, name).__doc__
