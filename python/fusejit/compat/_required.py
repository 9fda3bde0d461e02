"""For the functions that look at a tensor before an op has checked it."""

from fusejit._errors import InvalidArgumentError


def check_given(function: str, **tensors: object) -> None:
    for name, tensor in tensors.items():
        if tensor is None:
            raise InvalidArgumentError(f"{function}: {name} is None; it must be a tensor")
