"""C++ calls of each of ATen's overloads, written from the schemas that torch is generated from."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
import torchgen
from torchgen.api import cpp
from torchgen.api.types import CppSignatureGroup
from torchgen.context import native_function_manager
from torchgen.gen import parse_native_yaml
from torchgen.model import Variant

# Each type's spelling in C++ and value in Python. `{}` is the argument's place in the call. The
# first has the very type, and the others are what people write for it.
INTEGER = ("v.integer[{}]", lambda v, at: v.numbers[at])
WIDE = ("v.wide[{}]", lambda v, at: v.numbers[at])
REAL = ("v.real[{}]", lambda v, at: v.numbers[at] + 0.5)
BRACED = ("{{v.integer[{}]}}", lambda v, at: [v.numbers[at]])
NOTHING = ("v.nothing", lambda v, at: None)
EMPTY = ("{{}}", lambda v, at: ())
SPELLINGS = {
    "Tensor": [("v.tensor[{}]", lambda v, at: v.tensors[at])],
    "TensorList": [("v.tensors", lambda v, at: v.tensors[:2])],
    "IntArrayRef": [("v.list[{}]", lambda v, at: [v.numbers[at]]), INTEGER, BRACED, WIDE, EMPTY],
    "int64_t": [WIDE, INTEGER],
    "double": [REAL, INTEGER],
    "bool": [("v.flag[{}]", lambda v, at: v.numbers[at] % 2 == 1)] * 2 + [INTEGER],
    "Scalar": [("v.scalar[{}]", REAL[1]), INTEGER, REAL, WIDE],
    "string_view": [("v.text", lambda v, at: "tanh"), ("v.letters", lambda v, at: "tanh")],
    "ScalarType": [("v.dtype", lambda v, at: torch.float64)],
    "Device": [("v.device", lambda v, at: torch.device("cpu"))],
    "Layout": [("v.layout", lambda v, at: torch.strided)],
    "MemoryFormat": [("v.format", lambda v, at: torch.contiguous_format)],
    "TensorOptions": [
        ("v.options", lambda v, at: torch.float64),
        ("v.dtype", lambda v, at: torch.float64),
    ],
}
PLACES = 16

PREAMBLE = r"""
using namespace at;

struct Values {
  Values(const std::vector<Tensor>& given, const std::vector<int64_t>& numbers)
      : tensor(given), tensors(tensor.data(), 2), wide(numbers) {
    for (int at = 0; at < PLACES; ++at) {
      integer[at] = wide[at], real[at] = wide[at] + 0.5, flag[at] = wide[at] % 2;
      scalar[at] = real[at], list[at] = IntArrayRef(&wide[at], 1);
    }
  }
  std::vector<Tensor> tensor;
  TensorList tensors;
  std::vector<int64_t> wide;
  int integer[PLACES];
  double real[PLACES];
  bool flag[PLACES];
  Scalar scalar[PLACES];
  IntArrayRef list[PLACES];
  std::nullopt_t nothing = std::nullopt;
  string_view text = "tanh";
  const char* letters = "tanh";
  ScalarType dtype = kDouble;
  Device device = kCPU;
  Layout layout = kStrided;
  MemoryFormat format = MemoryFormat::Contiguous;
  TensorOptions options = kDouble;
};

template <class T> std::optional<T> some(const T& value) { return value; }

// ATen's overloads are declared again with these, each giving its number.
template <int n> struct Overload { static constexpr int number = n; };
struct Unknown { Unknown(); };
struct OptionalIntArrayRef {
  OptionalIntArrayRef();
  OptionalIntArrayRef(std::nullopt_t);
  OptionalIntArrayRef(const int64_t&);
  OptionalIntArrayRef(const IntArrayRef&);
  OptionalIntArrayRef(const std::optional<IntArrayRef>&);
  OptionalIntArrayRef(const std::initializer_list<int64_t>&);
};

template <class T> py::object shown(const T& value) { return py::make_tuple(value)[0]; }

py::object number(int n) { return shown(n); }

template <py::object cases(int, Values&, bool)>
py::object with_values(int n, std::vector<Tensor> given, std::vector<int64_t> numbers, bool runs) {
  Values values(given, numbers);
  return cases(n, values, runs);
}
""".replace("PLACES", str(PLACES))


@dataclass
class Overload:
    """One C++ declaration. A method's first parameter is its tensor."""

    operator: torch._ops.OpOverload
    name: str
    is_method: bool
    parameters: list[tuple[str, str]]
    """The name and type of each."""
    required: int

    @property
    def model(self):
        return f"{'method' if self.is_method else 'function'}_{self.name}"

    def declaration(self, number):
        types = [kind for _, kind in self.parameters]
        listed = [kind + " = {}" * (at >= self.required) for at, kind in enumerate(types)]
        return f"Overload<{number}> {self.model}({', '.join(listed)});"

    def call(self, values):
        """As C++ converts the arguments."""
        arguments = {}
        for (name, kind), value in zip(self.parameters, values, strict=False):
            if isinstance(value, tuple):
                value = _DEFAULTS.get(kind)
            convert = _CONVERSIONS.get(_plain(kind), lambda same: same)
            name = "dtype" if kind == "TensorOptions" else name
            arguments[name] = None if value is None else convert(value)
        return self.operator(**arguments)


_DEFAULTS = {
    "IntArrayRef": [],
    "ScalarType": torch.uint8,
    "Scalar": 0,
    "int": 0,
    "int64_t": 0,
    "bool": 0,
    "double": 0,
    "TensorList": [],
    "string_view": "",
    "MemoryFormat": torch.contiguous_format,
}
"""What empty braces make, where that is not None."""


