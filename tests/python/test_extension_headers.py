"""Our headers beside torch's: one source is built against each, and all must agree."""

import numpy
import pytest
import torch

from compared_source import expressions, source
from fusejit.cpp_extension import _attempts, load_inline
from fusejit.cpp_extension._request import NO_REFUSAL
from outcomes import described, outcome


class Watcher(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        raise AssertionError("C++ is beneath __torch_function__")


OPERANDS = {
    "float": lambda x: x,
    "transposed half": lambda x: x.half().t(),
    "strided bfloat16": lambda x: x.bfloat16().repeat(2, 2)[1::2, 4:],
    "long": lambda x: x.long(),
    "with gradients": lambda x: x.requires_grad_() + 0,
    "subclass": lambda x: x.as_subclass(Watcher),
    "no dimensions": lambda x: x[0, 0].double(),
    "empty": lambda x: x[:0].clone(),
}

ARGUMENTS = [
    *(None, True, 0, -1, 2**31, 2**63, 2**64, 1.0, 0.1, 1e300, "é", b"ab", bytearray(b"ab")),
    *([], [1, 2], (1, 2.5), [1, 2, 3], ["a"], range(2), {1}, {1: 2}, torch.Size([2, 3])),
    *(numpy.float32(1.5), numpy.float64(2), numpy.int64(3), numpy.bool_(True), numpy.arange(2)),
    *(torch.tensor(2), torch.tensor(2.5), torch.tensor([1, 2]), [torch.tensor(3)]),
    *(torch.nn.Parameter(torch.ones(1)), torch.float16, float, torch.device("cuda", 1), "cpu"),
]


def outcomes(module):
    found = {"attributes": (module.__doc__, module.version)}
    for kind, make in OPERANDS.items():
        for n, text in enumerate(expressions()):
            torch.manual_seed(n)
            a, b = make(torch.randn(4, 4) * 3), make(torch.randn(4, 4) * 3)
            found[kind, text] = outcome(module.evaluate_wrapped, n, a, b), described(a)
    for n, text in enumerate(expressions()):
        if text.startswith("std::"):
            found["unwrapped", text] = outcome(module.evaluate, n, torch.ones(1), torch.ones(1))
    for name in [name for name in dir(module) if name.startswith("take_")]:
        for argument in ARGUMENTS:
            found[name, repr(argument)] = outcome(getattr(module, name), argument)
    for arguments in [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)]:
        for keywords in [{}, {"a": 5}, {"c": 6}, {"c": None, "b": 7}, {"d": 8}]:
            found["named", arguments, str(keywords)] = outcome(module.named, *arguments, **keywords)
    return found


@pytest.mark.long
def test_our_headers_do_what_torchs_do(tmp_path):
    ours = load_inline("compared", source(), routes="nvrtc")
    assert ours.__fusejit_reason__ == NO_REFUSAL
    theirs = load_inline("compared", source(), routes="torch", build_directory=str(tmp_path))
    assert (ours.__fusejit_route__, theirs.__fusejit_route__) == ("nvrtc", "torch")

    expected, found = outcomes(theirs), outcomes(ours)
    assert len(expected) > 3000
    differences = [f"{k}: {found[k]}, not {v}"[:400] for k, v in expected.items() if found[k] != v]
    assert not differences, "\n".join(differences)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_attempts, "_THROUGH_NVRTC", _attempts._THROUGH_NVRTC[1:2])
        assert outcomes(load_inline("lighter", source(), routes="nvrtc")) == expected

    # Every tie of each narrow type, and the floats on either side of it.
    ties = torch.arange(-(2**31), 2**31, 2**12)
    floats = torch.cat([ties, ties + 1, ties - 1]).int().view(torch.float32)
    for name in ("half", "bfloat16", "e4m3", "e5m2"):
        rounded, wanted = (getattr(each, name)(floats).nan_to_num(7) for each in (ours, theirs))
        assert torch.equal(rounded.view(torch.int32), wanted.view(torch.int32)), name
