from pathlib import Path

import pytest

from processes import run_python, stand_in_folder

FOLDER = Path(__file__).parent
FILES = sorted(each.name for each in FOLDER.glob("test_*.py") if "(device" in each.read_text())
LONG = """backend_models families listing own_modules patch patch_delta patch_mamba2
    patch_tensors""".split()


@pytest.mark.parametrize(
    "file",
    [
        pytest.param(each, marks=[pytest.mark.long] * (each[5:-3] in LONG))
        for each in FILES
        if each != Path(__file__).name
    ],
)
def test_the_generated_kernels_on_the_host(file):
    options = "-m", "pytest", "-q", "-p", "no:cacheprovider", FOLDER / file
    output = run_python(*options, MODELS_ON_HOST=1, LD_LIBRARY_PATH=stand_in_folder())
    assert " passed" in output
