"""Seeded random row-wise functions, with arguments in random layouts, and their check against fp64.

Run it with a first seed, a count and a device to go through more of them than the tests do.
"""

import random
import sys

import torch

import fusejit

TYPES = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32]
ROWS = [(), (1,), (5,), (19,), (2, 3), (3, 1, 2), (2, 9)]
WIDTHS = [1, 3, 8, 24, 64, 96, 111, 128, 200, 256, 768, 1000, 4096, 4098]
WIDE = [12288, 16385, 40000, 65536, 262144, 600000]

UNARY = """-{0}; {0}.abs(); {0}.square() / 2; {0}.tanh(); {0}.sigmoid(); {0}.sin(); {0}.erf();
    F.silu({0}); F.gelu({0}); F.gelu({0}, approximate='tanh'); F.softplus({0}); F.elu({0});
    (-{0}.abs()).exp(); ({0}.square() + 1).log(); ({0}.square() + 0.5).rsqrt(); {0}.abs().log1p();
    ({0}.square() + 1) ** 0.3; {0} * eps; {0} / (1 + eps) - eps; {0}.to(narrow); {0}.to(wide)"""
OF_INPUTS = "{0}.relu(); {0}.clamp(-0.75, 1); torch.where({0} > 0.25, {0}, {0} / 8)"
BINARY = """{0} + {1}; {0} - {1}; {0} * {1}; {0} / ({1}.square() + 1); {0} + 0.5 * {0} * {1}"""
OVER_ROW = """{0} - {0}.mean(-1, keepdim=True); {0}.softmax(-1) * 4; {0}.log_softmax(-1) / 4;
    {0} * ({0}.square().mean(-1, keepdim=True) + eps).rsqrt();
    F.layer_norm({0}, {0}.shape[-1:], eps=eps);
    {0} / ({0}.norm(dim=-1, keepdim=True) + 1); {0} - {0}.logsumexp(-1, keepdim=True);
    {0} * ({0}.var(-1, keepdim=True, correction=0) + 1).rsqrt()"""
EXTREMES = "{0} / ({0}.abs().amax(-1, keepdim=True) + 1); {0} - {0}.amin(-1, keepdim=True)"


