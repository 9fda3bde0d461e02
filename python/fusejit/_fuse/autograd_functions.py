"""Tells when traced code is in an autograd.Function's forward, whose backward a trace would lose.

`apply` has no Python frame in every version of torch. But it turns forward-mode derivatives off.
So does inference_mode, which unlike it also turns autograd's threads off.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def noticing_functions() -> Iterator[None]:
    """Those that were entered before do not count."""
    before = _switches()
    _switch(True, True)
    try:
        yield
    finally:
        _switch(*before)


def is_within_function() -> bool:
    return _switches() == (False, True)


def _switches() -> tuple[bool, bool]:
    return torch._C._is_fwd_grad_enabled(), torch._C._is_multithreading_enabled()


def _switch(forward_mode: bool, threads: bool) -> None:
    with torch._C.DisableTorchFunction():  # An outer trace must not see this.
        torch._C._set_fwd_grad_enabled(forward_mode)
        torch._C._set_multithreading_enabled(threads)
