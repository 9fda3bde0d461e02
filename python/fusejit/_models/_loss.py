"""transformers' loss of a causal language model."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusejit._definitions import fused as definitions
from fusejit._models._attempts import Attempt
from fusejit._models._logits import Logits
from fusejit._models._reach import UnfitError, obstacle, warn_of_original

_cross_entropy = Attempt(definitions.cross_entropy, "the loss")


def _original() -> Any:
    return sys.modules["transformers.loss.loss_utils"].ForCausalLMLoss


def has_causal_loss(model: Any) -> bool:
    utils = sys.modules.get("transformers.loss.loss_utils")
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    if utils is None or code is None or "loss_function" not in code.co_names:
        return False
    usual = utils.LOSS_MAPPING.get(
        getattr(model, "loss_type", None), utils.LOSS_MAPPING["ForCausalLM"]
    )
    if vars(model).get("_loss_function", usual) not in (_original(), causal_lm_loss):
        return False
    ours, theirs = (inspect.signature(each).parameters for each in (causal_lm_loss, _original()))
    if [*ours] != [*theirs] or _original().__globals__ is not vars(utils):
        raise UnfitError("its loss is not the one that fusejit knows")
    return isinstance(getattr(type(model), "loss_function", None), property)


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Each position predicts the next one's label."""
    given = logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels
    if not isinstance(logits, Logits):
        if not (logits.is_cuda or logits.is_meta or torch.compiler.is_dynamo_compiling()):
            return _original()(*given, **kwargs)
        if reason := obstacle([logits]):
            warn_of_original("the loss", reason)
            return _original()(*given, **kwargs)
    if shift_labels is None:
        shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    labels = shift_labels.reshape(-1).to(logits.device)
    if isinstance(logits, Logits):
        counted = (labels != ignore_index).sum()
        # With no labels the division below gives an infinite gradient, which must reach no weight.
        loss = torch.where(counted > 0, logits.summed_loss(labels, ignore_index), 0)
        count = counted if num_items_in_batch is None else num_items_in_batch
    else:
        count, reduction = num_items_in_batch, "mean" if num_items_in_batch is None else "sum"
        loss = _cross_entropy(
            logits.reshape(-1, vocab_size), labels, ignore_index, reduction, 0, 0, 0
        )
    if count is None:
        return loss
    return loss / (count.to(loss.device) if isinstance(count, Tensor) else count)
