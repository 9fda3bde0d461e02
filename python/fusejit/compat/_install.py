"""Modules that stand in for the causal_conv1d, mamba_ssm and fla packages."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType

from fusejit.compat import _conv_extension as extension
from fusejit.compat import _delta as delta
from fusejit.compat import _gated_norm as gated_norm
from fusejit.compat import _mamba as mamba
from fusejit.compat import _mamba2 as mamba2
from fusejit.compat import _references as references

_CONV = {
    "causal_conv1d_fn": mamba.causal_conv1d_fn,
    "causal_conv1d_update": mamba.causal_conv1d_update,
}
_DELTA = {
    "chunk_gated_delta_rule": delta.chunk_gated_delta_rule,
    "fused_recurrent_gated_delta_rule": delta.fused_recurrent_gated_delta_rule,
}

# Each package's modules, parents first. The versions are those whose interfaces these follow.
_MODULES: dict[str, dict[str, object]] = {
    "causal_conv1d": {"__version__": "1.6.1", **_CONV},
    "causal_conv1d.causal_conv1d_interface": {
        **_CONV,
        "causal_conv1d_ref": references.causal_conv1d_ref,
        "causal_conv1d_update_ref": references.causal_conv1d_update_ref,
    },
    "causal_conv1d.causal_conv1d_varlen": {
        "causal_conv1d_varlen_states": mamba2.causal_conv1d_varlen_states
    },
    "causal_conv1d.cpp_functions": {
        "causal_conv1d_fwd_function": extension.forward,
        "causal_conv1d_bwd_function": extension.backward,
        "causal_conv1d_update_function": extension.update,
    },
    "causal_conv1d_cuda": {
        "causal_conv1d_fwd": extension.causal_conv1d_fwd,
        "causal_conv1d_bwd": extension.causal_conv1d_bwd,
        "causal_conv1d_update": extension.causal_conv1d_update,
    },
    "mamba_ssm": {"__version__": "2.3.2", "selective_scan_fn": mamba.selective_scan_fn},
    "mamba_ssm.ops": {},
    "mamba_ssm.ops.selective_scan_interface": {
        "selective_scan_fn": mamba.selective_scan_fn,
        "selective_scan_ref": references.selective_scan_ref,
    },
    "mamba_ssm.ops.triton": {},
    "mamba_ssm.ops.triton.layernorm_gated": {
        "layernorm_fn": gated_norm.layernorm_fn,
        "rmsnorm_fn": gated_norm.rmsnorm_fn,
        "LayerNorm": gated_norm.LayerNormGated,
        "RMSNorm": gated_norm.RMSNormGated,
    },
    "mamba_ssm.ops.triton.ssd_combined": {
        "mamba_chunk_scan_combined": mamba2.mamba_chunk_scan_combined,
        "mamba_split_conv1d_scan_combined": mamba2.mamba_split_conv1d_scan_combined,
    },
    "mamba_ssm.ops.triton.selective_state_update": {
        "selective_state_update": mamba.selective_state_update,
        "selective_state_update_ref": references.selective_state_update_ref,
    },
    "fla": {"__version__": "0.6.2"},
    "fla.ops": {**_DELTA},
    "fla.ops.gated_delta_rule": {**_DELTA},
    "fla.ops.gated_delta_rule.chunk": {"chunk_gated_delta_rule": delta.chunk_gated_delta_rule},
    "fla.ops.gated_delta_rule.fused_recurrent": {
        "fused_recurrent_gated_delta_rule": delta.fused_recurrent_gated_delta_rule
    },
}

_ORIGIN = "fusejit.compat"


def install(*, replace: bool = False) -> list[str]:
    """Makes `causal_conv1d`, `causal_conv1d_cuda` and parts of `mamba_ssm` and `fla` importable.

    Call it before importing code that uses them. A package that is really installed is left alone,
    unless `replace` is set, which hides its kernels from later imports. mamba_ssm's layers can
    still be imported, and then call ours; fla keeps all but its gated delta rule. It changes
    nothing on disk, and returns the packages that fusejit now provides.
    """
    packages = [name for name in _MODULES if "." not in name]
    for package in packages:
        if not _is_ours(package) and (replace or not _exists(package)):
            _replace_in_fla() if package == "fla" and _exists(package) else _provide(package)
    return [package for package in packages if _is_ours(package)]


def _is_ours(package: str) -> bool:
    if package == "fla":
        rule = sys.modules.get("fla.ops.gated_delta_rule")
        return getattr(rule, "chunk_gated_delta_rule", None) is delta.chunk_gated_delta_rule
    spec = getattr(sys.modules.get(package), "__spec__", None)
    return spec is not None and spec.origin == _ORIGIN


def _exists(package: str) -> bool:
    if sys.modules.get(package) is not None:
        return True
    spec = find_spec(package)
    # Any folder of that name passes for a namespace package, which has no origin.
    return spec is not None and spec.origin is not None


def _provide(package: str) -> None:
    for name in list(sys.modules):
        if name.partition(".")[0] == package:
            del sys.modules[name]
    real = find_spec(package)
    for name, members in _MODULES.items():
        if name.partition(".")[0] == package:
            sys.modules[name] = _module(name, members)
    if package == "mamba_ssm" and real is not None and real.origin is not None:
        sys.modules[package].__path__ = [*(real.submodule_search_locations or ())]
        vars(sys.modules[package])["__getattr__"] = _layer


def _replace_in_fla() -> None:
    """Its many other ops stay, and import each other's modules."""
    rule = import_module("fla.ops.gated_delta_rule")
    ours = {id(getattr(rule, name)): function for name, function in _DELTA.items()}
    for name, module in [*sys.modules.items()]:
        if name.partition(".")[0] == "fla" and module is not None:
            members = vars(module)
            members.update({key: ours[id(it)] for key, it in members.items() if id(it) in ours})


def _layer(name: str) -> object:
    if name != "Mamba2":
        raise AttributeError(f"fusejit's stand-in for mamba_ssm has no {name}")
    return import_module("mamba_ssm.modules.mamba2").Mamba2


def _module(name: str, members: dict[str, object]) -> ModuleType:
    is_package = any(other.startswith(name + ".") for other in _MODULES)
    module = module_from_spec(ModuleSpec(name, None, origin=_ORIGIN, is_package=is_package))
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module
