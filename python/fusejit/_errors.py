"""One exception for each of the library's kinds of error."""


class Error(RuntimeError):
    """The base of fusejit's exceptions."""


class InvalidArgumentError(Error, ValueError):
    """An argument, setting or manifest breaks a stated rule."""


class FusionError(InvalidArgumentError):
    """A function cannot be fused. The message names the operation and its line."""


class CompileError(Error):
    """NVRTC rejected the source. The message holds its log."""


class NoCompilerError(Error):
    """A compile was needed and no usable NVRTC was found."""


class NotCachedError(Error):
    """A compile was needed and compiling is off."""


class DriverError(Error):
    """The CUDA driver is missing or too old, or refused a call."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class FormatError(Error):
    """Stored data is damaged, or was written by a newer fusejit."""


class CommunicationError(Error):
    """A rank is missing, out of reach or out of step."""


class BuildError(Error):
    """Some of a manifest's kernels could not be built. The rest were."""

    def __init__(self, message: str, failures: list[tuple[str, str]] | None = None) -> None:
        super().__init__(message)
        self.failures = failures or []
        """Each kernel that failed, and why."""
