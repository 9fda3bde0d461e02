"""Seeded programs with views, writes in place and operations that cannot be fused, for the backend.

`python random_programs.py FIRST COUNT DEVICE` checks a range of seeds.
"""

import random
import sys
from itertools import combinations

import torch

FRESH = """{a} + {b}; {a} * {b}; {a} * 2 - {b}; {a}.tanh(); F.silu({a}) * {b}; {a}.softmax(-1)
    -{a}; {a} * ({a}.square().mean(-1, keepdim=True) + 1).rsqrt()
    F.layer_norm({a}, {a}.shape[-1:]) * {b}; torch.where({a} > {a}.detach().amin() - 1, {a}, {b})
    {a}.sum(-1); {a}.sin().sum(0); {a}.cos().mean(); torch.cat([{a}.sin(), {b}], -1); {a}.clone()
    {a}.contiguous(); {a}.reshape(-1, 4); {a}.flatten(-2); F.linear({a}.tanh(), w)
    F.linear({a}, w) + {b}; F.linear({a}, w).sigmoid() * F.linear({a}, u); {a}.cumsum(-1)
    {a}.flip(0); {a}.tril(); {a}.double().float(); {a} @ w; {a}.index_select(0, i)
    F.dropout({a}, 0.5); {a} + torch.randn_like({a})"""
VIEWS = """{a}[..., :4]; {a}[..., 1::2]; {a}[1:]; {a}[0]; {a}.mT; {a}.transpose(0, 1); {a}[None]
    {a}.unflatten(-1, (2, -1)); {a}.view(-1, 8); {a}.chunk(2, -1)[1]; {a}.float(); {a}.detach()
    {a}.expand(2, *{a}.shape); F.dropout({a}, 0.5, False); {a}.unbind(0)[-1]"""
WRITES = """{a}.mul_(0.5); {a} += {b}.sin(); {a}.copy_({b}.cos()); {a}[..., 0] = 1
    F.relu({a}, True); {a}.index_copy_(0, i, {b}.sin()[:2] * 2); {a}[i] = {b}.cos()[:2] + 1
    torch.sin({a} * 2, out={a}); {a}.index_copy_(1, i, {b}[:, :2].cos() * 3); i.add_(0)
    torch._dynamo.graph_break()"""


def _forms(text):
    return [each.strip() for each in text.replace("\n", ";").split(";")]


def inputs(device, is_trained):
    torch.manual_seed(0)
    shapes = (3, 4, 8), (3, 4, 8), (4, 8), (8, 8), (8, 8)
    tensors = [torch.randn(each, device=device).requires_grad_(is_trained) for each in shapes]
    return *tensors, torch.tensor([2, 0], device=device)


def function_of(lines, results):
    body = "".join(f"\n    {line}" for line in [*lines, f"return {', '.join(results)},"])
    scope = {"torch": torch, "F": torch.nn.functional, "__name__": __name__}
    exec(f"def program(v0, v1, v2, w, u, i):{body}", scope)
    return scope["program"]


def outcome(function, device, is_trained):
    given = inputs(device, is_trained)
    results = function(*given)
    ends = [each.sin().sum() for each in results if each.requires_grad]
    gradients = torch.autograd.grad(ends, given[:-1], materialize_grads=True) if ends else ()
    return [*results, *given], gradients


def draw(seed):
    """Each line is kept only if torch can run and differentiate the program with it."""
    generator, lines, names = random.Random(seed), [], ["v0", "v1", "v2"]
    is_trained = seed % 3 == 0
    while len(lines) < 14:
        kind = generator.choices([FRESH, VIEWS, WRITES], [6, 2, 2])[0]
        a, b = generator.choice(names[-4:]), generator.choice(names)
        line = generator.choice(_forms(kind)).format(a=a, b=b)
        new = [] if kind is WRITES else [f"v{len(names)}"]
        line = line if kind is WRITES else f"{new[0]} = {line}"
        try:
            found = outcome(function_of([*lines, line], names + new), "cpu", is_trained)[0]
        except (RuntimeError, IndexError, ValueError):
            continue
        if all(each.numel() for each in found):
            lines, names = [*lines, line], names + new
    return lines, sorted({names[-1], *generator.sample(names, 3)}), is_trained


def layout(tensors):
    """Their strides where those matter, and which share memory."""
    strides = [
        [n for n, size in zip(it.stride(), it.shape, strict=True) if size > 1] for it in tensors
    ]
    places = [each.untyped_storage().data_ptr() for each in tensors]
    return (
        strides,
        [a == b for a, b in combinations(places, 2)],
        [it.requires_grad for it in tensors],
    )


def check(seed, device):
    lines, results, is_trained = draw(seed)
    function, text = function_of(lines, results), "\n".join([f"seed {seed}", *lines, str(results)])
    theirs = outcome(function, device, is_trained)
    torch.compiler.reset()
    options = {"dynamic": seed % 5 == 4, "mode": "reduce-overhead" if seed % 2 else None}
    compiled = torch.compile(function, backend="fusejit", **options)
    for _ in range(3 if device == "cuda" else 1):
        ours = outcome(compiled, device, is_trained)
        torch.testing.assert_close(
            ours, theirs, rtol=2e-4, atol=2e-4, msg=lambda it: f"{text}\n{it}"
        )
        assert layout(ours[0]) == layout(theirs[0]), text


if __name__ == "__main__":
    for each in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        check(each, sys.argv[3])
    print("all agree")
