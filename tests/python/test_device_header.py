"""How <fusejit/device.cuh> reaches users' kernels. test_kernel_op.py runs them."""

import json

import pytest

import fusejit
from own_kernels import HEADER

EVERYTHING = """
__global__ void everything(const bf16* x, fp16* y, float* z) {
  wait_for_previous_kernel();
  using Values = Row<bf16, 1000, 64>;
  const Values row = Values::load(x + Values::start());
  ((1 - row) / row.max() + row * row.sum()).store(y + Values::start());
  release_next_kernel();
  const auto pack = Pack<float>::load(z);
  Pack<fp16, 2>::from([&](int i) { return pack[i]; }).store(y, 1);
  *y = from_float<fp16>(row_sum<64>(to_float(*x)) + row_max<64>(*z));
}"""
SMALL = "__global__ void small(float* x) { *x = fusejit::device::to_float(*x); }"


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_it_compiles_without_a_warning_or_local_memory(arch):
    info = fusejit.Kernel(HEADER + EVERYTHING, "everything").compile(arch)
    assert (info.log.strip(), info.local_bytes) == ("", 0)


def test_a_manifest_carries_it_and_gives_the_same_kernel(empty_cache):
    own = {"rows.cuh": "", "templates/core/prelude.cuh": "#error mine"}
    source = f'#include "rows.cuh"\n{HEADER}{SMALL}'
    kernel = fusejit.Kernel(source, "small", headers=own)
    kernel.compile("sm_90")
    text = fusejit.Manifest().add_kernel(kernel).to_json()
    report = fusejit.warm(fusejit.Manifest.from_json(text), archs="sm_90")
    assert (report.compiled, report.cached) == (0, 1)

    headers = json.loads(text)["kernels"][0]["headers"]
    assert len(headers) == 5
    assert not [it for lines in headers.values() for it in lines if it.startswith("#include <")]
    edited = fusejit.Manifest.from_json(text.replace("ties to even", "ties to odd"))
    assert fusejit.warm(edited, archs="sm_90").compiled == 1


def test_other_kernels_keep_the_ids_that_they_had_without_it():
    source = "#include <fusejit/device.cuh>\n__global__ void mine(int* x) { *x = value; }"
    kernel = fusejit.Kernel(source, "mine", headers={"fusejit/device.cuh": "enum { value };"})
    assert (
        kernel.compile("sm_90").id
        == "5e9dbab86eff79e29e097b52324c52378adfea057aa1a5bb1f22a4764e337f80"
    )


def test_an_include_that_cannot_be_tracked_finds_it():
    source = f"#define NAME <fusejit/device.cuh>\n#include NAME\n{SMALL}"
    assert "small" in fusejit.Kernel(source, "small").compile("sm_90").symbol


def test_mistakes_are_explained():
    uses = "Pack<double, 2> a; Pack<float, 3> b; row_sum<48>(0); Row<float, 9000, 32> c(0);"
    with pytest.raises(fusejit.CompileError) as caught:
        fusejit.Kernel(f"{HEADER}__global__ void wrong() {{ {uses} }}", "wrong").compile("sm_90")
    for words in "device.cuh(", "must be float", "power of two", "multiple of 32", "wider one":
        assert words in str(caught.value)
