"""Functions for `fuse` that any NumPy-like library can also run, and so check."""

import numpy

import fusejit


def host(array):
    return array.get() if hasattr(array, "get") else numpy.asarray(array)


def draw(*shape):
    return numpy.random.default_rng(shape).standard_normal(shape, numpy.float32)


def assert_close(got, wanted, tolerance=2e-5):
    assert got.shape == wanted.shape
    assert (got.dtype.kind == "f") == (wanted.dtype.kind == "f")
    numpy.testing.assert_allclose(host(got), host(wanted), tolerance, tolerance)


def functions_of(xp):
    """Each takes x of [rows, 8] and a weight of [8]."""

    def gate(x):
        return x / (1 + xp.exp(-x))

    def rows(x, weight, eps=1e-6):
        h = x.astype(xp.float32)
        h *= 2
        left, right = xp.split(x, 2, axis=-1)
        return (
            (h / xp.sqrt((h**2).mean(axis=-1, keepdims=True) + eps) * weight).astype(x.dtype),
            xp.concatenate([gate(right), -left], axis=-1) * numpy.sqrt(2 / numpy.pi),
            xp.where(x > 0, xp.tanh(x), 2 - x) - x.max(axis=-1, keepdims=True),
            xp.clip(x, -0.5, 0.5) + xp.sign(x) * xp.maximum(x, weight) + xp.roll(x, 3, -1),
            xp.repeat(left, 2, axis=-1) + xp.tile(right, 2) + xp.flip(x, -1),
            x.reshape(*x.shape[:-1], 2, 4).transpose(0, 2, 1).reshape(x.shape),
            x.var(-1) + xp.std(x, axis=-1, ddof=1) + xp.linalg.norm(x, axis=-1) + xp.sum(x, -1),
            x.argmax(-1) + 8 * xp.argmin(x, axis=-1) + 64 * (x > 1).any(axis=-1),
        )

    def loss(x, weight):
        return xp.sqrt(((x - weight) ** 2).sum() / (x > 0).sum())

    def differences(x, weight):
        """Views of the library's own make its inputs and its output."""
        return ((x[1:] - x[:-1]) * weight).T

    return rows, loss, differences


def check_functions(xp, to_device):
    x, weight = draw(5, 8), draw(8)
    given = to_device(x), to_device(weight)
    for function, plain in zip(functions_of(xp), functions_of(numpy), strict=True):
        fused, wanted = fusejit.fuse(function), plain(x, weight)
        for got in fused(*given), fused(*given):
            pairs = zip(got, wanted, strict=True) if type(got) is tuple else [(got, wanted)]
            for each, its in pairs:
                assert type(each) is type(given[0])
                assert each.dtype != "float64"
                assert_close(each, its)
        assert len(fused._natives) == 1


def cross_entropy(logits, labels):
    kept = labels != -100
    logs = logits - numpy.log(numpy.exp(logits).sum(-1, keepdims=True))
    return -logs[kept, labels[kept]].mean()
