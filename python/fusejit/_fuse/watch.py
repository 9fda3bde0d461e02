"""Finds every value that a function can read, so that no change to one goes unnoticed.

It follows the names in the function's bytecode: through globals, closures and defaults, into the
objects that those hold, and on through the functions and methods that it finds there. That reaches
more than a run reads. The result is a list of steps, which each call repeats.
"""

from __future__ import annotations

import builtins
import enum
import sys
from collections.abc import Callable
from functools import cache, cached_property, partial
from inspect import getattr_static
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from fusejit import _native
from fusejit._errors import FusionError
from fusejit._fuse.bytecode import COMPARES_IDENTITY, PASSES_SELF, reads_of

if TYPE_CHECKING:
    from torch import Tensor, nn

ROOT, CONSTANT, ATTRIBUTE, ITEM, INDEX, CALL = range(6)
ANYTHING, SAME, EQUAL, TYPE, ALIAS, ABSENT, TENSOR, NUMBER = range(8)
"""Watch::Read and Watch::Expect, in native/trace.cpp."""

MAX_STEPS = 2000

_VALUES = (int, float, complex, str, bytes, range, frozenset, slice)
_FIXED = (type(None), type(...), enum.Enum)
_PURE_PACKAGES = frozenset(
    """torch builtins math cmath operator _operator functools _functools itertools typing
    collections abc contextlib dataclasses enum logging warnings fusejit""".split()
)
"""What their functions give depends on their arguments alone, or has no bearing on a result."""

_IMPURE_BUILTINS = frozenset("open input eval exec globals id __import__".split())
_EFFECTS = frozenset(
    """manual_seed manual_seed_all set_rng_state set_default_dtype set_default_device
    set_float32_matmul_precision use_deterministic_algorithms allow_tf32 synchronize""".split()
)
"""torch's functions that do more than give a value."""
_SETTINGS = frozenset(
    """is_grad_enabled is_autocast_enabled is_inference_mode_enabled get_default_dtype
    get_float32_matmul_precision are_deterministic_algorithms_enabled get_autocast_dtype""".split()
)
_IMPLICIT = """__call__ __getitem__ __getattr__ __iter__ __len__ __bool__ __float__ __index__
    __contains__ __enter__""".split()
_MAKERS = "__new__", "__init__", "__post_init__", "forward"
"""What runs if a function makes an instance, and calls that."""
HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_MISSING = object()


class Step(NamedTuple):
    parent: int
    read: int
    key: Any
    expect: int
    expected: Any
    length: int


def package_of(item: Any) -> str:
    return str(getattr(item, "__module__", None)).partition(".")[0]


def is_pure_package(module: str | None) -> bool:
    return str(module).partition(".")[0] in _PURE_PACKAGES


def of_torch(*names: str) -> tuple[Any, ...]:
    """There are none until something else imports it."""
    torch = sys.modules.get("torch")
    return () if torch is None else tuple([attrgetter(name)(torch) for name in names])


