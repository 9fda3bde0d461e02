"""Runs generated kernels without a GPU: g++ compiles them too, and the stand-in driver calls that.

CPU tensors claim to be on a GPU, so a call takes the same route as there.
"""

import ctypes
import os
import re
import subprocess
import tempfile
import traceback
from functools import wraps
from pathlib import Path

import pytest

import fusejit
from processes import on_stand_in_driver, stand_in_folder

SHIM = Path(__file__).parents[1] / "stand_in"
COMMAND = Path(fusejit.__file__).parent / "bin" / "fusejit"
COMPILER = (
    "g++ -std=c++17 -w -fPIC -fno-strict-aliasing -ffp-contract=off -fvisibility=hidden".split()
)
COMPILER += ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error", "-pipe"]
REPLACED = {"templates/fused/cluster.cuh", "templates/core/async_copy.cuh"}
ENTRY = """
template <class T>
void call(void (*kernel)(T), const void* argument) {{ kernel(*(const T*)argument); }}
#pragma GCC visibility push(default)
extern "C" void run(const void* argument) {{ call(fusejit::{}<fusejit::Spec>, argument); }}
extern "C" char* anchor() {{ static thread_local char place; return &place; }}
"""


def _for_host(text):
    def call(found):
        operands = re.findall(r'"[=+]?[a-z]"\(((?:[^()]|\([^()]*\))*)\)', found[2])
        name = re.sub(r"\W+", "_", found[1])
        is_needed = name.startswith("ld_") or (name and ":" not in found[1])
        return f"ptx::{name}({', '.join(operands)});" if is_needed else ";"

    text = re.sub(r'\basm(?: volatile)?\(\s*"([\w.:]*)[^"]*"(.*?)\);', call, text, flags=re.S)
    text = re.sub(r"extern __shared__ .*memory\[\];", "char* const memory = dynamic_shared;", text)
    return re.sub(r"__shared__ (alignas\(\d+\) )?", r"\1static thread_local ", text)


def pretend_cpu_is_gpu(device=1):
    import torch

    if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        del torch.Tensor.__dlpack_c_exchange_api__
    torch.Tensor.is_cuda = property(lambda tensor: True)
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.Tensor.get_device = lambda tensor: device
    torch._C._cuda_getCurrentRawStream = lambda device: 0


class Host:
    def __init__(self, device=None):
        """With a device, torch's CPU tensors claim to be on that."""
        self.folder = tempfile.TemporaryDirectory()
        self.root, self.kernels, self.seen, self.headers = Path(self.folder.name), {}, set(), set()
        self.threads = ctypes.CDLL(f"{stand_in_folder()}/libstand_in_threads.so", os.RTLD_GLOBAL)
        self.threads.run_grid.restype = ctypes.c_bool
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.driver.stand_in_summary.restype = ctypes.c_char_p
        self.driver.stand_in_symbol.restype = ctypes.c_char_p
        self.driver.stand_in_argument.restype = ctypes.c_void_p
        self.callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(self.launch)
        self.driver.stand_in_on_launch(self.callback)
        if device is not None:
            pretend_cpu_is_gpu(device)

    def launch(self, kernel):
        try:
            if kernel not in self.kernels:
                self.kernels[kernel] = self.build(kernel)
            sizes = re.findall(r"(\d+),(\d+),(\d+)", self.driver.stand_in_summary().decode())
            grid, block, cluster = ((ctypes.c_uint * 3)(*map(int, each)) for each in sizes)
            its, argument = self.kernels[kernel], ctypes.c_void_p(self.driver.stand_in_argument(0))
            return self.threads.run_grid(
                its.run, argument, its.anchor, grid, block, cluster[0] or 1
            )
        except BaseException:
            traceback.print_exc()
            return False

    def build(self, kernel):
        """From the cache's entry that has the kernel's cubin."""
        start = ctypes.c_void_p()
        size = self.driver.stand_in_cubin(ctypes.c_void_p(kernel), ctypes.byref(start))
        cubin, symbol = ctypes.string_at(start, size), self.driver.stand_in_symbol().decode()
        entries = set(Path(fusejit.settings()["cache_dir"]).glob("kernels-v1/*/*"))
        likeliest_first = sorted(entries, key=self.seen.__contains__)
        new = next(it for it in likeliest_first if cubin in next(it.glob("*.fjk")).read_bytes())
        self.seen.add(new)
        library = Path(os.environ.get("HOST_KERNELS", self.root), f"{new.name}.so")
        if not library.exists():  # A session's tests share these.
            self.compile(new.name, symbol, self.root / "new.so")
            os.replace(self.root / "new.so", library)
        return ctypes.CDLL(str(library))

    def compile(self, id, symbol, library):
        shown = subprocess.check_output([COMMAND, "cache", "show", id, "--source"], text=True)
        _, _, preamble, _, source, *headers = re.split(r"^// ==== (.*) ====\n", shown, flags=re.M)
        for name, text in zip(headers[::2], headers[1::2], strict=True):
            if name not in self.headers:
                self.headers.add(name)
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                (self.root / name).write_text("" if name in REPLACED else _for_host(text))
        entry = ENTRY.format(re.search(r"fusejit\d+([a-z_\d]+)I", symbol)[1])
        subprocess.run(
            [
                *COMPILER,
                "-I.",
                "-include",
                SHIM / "cuda_on_host.hpp",
                "-shared",
                "-nostdlib",
                "-o",
                library,
                "-xc++",
                "-",
            ],
            input=(preamble + _for_host(source) + entry).encode(),
            check=True,
            cwd=self.root,
        )


def on_host_and_gpu(body):
    """Makes tests of `body(device)`: on the host, in a process of its own, and on a GPU."""

    @wraps(body)
    def on_host():
        import torch

        torch.manual_seed(0)
        host = Host(1)
        body("cpu")
        del host

    in_process = on_stand_in_driver(on_host)

    @pytest.mark.parametrize("place", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])
    def test(place, tmp_path):
        body("cuda") if place == "gpu" else in_process(tmp_path)

    test.body = on_host
    return test
