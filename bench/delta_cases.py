"""The cases of the gated delta rule for kernels.py, with the heads of Qwen3-Next."""

from importlib.util import find_spec

import torch
from torch import Tensor

import fusejit
from case import Case, Function, random
from fusejit._definitions.delta import gated_delta as definition

SIZES = "4x2048x32", "1x512x32", "1x16384x32"
DEFAULT_CASES = (
    *(f"{op}/{sizes}" for op in ("gated_delta", "gated_delta_backward") for sizes in SIZES),
    *(f"gated_delta_update/{batch}x32" for batch in (1, 64)),
)
HEAD_SIZE = 128


def steps(batch: int, length: int, heads: int) -> list[Tensor]:
    """A key head serves two value heads, whose rates of decay are from 0.001 to 1."""
    q, k = (random(batch, length, heads // 2, HEAD_SIZE) for _ in range(2))
    g = -torch.rand(batch, length, heads, device="cuda") * torch.logspace(
        -3, 0, heads, device="cuda"
    )
    return [
        q,
        k,
        random(batch, length, heads, HEAD_SIZE),
        g,
        random(batch, length, heads).sigmoid(),
    ]


def with_peer(case: Case, upstream: Function) -> Case:
    case.contenders |= {"FLA": upstream} if find_spec("fla") else {}
    return case


def gated_delta(batch: int, length: int, heads: int) -> Case:
    def upstream(*inputs: Tensor) -> Tensor:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        out: Tensor = chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]
        return out

    case = Case(
        lambda: steps(batch, length, heads),
        lambda *inputs: definition(*inputs, None, None, HEAD_SIZE**-0.5, True)[0],
        {"fusejit": lambda *inputs: fusejit.gated_delta(*inputs, l2_norm=True)},
        rows=batch * length,
        compiles=False,
    )
    return with_peer(case, upstream)


def gated_delta_update(batch: int, heads: int) -> Case:
    def upstream(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

        out: Tensor = fused_recurrent_gated_delta_rule(
            q,
            k,
            v,
            g,
            beta=beta,
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )[0]
        return out

    case = Case(
        lambda: [random(batch, heads, HEAD_SIZE, HEAD_SIZE).float(), *steps(batch, 1, heads)],
        lambda state, *inputs: definition(*inputs, None, state, HEAD_SIZE**-0.5, True)[0],
        {"fusejit": lambda *inputs: fusejit.gated_delta_update(*inputs, l2_norm=True)},
        state=0,
        compiles=False,
    )
    return with_peer(case, upstream)


OPS = {"gated_delta": gated_delta, "gated_delta_update": gated_delta_update}
