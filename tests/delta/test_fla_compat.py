"""FLA's two functions, and the package that stands in for it."""

import pytest
import torch
from delta_examples import by_steps, example
from torch.nn.functional import softplus

import fusejit
from fusejit.compat import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from processes import run_python

both = pytest.mark.parametrize(
    "function", [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule]
)


def for_fla(inputs):
    return {name: each for name, each in inputs.items() if name != "l2_norm"} | {
        "use_qk_l2norm_in_kernel": True,
        "output_final_state": True,
    }


@both
@pytest.mark.parametrize("sizes", [(2, 3), (2, 40), (1, 9, [0, 4, 4, 9])])
def test_options_become_those_of_the_rule(device, function, sizes):
    packing = {"cu_seqlens": sizes[2]} if sizes[2:] else {}
    inputs = example(device, torch.float32, *sizes[:2], 4, 2, 16, 8, scale=0.5, **packing)
    (A_log, dt_bias), first = torch.randn(2, 4, device=device), inputs["initial_state"].mT.clone()
    activated = {
        "g": -A_log.exp() * softplus(inputs["g"] + dt_bias),
        "beta": 2 * inputs["beta"].sigmoid(),
    }
    exact, last = by_steps(**inputs | activated)
    given = (
        for_fla(inputs) | {"initial_state": first} | {name: inputs[name].long() for name in packing}
    )
    found = function(
        **given,
        use_gate_in_kernel=True,
        A_log=A_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=True,
        state_v_first=True,
    )
    torch.testing.assert_close(found, (exact, last.mT))
    assert torch.equal(first, inputs["initial_state"].mT)


@both
def test_mixed_types_and_gradients(device, function):
    inputs = example(device, torch.float32, 1, 3, 2, 1, 16, 8)
    v = inputs["v"].bfloat16().requires_grad_()
    out, last = function(**for_fla(inputs) | {"v": v, "output_final_state": False})
    exact, _ = by_steps(**inputs | {"v": v.float()})
    assert last is None
    torch.testing.assert_close(out, exact)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), v) for each in (out, exact)))


def test_the_recurrent_one_needs_only_q_k_and_v(device):
    inputs = example(device, torch.float32, 1, 3, 2, 1, 16, 8)
    q, k, v = inputs["q"], inputs["k"] / 8, inputs["v"]
    exact, _ = by_steps(q, k, v, None, torch.ones_like(v[..., 0]), l2_norm=False)
    torch.testing.assert_close(fused_recurrent_gated_delta_rule(q, k, v)[0], exact)


@both
@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("gk", "does not support gk"),
        ("cp_context", "does not support cp_context"),
        ("head_first", "does not support head_first"),
        ("allow_neg_eigval", "needs use_beta_sigmoid_in_kernel"),
        ("use_gate_in_kernel", "A_log is None"),
    ],
)
def test_what_would_change_the_result_is_not_ignored(function, option, message):
    with pytest.raises(
        (fusejit.InvalidArgumentError, TypeError), match=f"{message}|has no argument {option}"
    ):
        function(**for_fla(example("cpu", torch.float32, 1, 3, 1)), **{option: True})


def test_an_installed_package_keeps_its_other_ops(tmp_path):
    (tmp_path / "fla/ops").mkdir(parents=True)
    (tmp_path / "fla/__init__.py").write_text("from fla.ops.gated_delta_rule import *")
    (tmp_path / "fla/ops/gated_delta_rule.py").write_text(
        "def chunk_gated_delta_rule(): pass\n"
        "def fused_recurrent_gated_delta_rule(): pass\ndef other(): pass"
    )
    script = f"""
import sys
sys.path.append({str(tmp_path)!r})
from fusejit import compat
import fla
for replace in False, True:
    print("fla" in compat.install(replace=replace))
    print(fla.chunk_gated_delta_rule is compat.chunk_gated_delta_rule)
print(fla.other.__name__)
"""
    assert run_python("-c", script).split() == ["False", "False", "True", "True", "other"]
