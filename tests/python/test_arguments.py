"""Tensors where options belong, and tensors whose values are not those in their memory."""

import inspect

import numpy as np
import pytest
import torch

import fusejit
from fusejit import compat
from fusejit._ops import run
from fusejit.compat import _conv_extension
from test_library import OPERATORS, maker

NAMES = [name for name, _ in OPERATORS]


def call(name, arguments):
    """As a public function would."""
    if hasattr(torch.ops.fusejit, f"{name}_out"):
        outputs = getattr(torch.ops.fusejit, name).default._schema.returns
        arguments = (*arguments, *[None] * len(outputs))
    return run(name.removesuffix("_out"), *arguments)


def places_of_tensors(arguments):
    places = [i for i, each in enumerate(arguments) if torch.is_tensor(each)]
    assert places
    return places


@pytest.mark.parametrize(("name", "make_arguments"), OPERATORS, ids=NAMES)
def test_negated_views_are_read_and_written_with_their_sign(device, name, make_arguments):
    def outcome(negated):
        torch.manual_seed(0)
        given = list(make_arguments(maker(device)))
        for i in [at for at in negated if given[at].dtype is not torch.bool]:
            given[i] = torch._neg_view(given[i].neg_())
        results = call(name, given)
        results = results if isinstance(results, tuple) else (results,)
        tensors = [each for each in (*results, *given) if torch.is_tensor(each)]
        return [each.resolve_neg() for each in tensors if each.numel() > 0]

    places, expected = places_of_tensors(make_arguments(maker(device))), outcome([])
    for negated in [*([place] for place in places), places]:
        torch.testing.assert_close(outcome(negated), expected)


@pytest.mark.parametrize(("name", "make_arguments"), OPERATORS, ids=NAMES)
def test_conjugated_views_are_refused_as_complex(device, name, make_arguments):
    given = make_arguments(maker(device))
    for i in places_of_tensors(given):
        with pytest.raises(fusejit.InvalidArgumentError, match=r"is torch\.complex64"):
            call(name, (*given[:i], given[i].cfloat().conj(), *given[i + 1 :]))


def test_the_imaginary_part_of_a_conjugate_can_be_written(device):
    x, z = maker(device)(4, 32), torch.zeros(4, 32, dtype=torch.cfloat, device=device)
    fusejit.rms_norm(x, out=z.conj().imag)
    torch.testing.assert_close(z, -1j * fusejit.rms_norm(x))


def test_a_negated_input_of_a_compiled_program_keeps_its_sign_or_is_refused(device):
    z = torch.complex(*maker(device)(2, 4, 8))
    expected = fusejit.rms_norm(-z.imag[1:])

    def run_compiled(function, given, backend="inductor"):
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, backend=backend)(given)

    def norm(x):
        return fusejit.rms_norm(x[1:])

    torch.testing.assert_close(run_compiled(norm, z.conj().imag, "aot_eager"), expected)
    torch.testing.assert_close(run_compiled(lambda z: norm(z.conj().imag), z), expected)
    torch.testing.assert_close(run_compiled(lambda z: norm(z.imag), z.conj()), expected)
    for function, given in [
        (norm, z.conj().imag),
        (lambda x: norm(x.chunk(2)[1]), z.conj().imag),
        (lambda out: fusejit.rms_norm(expected, out=out[1:]), z.conj().imag),
    ]:
        with pytest.raises(RuntimeError, match="comes from a lazily negated"):
            run_compiled(function, given)


def test_gradients_pass_through_negated_views(device):
    x, dy = maker(device, True)(4, 32), maker(device)(4, 32)
    found = torch.autograd.grad(fusejit.rms_norm(torch._neg_view(x)), x, torch._neg_view(dy))
    torch.testing.assert_close(found, torch.autograd.grad(fusejit.rms_norm(-x), x, -dy))


@pytest.mark.parametrize(("name", "make_arguments"), OPERATORS, ids=NAMES)
def test_no_option_of_an_op_takes_a_tensor(device, name, make_arguments):
    given = make_arguments(maker(device))
    schema = getattr(torch.ops.fusejit, name).default._schema.arguments
    options = [(i, each.name) for i, each in enumerate(schema) if "Tensor" not in str(each.type)]
    assert options
    for i, option in options:
        for tensor in torch.nn.Parameter(torch.ones((), device=device)), torch.tensor(1):
            with pytest.raises(TypeError, match=f"{option} is a tensor"):
                call(name, (*given[:i], tensor, *given[i + 1 :]))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_learnable_alpha_is_refused_when_compiled_too(device, fullgraph):
    if fullgraph and torch.__version__ < "2.7":
        pytest.skip("torch 2.6 refuses it too, but drops the message of an error that it traces")
    x, alpha = maker(device)(2, 8), torch.nn.Parameter(torch.tensor(0.5, device=device))

    def add(x, alpha):
        return fusejit.fused_add_rms_norm(x, x, alpha=alpha)

    torch.compiler.reset()
    with pytest.raises((TypeError, torch._dynamo.exc.Unsupported), match="alpha is a tensor"):
        torch.compile(add, fullgraph=fullgraph, backend="eager")(x, alpha)


@pytest.mark.parametrize("dynamic", [False, True])
def test_numpy_scalars_are_options_when_compiled_too(device, dynamic):
    def add(x, eps, alpha):
        return fusejit.fused_add_rms_norm(x, x, eps=eps, alpha=alpha)

    torch.compiler.reset()
    x = maker(device)(2, 8)
    fast = torch.compile(add, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for eps, alpha in (0.5, 2), (4, 2), (4, -3):
        options = np.float64(eps), np.float32(alpha)
        torch.testing.assert_close(fast(x, *options), add(x, eps, alpha))


def test_an_option_that_compiled_numpy_code_works_out_is_refused(device):
    torch.compiler.reset()
    fast = torch.compile(lambda x: fusejit.rms_norm(x, eps=np.sqrt(2.0)), backend="aot_eager")
    with pytest.raises(RuntimeError, match="eps is worked out with NumPy"):
        fast(maker(device)(2, 8))


@pytest.mark.parametrize(
    "function",
    [
        compat.fused_rmsnorm,
        compat.rms_norm,
        compat.fused_add_rms_norm,
        compat.rms_norm_split_rope,
        compat.causal_conv1d_fn,
        compat.selective_scan_fn,
        compat.selective_state_update,
        _conv_extension.forward,
        _conv_extension.backward,
        _conv_extension.update,
    ],
    ids=lambda function: function.__name__,
)
def test_no_option_of_a_compat_function_takes_a_tensor(device, function):
    parameters = inspect.signature(function).parameters.values()
    plain = {torch.Tensor: maker(device)(2, 2, 2), float: 1.0, bool: False}
    given = {each.name: plain.get(each.annotation) for each in parameters}
    options = [each.name for each in parameters if each.annotation in (float, bool)]
    assert options
    for option in options:
        with pytest.raises(TypeError, match=f"{option} is a tensor"):
            function(**given | {option: torch.ones((), device=device)})
