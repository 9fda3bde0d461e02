"""Every call that ATen's schemas allow does with our headers what it does with torch's, or does not
compile, and so is left to torch."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import aten_calls
from fusejit.cpp_extension import load_inline
from fusejit.cpp_extension._plan import EXTENSION
from fusejit.cpp_extension._request import NO_REFUSAL
from outcomes import outcome

# Small ones are valid dimensions, and the last tells every argument from every other.
NUMBERS = [
    [(step * at + start) % 3 for at in range(16)] for step, start in ((1, 0), (2, 0), (0, 1))
]
NUMBERS.append(list(range(16)))


def our_names():
    folder = str(EXTENSION / "include")
    command = ["c++", "-E", "-std=c++20", f"-I{folder}", f"{folder}/fusejit/torch.h"]
    parts = re.split(r'\n# \d+ "(.*)".*', subprocess.check_output(command, text=True))
    ours = [text for path, text in zip(parts[1::2], parts[2::2], strict=True) if folder in path]
    return set(re.findall(r"(\w+) *\(", "".join(ours)))


class Dispatched(Exception):
    pass


class Interceptor(TorchDispatchMode):
    """Stops at the first operator. In inference mode, that is the one that was called."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False))
        given |= kwargs or {}
        values = [given.get(each.name, each.default_value) for each in operator._schema.arguments]
        raise Dispatched(operator._schema.name, self.named(values))

    def named(self, value):
        if isinstance(value, list | tuple):
            names = [self.named(each) for each in value]
            return (
                names[:1] if names == names[:1] * len(names) else names
            )  # A stride of 1 is [1, 1].
        return f"tensor {value.place}" if isinstance(value, torch.Tensor) else repr(value)


def values(numbers):
    torch.manual_seed(0)
    tensors = list(map(torch.clone, torch.randn(aten_calls.PLACES, 3, 3, 3)))
    for place, tensor in enumerate(tensors):
        tensor.place = place
    return SimpleNamespace(tensors=tensors, numbers=numbers)


def dispatched(function, given):
    try:
        with torch.inference_mode(), Interceptor():
            function(given)
    except Dispatched as stop:
        return stop.args
    except Exception:
        return None


SAMPLES = [values(numbers) for numbers in NUMBERS]


def difference(ours, theirs, may_always_raise):
    """They must reach the same operator with the same arguments, or else give the same result."""
    is_shown = may_always_raise
    for given in SAMPLES:
        reached = dispatched(theirs, given)
        if reached is not None and reached == dispatched(ours, given):
            is_shown = True
            continue
        found, expected = (outcome(each, values(given.numbers)) for each in (ours, theirs))
        if found != expected:
            return f"with {given.numbers[:5]}, {str(found)[:99]} and not {str(expected)[:99]}"
        is_shown |= not isinstance(expected, type)
    return None if is_shown else "no values suit it"


@pytest.fixture(autouse=True)
def _filled_memory():
    """So that `empty` gives the same twice."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.long
def test_each_overload_of_atens_does_the_same_or_does_not_compile():
    overloads = aten_calls.overloads(our_names())
    calls = aten_calls.calls(overloads)
    source = aten_calls.source(overloads, calls)
    module = load_inline("overloads", source, extra_cflags=["-std=c++20"], routes="nvrtc")
    assert module.__fusejit_reason__ == NO_REFUSAL

    compared, differences = set(), []
    for name, listed in calls.items():
        cases = getattr(module, name)
        for n, call in enumerate(listed):
            picked = cases(n, SAMPLES[0].tensors, NUMBERS[0], False)
            if picked == -1 and "{}" in call.text:
                differences.append(f"{call.text}, which ATen rejects")
            if picked in (None, -1):
                continue

            def ours(v, cases=cases, n=n):
                return cases(n, v.tensors, v.numbers, True)

            def theirs(v, overload=overloads[picked], call=call):
                return overload.call([value(v, at) for at, value in enumerate(call.values)])

            compared.add(call.text)
            if found := difference(ours, theirs, may_always_raise="{}" in call.text):
                differences.append(f"{call.text}, as {overloads[picked].operator}: {found}")
    assert not differences, "\n".join(differences)
    assert len(compared) > 1800
    assert "at::argsort(v.tensor[0], v.flag[1], v.integer[2])" in compared
