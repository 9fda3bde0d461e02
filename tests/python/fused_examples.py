"""What the tests of fused functions share."""

import torch
from torch import nn

import fusejit


def random(device, *shape, dtype=torch.float32, trained=False):
    return torch.randn(shape).to(device, dtype).requires_grad_(trained)


def listed(result):
    return [result] if isinstance(result, torch.Tensor) else [*result]


def compare(function, *arguments, fused=None, **tolerances):
    """With eager PyTorch: the outputs, with and without gradients, and then the gradients."""
    fused = fusejit.fuse(function) if fused is None else fused
    options = {"equal_nan": True, **tolerances}
    with torch.no_grad():
        torch.testing.assert_close(fused(*arguments), function(*arguments), **options)
    trained = [each for each in arguments if getattr(each, "requires_grad", False)]
    if trained:
        found = []
        for outputs in listed(fused(*arguments)), listed(function(*arguments)):
            outputs = [each for each in outputs if each.requires_grad]
            grads = [torch.arange(y.numel()).cos().view(y.shape).to(y) for y in outputs]
            found.append([*outputs, *torch.autograd.grad(outputs, trained, grads)])
        torch.testing.assert_close(found[0][-len(trained) :], found[1][-len(trained) :], **options)


def compiles():
    return fusejit.counters().compiles


@fusejit.fuse
def norm(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps, self.act = nn.Parameter(torch.randn(width)), 1e-3, nn.SiLU()

    def forward(self, x):
        return self.act(norm(x, self.weight, self.eps))

    def reference(self, x):
        return self.act(norm.__wrapped__(x, self.weight, self.eps))