class Watch:
    """`roots` are a function, its args and its kwargs.

    `enters` says which modules' calls are traced, if not all. Floats are then watched as well.
    """

    def __init__(
        self, roots: tuple[Any, ...], enters: Callable[[nn.Module], bool] | None = None
    ) -> None:
        self.function, self.enters = roots[0], enters
        self.tensor_types, self.module_types = of_torch("Tensor"), of_torch("nn.Module")
        self.value_types = _VALUES + of_torch("Size", "device")
        self.fixed_types = _FIXED + of_torch("dtype", "memory_format", "finfo", "iinfo")
        self.names: set[str] = {*_IMPLICIT}
        """The attributes that any of the code may read."""
        self.strings: set[str] = set()
        self.builtins: set[str] = set()
        self.habits: set[str] = set()
        self.owner = _owner_of(*roots[:2])
        """Its hooks run outside the function."""
        known, sets = None, (self.names, self.strings, self.builtins, self.habits)
        while known != (known := [*map(len, sets)]):
            self.steps: list[Step] = []
            self.tensors: list[Tensor] = []
            """The arguments' come first."""
            self.twins: list[int] = []
            """For each, the first that is the same object; or -1 if no code can tell."""
            self.numbers: list[float] = []
            self.captured: dict[int, int] = {}
            """By id, the places of the other tensors."""
            self.seen: dict[int, tuple[int, Any]] = {}
            self.objects: list[tuple[Any, int, str]] = []
            self.argument(roots[1], 1, ROOT, None)
            self.argument(roots[2], 2, ROOT, None)
            self.visit(roots[0], 0, ROOT, None, getattr(roots[0], "__name__", "the function"))
            for each in self.objects:
                self.look_inside(*each)
        for name in self.names & _EFFECTS:
            self.refuse(f"later calls would leave out its {name}; do that outside")
        for name in self.names & _SETTINGS:
            for read in of_torch(name):
                self.add_setting(partial(read, "cuda") if name == "get_autocast_dtype" else read)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, self.tensor_types)

    def is_wrapper(self, value: Any) -> bool:
        """Whether its `__wrapped__` is traced in its place, as another fused function's is."""
        return hasattr(type(value), "_traces_for")

    def type_to_expect(self, tensor: Any) -> type | None:
        """None for any of torch's."""
        return None

    def add(
        self, parent: int, read: int, key: Any, expect: int, expected: Any = None, length: int = -1
    ) -> int:
        self.steps.append(Step(parent, read, key, expect, expected, length))
        if len(self.steps) > MAX_STEPS:
            self.refuse(f"it can reach over {MAX_STEPS} values; pass what it needs as arguments")
        return len(self.steps) - 1

    def guard(self) -> _native.Trace:
        """Its `gather` gives a call's tensors and floats, if all else is as it was."""
        return _native.Trace(self.steps, [], None, None, None, None)

    def refuse(self, why: str) -> NoReturn:
        code = getattr(self.function, "__code__", None)
        place = f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}" if code else "it"
        raise FusionError(f"cannot fuse {place}: {why}")

    def add_setting(self, read: Callable[[], Any]) -> None:
        self.add(self.add(0, CONSTANT, read, ANYTHING), CALL, None, EQUAL, read())

    def argument(self, value: Any, parent: int, read: int, key: Any) -> None:
        """Its tensors and floats are found in the order in which the tracer replaces them."""
        kind = type(value)
        if self.is_tensor(value):
            self.tensor(value, parent, read, key, "an argument")
        # Code that asks for types would see that a proxy is no float.
        elif isinstance(value, float) and not (
            {"isinstance", "type"} & self.builtins or "is_tensor" in self.names or self.enters
        ):
            self.add(parent, read, key, NUMBER)
            self.numbers.append(value)
        elif kind in (tuple, list, dict) or (
            isinstance(value, tuple)
            and (hasattr(value, "_fields") or package_of(kind) == "torch")
            and kind not in self.value_types
        ):
            step = self.add(parent, read, key, TYPE, kind, len(value))
            for place, each in value.items() if kind is dict else enumerate(value):
                self.argument(each, step, ITEM if kind is dict else INDEX, place)
        else:
            self.visit(value, parent, read, key, f"an argument, a {kind.__name__}")

    def tensor(self, value: Tensor, parent: int, read: int, key: Any, path: str) -> int:
        twin = -1
        if COMPARES_IDENTITY in self.habits:
            twin = next((i for i, it in enumerate(self.tensors) if it is value), len(self.tensors))
        self.tensors.append(value)
        self.twins.append(twin)
        step = self.add(parent, read, key, TENSOR, self.type_to_expect(value), twin)
        self.objects.append((value, step, path))
        return step

    def visit(self, value: Any, parent: int, read: int, key: Any, path: str) -> None:
        add = partial(self.add, parent, read, key)
        if value is _MISSING:
            add(ABSENT)
        elif isinstance(value, self.value_types) or (
            package_of(type(value)) == "numpy"
            and value.__class__.__name__.startswith(("float", "int", "uint", "bool"))
        ):
            add(EQUAL, value)
            if isinstance(value, str) and "getattr" in self.builtins:
                self.strings.add(value)
        elif isinstance(value, self.fixed_types):
            add(SAME, value)
        elif isinstance(value, MethodType):
            self.objects.append((value, add(ANYTHING), path))
        elif (
            isinstance(value, (FunctionType, BuiltinFunctionType, ModuleType, type))
            or package_of(type(value)) == "logging"
        ):
            step = add(SAME, value)
            if id(value) not in self.seen:
                self.seen[id(value)] = step, value
                self.objects.append((value, step, path))
        elif id(value) in self.seen:
            add(ALIAS, None, self.seen[id(value)][0])
        elif self.is_tensor(value):
            self.captured[id(value)] = len(self.tensors)
            self.seen[id(value)] = self.tensor(value, parent, read, key, path), value
        else:
            is_sized = isinstance(value, (tuple, list, dict))
            step = add(TYPE, type(value), len(value) if is_sized else -1)
            self.seen[id(value)] = step, value
            self.objects.append((value, step, path))

    def look_inside(self, value: Any, step: int, path: str) -> None:
        kind = type(value)
        if self.is_tensor(value):
            self.own_attributes(value, step, path)
            if self.builtins & {"isinstance", "type"}:
                self.add(step, ATTRIBUTE, "__class__", SAME, kind)
        elif isinstance(value, MethodType):
            self.visit(value.__self__, step, ATTRIBUTE, "__self__", "self")
            self.visit(value.__func__, step, ATTRIBUTE, "__func__", path)
            # Unlike torch's functions, its modules' methods read attributes that must be watched.
            self.code(value.__func__, path)
        elif self.is_wrapper(value):
            self.visit(value.__wrapped__, step, ATTRIBUTE, "__wrapped__", path)
        elif isinstance(value, FunctionType):
            self.code(value, path)  # One of torch's may be a module's forward.
            if package_of(value) not in _PURE_PACKAGES:
                self.own_attributes(value, step, path)
        elif isinstance(value, ModuleType):
            if not is_pure_package(value.__name__):
                self.own_attributes(value, step, path)
        elif isinstance(value, type):
            # The tracer refuses a call of such a Function.
            if not issubclass(value, of_torch("autograd.Function")):
                self.classes(value, path, *_MAKERS)
        elif isinstance(value, partial):
            for name in "func", "args", "keywords":
                self.visit(getattr(value, name), step, ATTRIBUTE, name, path)
        elif isinstance(value, (tuple, list, dict)):
            read, items = (
                (ITEM, dict.items(value)) if isinstance(value, dict) else (INDEX, enumerate(value))
            )
            for key, each in items:
                self.visit(each, step, read, key, f"{path}[{key!r}]")
            if hasattr(value, "__dict__") and package_of(kind) not in _PURE_PACKAGES:
                self.instance(value, step, path)
        elif _is_pure(value):
            return
        elif hasattr(value, "__dict__") or hasattr(kind, "__slots__") or kind is object:
            self.instance(value, step, path)
        else:
            self.refuse(
                f"it reads {path}, a {kind.__name__}, which cannot be watched; pass what it needs "
                "as an argument, or keep that in a list or dict"
            )

    def code(self, function: Any, path: str) -> None:
        if not isinstance(function, FunctionType) or ~id(function) in self.seen:
            return
        self.seen[~id(function)] = 0, function
        if kind := vars(function).get("_stands_for"):  # A patched layer's method.
            own, name = self.add(0, CONSTANT, kind, ANYTHING), function.__name__
            return self.visit(getattr(kind, name), own, ATTRIBUTE, name, path)
        reads = reads_of(function.__code__)
        self.names |= reads.attributes
        self.strings |= reads.strings
        self.habits |= reads.habits
        if package_of(function) in _PURE_PACKAGES:
            return
        own = self.add(0, CONSTANT, function, ANYTHING)
        self.add(own, ATTRIBUTE, "__code__", SAME, function.__code__)  # Reloaders replace it.
        for name in "__defaults__", "__kwdefaults__":
            if getattr(function, name):
                self.visit(getattr(function, name), own, ATTRIBUTE, name, f"a default of {path}")
        scope = self.add(0, CONSTANT, function.__globals__, ANYTHING) if reads.globals else 0
        for name in reads.globals:
            if name in function.__globals__:
                self.visit(function.__globals__[name], scope, ITEM, name, name)
            elif name in _IMPURE_BUILTINS:
                self.refuse(f"what {name}() gives in {path} may change; pass it as an argument")
            elif hasattr(builtins, name):
                self.builtins.add(name)
            else:
                self.add(scope, ITEM, name, ABSENT)
        for name in reads.imports:
            self.visit(sys.modules.get(name), 0, CONSTANT, sys.modules.get(name), name)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                value = cell.cell_contents
            except ValueError:
                value = _MISSING
            self.visit(
                value, self.add(0, CONSTANT, cell, ANYTHING), ATTRIBUTE, "cell_contents", name
            )

    def wanted(self) -> list[str]:
        return sorted(self.names | self.strings if self.reads_by_text() else self.names)

    def reads_by_text(self) -> bool:
        return bool(self.builtins & {"getattr", "hasattr"})

    def own_attributes(self, value: Any, step: int, path: str) -> None:
        for name in self.wanted():
            if name in vars(value) and not name.startswith("__"):
                self.visit(vars(value)[name], step, ATTRIBUTE, name, f"{path}.{name}")
            elif name in self.strings and self.reads_by_text() and not hasattr(value, name):
                self.add(step, ATTRIBUTE, name, ABSENT)

    def classes(self, kind: type, path: str, *more: str) -> None:
        """What is read through a class or super(), rather than through an instance."""
        for each in kind.__mro__:
            if each in self.module_types or (
                package_of(each) in _PURE_PACKAGES and not issubclass(each, self.module_types)
            ):
                continue
            for name in (*self.wanted(), *more):
                found = vars(each).get(name, _MISSING)
                found = getattr(found, "__func__", None) or getattr(found, "fget", None) or found
                if isinstance(found, FunctionType):
                    self.code(found, f"{path}.{name}")
                elif (
                    found is not _MISSING
                    and getattr(each, name) is found
                    and not hasattr(found, "__set__")
                ):
                    self.visit(
                        found,
                        self.add(0, CONSTANT, each, ANYTHING),
                        ATTRIBUTE,
                        name,
                        f"{path}.{name}",
                    )

    def is_entered(self, module: nn.Module) -> bool:
        if module is self.owner:
            return PASSES_SELF in self.habits
        return self.enters is None or self.enters(module)

    def instance(self, value: Any, step: int, path: str) -> None:
        names = self.wanted()
        if isinstance(value, self.module_types) and self.is_entered(value):
            names += ["forward", *HOOKS * (value is not self.owner)]
            for name in HOOKS:
                (hooks,) = of_torch(f"nn.modules.module._global{name}")
                if id(hooks) not in self.seen:
                    self.visit(hooks, 0, CONSTANT, hooks, "a global hook")
        if self.builtins & {"getattr", "vars"} or "__dict__" in names:  # The name may be computed.
            names += [
                name
                for name, it in getattr(value, "__dict__", {}).items()
                if isinstance(it, self.value_types + self.fixed_types)
            ]
        if "super" in self.builtins or PASSES_SELF in self.habits:
            self.classes(type(value), path)
        store_step = cache(lambda store: self.add(step, ATTRIBUTE, store, ANYTHING))
        for name in dict.fromkeys(names):
            found = getattr(value, "__dict__", {}).get(name, _MISSING)
            found, its_path = getattr_static(value, name, found), f"{path}.{name}"
            store = next(
                (
                    it
                    for it in MODULE_STORES
                    if isinstance(value, self.module_types) and name in getattr(value, it)
                ),
                None,
            )
            if store:  # Going through Module.__getattr__ would take a microsecond.
                self.visit(getattr(value, store)[name], store_step(store), ITEM, name, its_path)
            elif found is _MISSING:
                if name in self.strings and name in names and not hasattr(value, name):
                    self.add(step, ATTRIBUTE, name, ABSENT)
            elif any(
                found is vars(base).get(name, _MISSING) for base in (*self.module_types, object)
            ):
                continue
            elif isinstance(found, property):
                self.code(found.fget, its_path)
            elif isinstance(found, cached_property):  # Reading it would set it.
                self.add(store_step("__dict__"), ITEM, name, ABSENT)
                self.code(found.func, its_path)
            elif _is_method(found) and name not in getattr(value, "__dict__", ()):
                if hasattr(value, "__dict__"):
                    self.add(store_step("__dict__"), ITEM, name, ABSENT)
                self.visit(
                    found, self.add(0, CONSTANT, type(value), ANYTHING), ATTRIBUTE, name, its_path
                )
                self.code(getattr(found, "__wrapped__", found), its_path)
                self.code(found, its_path)
            elif name not in ("__dict__", "__class__") and not (
                name.startswith("__") and not isinstance(found, FunctionType)
            ):
                self.visit(getattr(value, name, _MISSING), step, ATTRIBUTE, name, its_path)


MODULE_STORES = "_parameters", "_buffers", "_modules"


def _owner_of(function: Any, args: tuple[Any, ...]) -> Any:
    """The object that the function is a method of, if its code calls that `self`."""
    plain = getattr(function, "__func__", function)
    if getattr(getattr(plain, "__code__", None), "co_varnames", ())[:1] != ("self",):
        return None
    return function.__self__ if isinstance(function, MethodType) else next(iter(args), None)


def _is_method(found: Any) -> bool:
    return isinstance(found, FunctionType) or hasattr(type(found), "_traces_for")


def _is_pure(value: Any) -> bool:
    """Of what is not written in Python: whether it has no state."""
    if isinstance(value, BuiltinFunctionType):
        owner = getattr(value, "__self__", None)
        is_free = (
            owner is None
            or isinstance(owner, (ModuleType, type))
            or package_of(type(owner)).startswith("pybind")
        )
        return is_free and package_of(value) in _PURE_PACKAGES | {"numpy"}
    kind = type(value)
    return kind.__name__ in (
        "ufunc",
        "method_descriptor",
        "wrapper_descriptor",
        "OpOverload",
        "OpOverloadPacket",
    ) or package_of(kind) in ("logging", "typing")
