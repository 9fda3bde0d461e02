"""A softmax and its backward pass as CUDA kernels of your own, and as one differentiable torch op.

Running this checks the op against plain PyTorch, and prints its time beside a device copy's.
"""

from collections.abc import Callable

import torch

import fusejit

SOURCE = """
#include <fusejit/device.cuh>
using namespace fusejit::device;
using Values = Row<T, N, THREADS>;

__global__ void __launch_bounds__(THREADS) softmax(const T* x, float scale, T* y) {
  wait_for_previous_kernel();
  const Values logits = Values::load(x + Values::start()) * scale;
  const Values powers = (logits - logits.max()).map([](float z) { return __expf(z); });
  (powers * (1 / powers.sum())).store(y + Values::start());
}

__global__ void __launch_bounds__(THREADS) gradient(const T* y, const T* dy, float scale, T* dx) {
  wait_for_previous_kernel();
  const Values p = Values::load(y + Values::start());
  const Values dp = Values::load(dy + Values::start());
  (p * (dp - (p * dp).sum()) * scale).store(dx + Values::start());
}
"""
gradient = fusejit.KernelOp(
    fusejit.Kernel(SOURCE, "gradient"),
    "y: T[..., N], dy: like y, scale: float -> dx: like y",
)
softmax = fusejit.KernelOp(
    fusejit.Kernel(SOURCE, "softmax"),
    "x: T[..., N], scale: float -> y: like x",
    backward=gradient,
)


def check(function: Callable[..., torch.Tensor], dtype: torch.dtype, width: int) -> None:
    """Against fp64, to a few roundings of the largest value."""
    x = torch.randn(64, width, device="cuda", dtype=dtype, requires_grad=True)
    exact, dy = x.detach().double().requires_grad_(), torch.randn_like(x)
    y, expected = function(x, 0.5), torch.softmax(exact * 0.5, -1)
    y.backward(dy)
    expected.backward(dy.double())
    for ours, theirs in (y, expected), (x.grad, exact.grad):
        tolerance = max(3 * torch.finfo(dtype).eps, 1e-5) * theirs.abs().max().item()
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=tolerance)


def microseconds(work: Callable[[], object], repeats: int = 20) -> float:
    """The GPU's time for one call, replayed from a CUDA graph."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            work()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / repeats


def main() -> None:
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        for width in 1001, 4096:
            check(softmax, dtype, width)
    check(torch.compile(lambda x, scale: softmax(x, scale), fullgraph=True), torch.bfloat16, 4096)
    print("The op and its gradient match PyTorch's, eager and compiled.")

    x, dy, out = torch.randn(3, 16384, 4096, device="cuda", dtype=torch.bfloat16)
    y = softmax(x, 1.0)
    print(f"{[*x.shape]} of bf16 on {torch.cuda.get_device_name()}")
    for name, tensors, work in [
        ("device copy", 2, lambda: out.copy_(x)),
        ("torch.softmax", 2, lambda: torch.softmax(x, -1)),
        ("forward", 2, lambda: softmax(x, 1.0)),
        ("backward", 3, lambda: gradient(y, dy, 1.0)),
    ]:
        time = microseconds(work)
        print(f"{name:14} {time:7.1f} us {tensors * x.nbytes / time / 1000:6.0f} GB/s")


if __name__ == "__main__":
    main()
