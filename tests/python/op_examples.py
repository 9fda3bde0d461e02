"""Valid arguments for every op in the registry, found from its signature."""

import functools
import json
import random
import re
import subprocess
from pathlib import Path

import torch

import fusejit
from fusejit import _native

COMMAND = Path(fusejit.__file__).parent / "bin" / "fusejit"
LISTED = json.loads(subprocess.check_output([COMMAND, "ops", "--json"]))["ops"]
OPS = {op["op"]: op for op in LISTED if op["op"] in _native.ops}  # The others only name graphs.


@functools.cache
def alone(device):
    return fusejit.Communicator(
        device=device, rank=0, size=1, all_gather=lambda mine: [mine], nccl=False
    )


def draw(op, choose):
    """Its inputs, which may be invalid. A tensor is (dtype, shape)."""
    activations = [each for param in op["params"] for each in param["choices"]]
    options = {"float": [0.0, 0.5], "bool": [False, True], "activation": activations}
    options |= {"int": [2], "dtype": [None], "communicator": [0]}
    size = functools.cache(lambda name: choose([2, 2, 3, 4, 8, 16]))
    found, models = {}, {}

    def sizes(words):
        name, optional, sign, number = re.fullmatch(
            r"(\w+|\.\.\.)(\?)? ?(\S)? ?(\d+)?", words
        ).groups()
        if name == "..." or (optional and size(f"has {name}") == 2):
            return [3, 2] if name == "..." else []
        n, k = size(name), int(number or 1)
        return [{None: n, "*": n * k, "-": n - k, "/": -(-n // k)}[sign]]

    for line in op["signature"]:
        if line.startswith("->"):
            break
        name, mark, kind = re.fullmatch(r"(\w+)([?!]?): (.*)", line).groups()
        found[name] = choose(options[kind]) if kind in options else None
        if kind in options or (mark == "?" and choose([True, False, False])):
            continue
        if kind.startswith("like "):
            models[name] = kind.removeprefix("like ")
        else:
            dtype, dimensions = choose(re.findall(r"(\w*)\[(.*?)\]", kind))
            shape = [each for words in dimensions.split(", ") for each in sizes(words)]
            found[name] = (
                {"int32": torch.int32, "bool": torch.bool}.get(dtype, torch.float32),
                shape,
            )
    return found | {name: found[model] for name, model in models.items()}


@functools.cache
def valid_draws(name):
    """Those with the fewest arguments first."""
    choose, valid = random.Random(name).choice, []
    while len(valid) < 30:
        drawn = draw(OPS[name], choose)
        try:
            _native.plan_outputs(name, tuple(drawn.values()), False)
        except fusejit.InvalidArgumentError:
            continue
        valid.append(drawn)
    return sorted(valid, key=lambda drawn: sum(map(bool, drawn.values())))


def arguments_of(name, which, make):
    """Those of valid_draws(name)[which]. In the odd ones, the tensors are transposed in memory."""

    def tensor(key, dtype, shape):
        made = make(*shape)
        if dtype == torch.bool:
            return made.detach() > -0.5
        if dtype == torch.int32:
            numbers = torch.arange(made.numel(), dtype=dtype, device=made.device)
            return numbers.reshape(shape) // (2 * len(shape) - 1)
        if which % 2 == 1 and key != "checkpoints":  # Those must be contiguous.
            turned = make(*shape[::-1]).detach().permute(*reversed(range(len(shape))))
            made = turned.requires_grad_(made.requires_grad)
        made.data /= 3
        return made

    drawn = valid_draws(name)[which].items()
    values = {key: tensor(key, *it) if isinstance(it, tuple) else it for key, it in drawn}
    if "communicator" in values:
        values["communicator"] = alone(make(1).device)._number
    return tuple(values.values())


def with_outputs(name, make):
    inputs = arguments_of(name, -1, make)
    outputs = getattr(torch.ops.fusejit, name)(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return *inputs, *(make(*each.mT.shape).mT for each in outputs)


def within(name, make):
    """The state is the second half of a base, and comes first."""
    inputs = list(arguments_of(name, -1, make))
    state = inputs.pop([*_native.describe_op(name)[0].values()].index("Tensor(a!)"))
    base = make(2, *state.shape)
    return base, base.stride(), state.shape, base.stride()[1:], state.numel(), *inputs


# Each is an operator, and its arguments given a maker of tensors.
OPERATORS = [(name, functools.partial(arguments_of, name, i)) for name in OPS for i in (0, -1)]
OPERATORS += [
    (f"{name}_out", functools.partial(with_outputs, name))
    for name in OPS
    if _native.describe_op(name)[3]
]
UPDATES_WITHIN = [
    (f"{name}_within", functools.partial(within, name))
    for name in OPS
    if "Tensor(a!)" in _native.describe_op(name)[0].values()
]
