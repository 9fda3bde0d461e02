"""Sorts torch's operations by what a patched layer does with them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusejit._fuse.constants import CASTS
from fusejit._fuse.operations import OPERATIONS
from fusejit._fuse.results import leaves_of
from fusejit._fuse.shaping import VIEWS


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PROPERTIES = _names(
    """shape size __len__ numel dim ndim dtype device is_cuda is_floating_point is_complex
    element_size"""
)
TRANSPOSES = _names("permute transpose swapaxes swapdims movedim moveaxis t T mT")
RESHAPES = _names("view reshape view_as reshape_as expand expand_as broadcast_to") | TRANSPOSES
"""They tend to name a batch or a length, which would make a trace hold for that alone."""
SPLITS = _names("chunk split split_with_sizes unbind")
NORMS = _names("layer_norm rms_norm")

_MAKERS = _names("arange empty full ones zeros new_empty new_full new_ones new_zeros")
_BY_TORCH = _MAKERS | _names(
    """argmax argmin binary_cross_entropy_with_logits broadcast_tensors copy cosine_similarity
    cross_entropy cuda embedding flip gather index_select l1_loss linear max min mse_loss one_hot
    outer pad prelu repeat roll scatter std_mean take_along_dim tile var_mean"""
)
"""`fuse` knows these, but in a layer they seldom keep within a row."""
_PURE = _names(
    """matmul __matmul__ mm bmm addmm baddbmm einsum conv1d conv2d conv3d topk sort argsort cumsum
    scaled_dot_product_attention"""
)
"""`fuse` does not know these. They change none of their arguments."""
_DIMENSION_AT = {
    **dict.fromkeys("norm linalg_norm linalg_vector_norm normalize".split(), 2),
    **dict.fromkeys(
        """sum mean amax amin any all var std logsumexp softmax softmin log_softmax special_softmax
        special_log_softmax special_logsumexp cat concat concatenate stack""".split(),
        1,
    ),
    "repeat_interleave": 2,
}
_LINEAR = _names(
    """add sub subtract rsub __rsub__ mul multiply div divide true_divide __truediv__ neg negative
    cat concat concatenate stack clone"""
)


def is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    is_augmented = name.startswith("__i") and f"__{name[3:]}" in OPERATIONS
    is_named = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return is_augmented or is_named or bool(kwargs.get("inplace")) or kwargs.get("out") is not None


def can_be_repeated(name: str) -> bool:
    return name in OPERATIONS or name in _PURE or name in PROPERTIES


def is_row_wise(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """As far as can be told without sizes."""
    if name == "dropout":
        return not (kwargs.get("training", True) and kwargs.get("p", 1))
    if name == "__getitem__":
        return not any(isinstance(each, Tensor) for each in leaves_of(args[1:]))
    if name in _DIMENSION_AT:
        given = [*args[_DIMENSION_AT[name] :], kwargs.get("dim", kwargs.get("axis"))]
        return leaves_of(given[0]) == [-1]
    return name in OPERATIONS and name not in _BY_TORCH


def has_free_width(name: str, operands: int) -> bool:
    """Whether its last dimension may be a length, which no kernel should bake in.

    `operands` counts those that are not weights.
    """
    is_product = name in ("matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum") and operands > 1
    return is_product or name in _MAKERS or name.startswith(("cumsum", "conv"))


def is_free(name: str) -> bool:
    """Whether it may well launch nothing."""
    return name in VIEWS or name in CASTS


def gains(names: Sequence[str]) -> bool:
    """Whether one kernel for these is worth its checks. It is not for a scaled sum."""
    kernels = [each for each in names if not is_free(each)]
    return len(kernels) > 1 + _LINEAR.issuperset(kernels)
