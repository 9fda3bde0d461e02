"""For comparing functions that give an output and a last state."""

import torch


def results(function, inputs, wide=False, last_size=1):
    """Both outputs and every gradient, by name."""
    leaves = {
        name: (each.double() if wide else each).detach().requires_grad_()
        for name, each in inputs.items()
        if torch.is_tensor(each) and each.is_floating_point()
    }
    outputs = function(**inputs | leaves, return_last_state=True)
    generator, dtype = torch.Generator().manual_seed(0), next(iter(inputs.values())).dtype
    grads = [torch.randn(it.shape, generator=generator).to(dtype).to(it) for it in outputs]
    grads[1] *= last_size
    found = torch.autograd.grad(outputs, [*leaves.values()], grads, materialize_grads=True)
    return dict(zip(["out", "last_state", *leaves], [*outputs, *found], strict=True))


def errors(found, exact):
    return {
        name: float((found[name].double() - it).detach().norm() / it.detach().norm().clamp(1e-30))
        for name, it in exact.items()
    }