def _number(value):
    return value[0] if isinstance(value, list) else value


_CONVERSIONS = {
    "bool": lambda value: bool(_number(value)),
    "int64_t": lambda value: int(_number(value)),
    "int": lambda value: [int(_number(value))],
    "double": lambda value: float(_number(value)),
    "Scalar": _number,
    "IntArrayRef": lambda value: value if isinstance(value, list) else [int(value)],
}


def _plain(kind):
    return re.sub(r"^Optional|^optional<|>$", "", kind)


def _our_spelling(kind):
    kind = re.sub(r"const |&| |::std::|at::|c10::", "", kind).replace(
        "ITensorListRef", "TensorList"
    )
    if _plain(kind) in SPELLINGS:
        return kind
    return "optional<Unknown>" if kind.startswith("optional<") else "Unknown"


def overloads(names):
    folder = Path(torchgen.__file__).parent / "packaged/ATen/native"
    parsed = parse_native_yaml(str(folder / "native_functions.yaml"), str(folder / "tags.yaml"))
    found = {}
    for function in parsed.native_functions:
        if cpp.name(function.func) not in names:
            continue
        packet = getattr(torch.ops.aten, str(function.func.name.name))
        operator = getattr(packet, function.func.name.overload_name or "default")
        for variant in sorted(function.variants, key=str):
            is_method = variant == Variant.method
            with native_function_manager(function):
                group = CppSignatureGroup.from_native_function(function, method=is_method)
                for signature in group.signatures(symint=False):
                    given = signature.arguments()
                    parameters = [("self", "Tensor")] * is_method
                    parameters += [(each.name, _our_spelling(each.type)) for each in given]
                    required = is_method + sum(each.default is None for each in given)
                    overload = Overload(operator, signature.name(), is_method, parameters, required)
                    found.setdefault((overload.model, *(t for _, t in parameters)), overload)
    # ATen's headers add these by hand, so that a dimension is not taken for `unbiased`.
    by_hand = [
        Overload(getattr(torch.ops.aten, name).dim, name, is_method, parameters, 2)
        for name in ("var", "std")
        for is_method in (False, True)
        for parameters in [[("self", "Tensor"), ("dim", "int")]]
    ]
    return [*found.values(), *by_hand]


def _spellings(kind):
    plain = SPELLINGS.get("int64_t" if kind == "int" else _plain(kind), [])
    if kind == _plain(kind):
        return plain
    exact = [(f"some({text})", value) for text, value in plain[:1]]
    return [*exact, *(each for each in plain if each != EMPTY), NOTHING, EMPTY]


@dataclass
class Call:
    text: str
    modelled: str
    values: list


def _combinations(choices, is_method):
    """The first spelling of each, then the second... And the first, with braces in each place."""
    for n in range(max(map(len, choices))):
        yield [each[min(n, len(each) - 1)] for each in choices]
    exact = [each[0] for each in choices]
    for at in range(is_method, len(choices)):
        if exact[at] not in SPELLINGS["Tensor"]:  # An undefined one is of no use.
            yield [*exact[:at], EMPTY, *exact[at + 1 :]]


def calls(of):
    """By name, with each number of arguments."""
    found = defaultdict(dict)
    for overload in of:
        for count in range(max(overload.required, 1), len(overload.parameters) + 1):
            choices = [_spellings(kind) for _, kind in overload.parameters[:count]]
            for chosen in _combinations(choices, overload.is_method) if all(choices) else ():
                words = [text.format(at) for at, (text, _) in enumerate(chosen)]
                if set(words) == {"{}"}:  # It would not depend on the template's parameter.
                    continue
                if overload.is_method:
                    texts = [f"{words[0]}.{overload.name}({', '.join(words[1:])})"]
                else:
                    is_factory = any(kind == "TensorOptions" for _, kind in overload.parameters)
                    spaces = ["at", "torch"][: 1 + is_factory]
                    texts = [f"{each}::{overload.name}({', '.join(words)})" for each in spaces]
                for text in texts:
                    modelled = f"{overload.model}({', '.join(words)})"
                    found[overload.name][text] = Call(text, modelled, [v for _, v in chosen])
    return {name: list(each.values()) for name, each in found.items()}


def source(every_overload, calls_by_name):
    """`NAME(n, tensors, numbers, runs)` makes the nth call. Unless it runs, it gives the number of
    the overload that ATen picks. It gives None if our headers do not compile it, and -1 if only
    ATen's do not."""
    lines = [PREAMBLE, *(each.declaration(n) for n, each in enumerate(every_overload))]
    bindings = []
    for name, listed in calls_by_name.items():
        lines.append(f"namespace fusejit::aten {{ void {name}(Overload<0>); }}")
        lines.append(f"template <class V> py::object case_{name}(int n, V& v, bool runs) {{")
        lines.append("switch (n) {")
        lines += [
            f"case {n}: if constexpr (requires {{ {call.text}; }}) {{"
            f" if constexpr (requires {{ {call.modelled}; }})"
            f" return runs ? shown({call.text}) : number(decltype({call.modelled})::number);"
            " else return number(-1); } break;"
            for n, call in enumerate(listed)
        ]
        lines.append("}\nreturn py::none();\n}")
        bindings.append(f'm.def("{name}", with_values<case_{name}<Values>>);')
    return "\n".join([*lines, "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *bindings, "}"])
