from pathlib import Path

import pytest

from processes import run_python

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_training_follows_plain_pytorch(device):
    steps = 200 if device == "cuda" else 20
    output = run_python(EXAMPLES / "train.py", "--device", device, "--steps", steps)
    rows = [[float(word) for word in line.split()] for line in output.splitlines()[1:]]
    assert rows[-1][1] < 0.9 * rows[0][1]
    for _, ours, plain in rows:
        assert abs(ours - plain) < 0.02 * plain + 0.002


@pytest.mark.gpu
def test_the_kernel_op_checks_and_times_itself():
    output = run_python(EXAMPLES / "kernel_op.py")
    assert "match PyTorch's" in output
    assert output.count("GB/s") == 4
