"""What a call of an extension did, in a form that can be compared."""

import math
import warnings

import torch


def described(value):
    if isinstance(value, torch.Tensor):
        with torch._C.DisableTorchFunction():
            numbers = value.detach().double().flatten().tolist()
            layout = (value.dtype, value.shape, value.stride(), value.requires_grad)
        return type(value).__name__, layout, ["nan" if math.isnan(x) else x for x in numbers]
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    return type(value), value


def outcome(function, *arguments, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = described(function(*arguments, **keywords))
        except Exception as error:
            return type(error)
    return result, any("about 3" in str(each.message) for each in caught)
