"""Lists the kernels of any model that transformers can build, by running it on the meta device."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fusejit import _native
from fusejit._errors import InvalidArgumentError
from fusejit._fuse.function import fusing_on_meta
from fusejit._fuse.results import leaves_of, mapped
from fusejit._models import patch_modules
from fusejit._models._children import is_plain_leaf
from fusejit._models._reach import quiet
from fusejit._models._rehearsal import example_for
from fusejit._runtime.deploy import Manifest
from fusejit._runtime.graphs import Program

_TRAINED: tuple[Callable[[nn.Module], bool], ...] = (
    lambda _: True,
    lambda module: isinstance(module, nn.Linear),  # As with adapters.
    lambda module: all(each.dim() < 2 for each in module.parameters(recurse=False)),
)
"""Whose parameters need gradients. That decides which backward kernels there are."""


class _Lister(TorchDispatchMode):
    """Notes our operators, and gives zeros to code that looks at values."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.manifest = manifest

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.name().removeprefix("fusejit::")
        if func.namespace == "fusejit" and name in ("fused", "fused_backward"):
            saves = name == "fused" and args[-1]
            self.manifest.add_graph(Program.of(args[0]).saving.text if saves else args[0])
        elif func.namespace == "fusejit" and name in _native.ops:
            examples = [(it.dtype, it.shape) if isinstance(it, Tensor) else it for it in args]
            self.manifest._native.add_op(_native.describe_call(name, tuple(examples)))
        try:
            return func(*args, **kwargs)
        except (NotImplementedError, RuntimeError):
            if func.namespace != "aten" or not any(map(_is_meta, leaves_of(args))):
                raise
        if name == "aten::_grouped_mm":  # It takes only bf16 on this device.
            return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(
                args[0].dtype
            )
        result = func(*mapped(_as_zeros, args), **mapped(_as_zeros, kwargs))
        if "device" in kwargs or func is torch.ops.aten.copy_.default:
            return result
        return mapped(lambda it: it.to("meta") if isinstance(it, Tensor) else it, result)


def _is_meta(item: Any) -> bool:
    return isinstance(item, Tensor) and item.is_meta


def _as_zeros(item: Any) -> Any:
    return torch.zeros((), dtype=item.dtype).expand(item.shape) if _is_meta(item) else item


def add(
    manifest: Manifest, path: str, dtype: str, ranks: int, training: bool, trusts: bool
) -> None:
    for each in _native.model_dtypes(path, dtype):
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            add_model(manifest, _build(os.path.expanduser(path), each, trusts), ranks, training)


def can_build(path: str) -> bool:
    try:
        _build(os.path.expanduser(path), torch.float32, False)
    except InvalidArgumentError:
        return False
    return True


def _build(path: str, dtype: torch.dtype, trusts: bool) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(
            path, trust_remote_code=trusts, local_files_only=True
        )
        own = getattr(config, "auto_map", {}) if trusts else {}
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        names = [
            *[each for each in ("AutoModelForCausalLM", "AutoModel") if each in own],
            *(getattr(config, "architectures", None) or ()),
            "AutoModelForCausalLM" if is_causal else "AutoModel",
        ]
        kind = next(getattr(transformers, each) for each in names if hasattr(transformers, each))
        with torch.device("meta"):
            if hasattr(kind, "_from_config"):
                return kind._from_config(config, dtype=dtype)
            return kind.from_config(config, dtype=dtype, trust_remote_code=trusts)
    except Exception as error:
        raise InvalidArgumentError(
            f"{path}: transformers cannot build this model: {error}"
        ) from error


def add_model(manifest: Manifest, model: Any, ranks: int, training: bool) -> None:
    _prepare_weights(model, ranks)
    replaced: dict[str, str] = {}
    patch_modules(model, True, replaced, {})
    # An activation must have no hook, and it runs with its parent.
    unseen = {
        name.rpartition(".")[0] if is_plain_leaf(model.get_submodule(name)) else name
        for name in replaced
    }
    for name in [*unseen]:
        model.get_submodule(name).register_forward_hook(lambda *_, n=name: unseen.discard(n))
    failure, packs = (
        "",
        any({"ssd", "gated_delta"} & {*each.split(", ")} for each in replaced.values()),
    )
    apart: list[str] | None = None
    with _Lister(manifest), quiet.on(), fusing_on_meta():
        for is_trained in _modes(model, training):
            with torch.set_grad_enabled(is_trained):
                try:
                    _run_whole(model, is_trained, packs)
                except Exception as error:
                    failure = f"without weights it gives {error!r}"
                apart = sorted(unseen - {""}) if apart is None else apart
                _run_layers(model, apart)
    if unseen or failure:
        what = failure or f"{min(unseen)} and {len(unseen) - 1} more of its layers are not reached"
        warnings.warn(
            f"some of the model's kernels may be missing, so record one run of it: {what}",
            stacklevel=1,
        )


def _prepare_weights(model: Any, ranks: int) -> None:
    """As from_pretrained would leave them on one rank."""
    kept = {*(model._keep_in_fp32_modules_strict or ())}
    kept |= {*(model._keep_in_fp32_modules or ())} if model.dtype is torch.float16 else set()
    for name, parameter in model.named_parameters():
        if kept & {*name.split(".")}:
            parameter.data = parameter.float()
        general = re.sub(r"\d+(?=\.)", "*", name)
        plan = (model.tp_plan or {}) if ranks > 1 else {}
        style = plan.get(general) or plan.get(general.rpartition(".")[0], "")
        is_matrix, shape = parameter.dim() > 1, [*parameter.shape]
        if style in ("colwise", "packed_colwise") or (style == "rowwise" and is_matrix):
            dim = -2 if is_matrix and style != "rowwise" else -1
            if shape[dim] % ranks:
                raise InvalidArgumentError(f"{name} cannot be divided among {ranks} ranks")
            shape[dim] //= ranks
            parameter.data = parameter.new_empty(shape)


def _modes(model: Any, training: bool) -> Iterator[bool]:
    model.eval()
    yield False
    for is_trained in _TRAINED if training else ():
        for module in model.train().modules():
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(parameter.is_floating_point() and is_trained(module))
        yield True


def _run_whole(model: Any, is_trained: bool, packs: bool) -> None:
    if model.main_input_name != "input_ids":
        return
    for batch in 2, 1:
        ids = torch.zeros(batch, 3, dtype=torch.long, device="meta")
        more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        result = model(input_ids=ids, use_cache=not is_trained, **more)
        if cache := {name: it for name, it in result.items() if isinstance(it, transformers.Cache)}:
            step = dict.fromkeys(("input_ids", *more), ids[:, :1])
            model(**step, use_cache=True, **cache)
        if "_loss_function" not in vars(model):
            _backward(result[0])
    if packs:
        _backward(model(input_ids=ids, seq_idx=ids.int(), use_cache=False)[0])
    for count in (None, 1) if "_loss_function" in vars(model) else ():
        _backward(model(input_ids=ids, labels=ids, use_cache=False, num_items_in_batch=count).loss)


def _run_layers(model: Any, names: list[str]) -> None:
    """Those that text does not reach, such as a vision tower's."""
    for layer in map(model.get_submodule, names):
        with suppress(Exception):
            x = example_for(layer, torch.empty(2, 3, 1, device="meta"))
            _backward(leaves_of(layer(x.requires_grad_(torch.is_grad_enabled())))[0])


def _backward(result: Tensor) -> None:
    if result.requires_grad:
        result.backward(torch.empty_like(result))