class Writer:
    def __init__(self, seed, device):
        self.random, self.device = random.Random(seed), device
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype, self.rows = self.random.choice(TYPES), self.random.choice(ROWS)
        self.arguments, self.lines, self.values = {}, [], []
        is_wide = self.random.random() < 0.08
        self.rows = (
            self.rows[:1] if is_wide and self.rows[:1] < (6,) else (2,) if is_wide else self.rows
        )
        width = self.random.choice(WIDE if is_wide else WIDTHS)
        self.values.append((self.input([*self.rows, width]), width))
        for _ in range(self.random.randint(1, 3 if is_wide else 7)):
            self.step(*self.random.choice(self.values[-2:]))
        outputs = {self.values[-1][0], self.random.choice(self.values[1:])[0]}
        if self.random.random() < 0.2:
            outputs.add(f"{self.values[-1][0]}.mean(-1)")
        self.lines.append(f"return {', '.join(sorted(outputs))},")
        head = f"def function(eps, narrow, wide, {', '.join(self.arguments)}):"
        self.text = "\n    ".join([head, *self.lines])

    def pick(self, formulas):
        return self.random.choice(formulas.split(";")).strip()

    def add(self, tensor):
        name = f"x{len(self.arguments)}"
        self.arguments[name] = tensor
        return name

    def input(self, shape):
        dtype = self.dtype if self.random.random() < 0.85 else torch.float32
        make = lambda *sizes: torch.randn(sizes, generator=self.generator).to(self.device, dtype)  # noqa: E731
        *rows, width = shape
        layouts = [
            lambda: make(*rows, width + 16)[..., 8:-8],
            lambda: make(*rows, width + 1)[..., 1:],
            lambda: make(*rows, width, 2)[..., 0],
            lambda: make(*rows[::-1], width).permute(*range(len(rows))[::-1], -1),
        ]
        tensor = self.random.choice(layouts)() if self.random.random() < 0.3 else make(*shape)
        return self.add(tensor.requires_grad_(not self.arguments or self.random.random() < 0.8))

    def other(self, width):
        """A new input, which may broadcast."""
        rows = [size if self.random.random() < 0.6 else 1 for size in self.rows]
        rows = self.random.choice([self.rows, [], rows, rows[1:]])
        return self.input([*rows, width if self.random.random() < 0.85 else 1])

    def indices(self, count, shape):
        return self.add(torch.randint(count, shape, generator=self.generator).to(self.device))

    def step(self, x, width):
        groups = self.random.choice([each for each in (1, 2, 3, 4, 8, 32) if width % each == 0])
        grouped, size = f"{x}.unflatten(-1, ({groups}, -1))", width // groups
        peers = [name for name, its in self.values if its == width]
        cut = self.random.randrange(width)
        steps = 2 * [
            lambda: (self.pick(UNARY).format(x), width),
            lambda: (self.pick(BINARY).format(x, self.other(width)), width),
            lambda: (self.pick(OVER_ROW).format(x), width),
        ] + [
            lambda: (self.pick(BINARY).format(x, self.random.choice(peers)), width),
            lambda: (
                f"{x} + ({self.pick(OF_INPUTS + ';' + EXTREMES).format(self.other(width))})",
                width,
            ),
            lambda: (f"({self.pick(OVER_ROW).format(grouped)}).flatten(-2)", width),
            lambda: (f"({grouped} * {self.input([size])}).flatten(-2)", width),
            lambda: (
                f"{grouped}.mean({self.random.choice([-1, -2])}, True)"
                f".expand_as({grouped}).flatten(-2)",
                width,
            ),
            lambda: (f"{grouped}.transpose(-1, -2).flatten(-2)", width),
            lambda: (
                f"{x}[..., {cut}::{(step := self.random.randint(1, 3))}]",
                len(range(cut, width, step)),
            ),
            lambda: (
                f"torch.cat([{x}, 2 * {(its := self.random.choice(self.values))[0]}], -1)",
                width + its[1],
            ),
            lambda: (f"{x}.roll({cut}, -1)", width),
            lambda: (f"{x}.repeat_interleave(2, -1)", 2 * width),
            lambda: (f"{x} * {x}.gather(-1, {self.indices(width, [*self.rows, 1])})", width),
            lambda: (f"{x} + {self.input([7, width])}[{self.indices(7, self.rows[-1:])}]", width),
        ]
        if size % 2 == 0:
            low, high = (f"{grouped}.chunk(2, -1)[{i}]" for i in (0, 1))
            even, odd = f"{x}[..., ::2]", f"{x}[..., 1::2]"
            steps += [
                lambda: (f"(F.silu({low}) * {high}).flatten(-2)", width // 2),
                lambda: (
                    f"{x} + torch.cat([-{high}, {low}], -1).flatten(-2) * {self.other(width)}",
                    width,
                ),
                lambda: (f"torch.stack([{even} - {odd}, {even} * {odd}], -1).flatten(-2)", width),
            ]
        formula, width = self.random.choice(steps)()
        self.values.append((f"v{len(self.values)}", width))
        self.lines.append(f"{self.values[-1][0]} = {formula}")


def results(function, arguments, types, grads=None):
    """Its outputs, and then its inputs' gradients."""
    outputs = function(0.125, *types, *arguments)
    generator = torch.Generator().manual_seed(0)
    grads = grads or [
        torch.randn(each.shape, generator=generator).to(each.device, each.dtype) for each in outputs
    ]
    trained = [each for each in arguments if each.requires_grad]
    found = torch.autograd.grad(
        outputs,
        trained,
        [its.to(y.dtype) for its, y in zip(grads, outputs, strict=True)],
        allow_unused=True,
    )
    found = [
        torch.zeros_like(x) if its is None else its for its, x in zip(found, trained, strict=True)
    ]
    return [each.detach() for each in (*outputs, *found)], grads


def assert_as_close_as_eager(ours, eager, exact, what="", coarsest=None):
    """Both round at random, so on few elements either may be ahead by some roundings."""
    assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype), what
    # Only what is beyond the type's range may be infinite. Eager may make NaNs of it and its row.
    is_beyond = exact.abs() > torch.finfo(ours.dtype).max
    assert torch.equal(ours[is_beyond], exact[is_beyond].to(ours.dtype)), what
    eager = torch.where(eager.isfinite(), eager, exact.to(eager.dtype))
    ours, eager, exact = (each[~is_beyond] for each in (ours, eager, exact))
    error, eagers = ((each.double() - exact).norm().item() for each in (ours, eager))
    spacing = torch.finfo(coarsest or ours.dtype).eps
    scale = exact.norm().item() + exact.numel() ** 0.5 / 16
    slack = spacing * scale * (4 if exact.numel() < 64 or spacing < 1e-6 else 0.1)
    assert error <= 1.5 * eagers + slack, (
        f"{what}: the error is {error:.3g}, and eager's {eagers:.3g}"
    )


def check(seed, device):
    writer = Writer(seed, device)
    scope = {"torch": torch, "F": torch.nn.functional, "__name__": f"seed_{seed}"}
    exec(writer.text, scope)
    function, arguments = scope["function"], [*writer.arguments.values()]
    fused, types = fusejit.fuse(function), (writer.dtype, torch.float32)
    try:
        eager, grads = results(function, arguments, types)
        wide = [
            it.detach().double().requires_grad_(it.requires_grad) if it.is_floating_point() else it
            for it in arguments
        ]
        exact, _ = results(function, wide, [torch.float64] * 2, grads)
        ours, _ = results(fused, arguments, types, grads)
        for i, each in enumerate(zip(ours, eager, exact, strict=True)):
            assert_as_close_as_eager(*each, f"result {i}", writer.dtype)
        if seed % 4 == 0:  # Without gradients a call takes another route.
            with torch.no_grad():
                direct = fused(0.125, *types, *arguments)
            for each in zip(direct, eager, exact, strict=False):
                assert_as_close_as_eager(*each, "a direct result", writer.dtype)
    except Exception as error:
        shapes = [
            (name, it.dtype, [*it.shape], it.stride(), it.requires_grad)
            for name, it in writer.arguments.items()
        ]
        raise AssertionError(f"seed {seed}: {error}\n{writer.text}\n{shapes}") from error


if __name__ == "__main__":
    first, count, device = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    if device == "cpu":
        from on_host import Host

        host = Host(1)
    failed = 0
    for seed in range(first, first + count):
        print(seed, end="\r", file=sys.stderr)
        try:
            check(seed, device)
        except AssertionError as error:
            failed += 1
            print(error, flush=True)
    sys.exit(f"{failed} of {count} failed" if failed else print(f"{count} passed"))
