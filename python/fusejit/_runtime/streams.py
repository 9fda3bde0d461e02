"""Which device and stream a user's kernel goes to."""

import sys

from fusejit._errors import InvalidArgumentError


def device_index(device: object) -> int:
    """Of an index, "cuda:1", or a library's device object. -1 stands for the current one."""
    # JAX's `id` counts the devices of all processes.
    text = str(getattr(device, "local_hardware_id", getattr(device, "id", device)))
    if device is None or text == "cuda":
        return -1
    number = text.removeprefix("cuda:")
    if not number.isdecimal() or len(number) > 4 or getattr(device, "platform", "gpu") != "gpu":
        raise InvalidArgumentError(f"device is {device!r}; it must be a CUDA device or its index")
    return int(number)


def stream_handle(stream: object) -> int:
    """The CUstream of torch's, CuPy's or another library's stream object."""
    torch = sys.modules.get("torch")
    if hasattr(stream, "cuda_stream"):
        stream = stream.cuda_stream
    elif hasattr(stream, "ptr"):
        stream = stream.ptr
    elif hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    elif torch and isinstance(stream, torch.Stream) and stream.device.type == "cuda":
        stream = torch.cuda.Stream(
            stream_id=stream.stream_id,
            device_index=stream.device_index,
            device_type=stream.device_type,
        ).cuda_stream
    if not isinstance(stream, int) or stream < 0:
        raise InvalidArgumentError(f"stream is {stream!r}; it must be a CUDA stream or its handle")
    return stream


def stream_without_arrays(device: int) -> int:
    """-1 is no device."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return stream_handle(torch.cuda.current_stream(None if device < 0 else device))
    return 0
