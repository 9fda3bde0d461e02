"""The `fusejit` command, which is a program inside the package."""

import os
import signal
import sys

from fusejit import _native
from fusejit._errors import Error, InvalidArgumentError


def _with_models_traced(words: list[str]) -> list[str]:
    """The program has no Python, so it is given a manifest for a model that it does not list."""
    from argparse import ArgumentParser

    from fusejit._runtime.deploy import Manifest, is_traced_whole

    parser = ArgumentParser(prog="fusejit", add_help=False, allow_abbrev=False)
    parser.add_argument("--dtype")
    parser.add_argument("--tensor-parallel", "--tp", type=int, default=1)
    parser.add_argument("--training", action="store_true")
    parser.add_argument("--trust-remote-code", action="store_true")
    options, rest = parser.parse_known_args(words)
    models = [each for each in rest if _has_config(each)]
    has_depfile = any(each.startswith("--depfile") for each in rest)
    is_whole = not has_depfile and any(map(is_traced_whole, models))
    if not (options.trust_remote_code or is_whole or any(map(_is_unlisted, models))):
        return words
    if has_depfile:
        raise InvalidArgumentError("--depfile cannot list what a traced model depends on")
    for model in models:
        file = _native.memory_file("manifest")
        os.set_inheritable(file, True)
        with open(file, "w", closefd=False) as stream:
            stream.write(Manifest.from_model(model, **vars(options)).to_json())
        rest[rest.index(model)] = f"/proc/self/fd/{file}"
    return rest


def _has_config(path: str) -> bool:
    is_there = os.path.isfile(path) or os.path.isfile(os.path.join(path, "config.json"))
    return is_there and _native.is_model(path)


def _is_unlisted(model: str) -> bool:
    try:
        return isinstance(_native.Manifest.from_model(model, "fp32", 1, False), str)
    except Error:  # The program says what is wrong.
        return False


def main() -> None:
    words = sys.argv[1:]
    if {"warm", "pack"} & {*words} and any(map(_has_config, words)):
        try:
            words = _with_models_traced(words)
        except Error as error:
            print(f"fusejit: {error}", file=sys.stderr)
            sys.exit(2)
    # Python ignores these, and exec would pass that on.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bin", "fusejit")
    # So that it finds the NVRTC that this interpreter's torch would load.
    os.environ["PYTHONPATH"] = os.pathsep.join(path for path in sys.path[1:] if path)
    os.execv(program, [program, *words])


if __name__ == "__main__":
    main()
