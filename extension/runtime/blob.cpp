// A tensor over memory that it does not own.
#include <array>

#include <dlfcn.h>
#include <fusejit/aten/functions.h>

#include "python.h"

namespace fusejit::aten {
namespace {

/// Asks the CUDA runtime that torch has loaded, since an extension may be built without its
/// headers.
Device gpu_of(const void* data) {
  struct Attributes {
    int type, device;
    std::array<void*, 32> rest;  // CUDA 12 fills 2 of these, and CUDA 13 fills 10.
  };
  constexpr int unregistered = 0;
  const auto ask = reinterpret_cast<int (*)(Attributes*, const void*)>(
      dlsym(RTLD_DEFAULT, "cudaPointerGetAttributes"));
  TORCH_CHECK(ask != nullptr, "from_blob is given a CUDA device, and torch has no CUDA");
  Attributes attributes{};
  const int result = ask(&attributes, data);
  TORCH_CHECK(result == 0, "from_blob cannot find the pointer's device: CUDA error ", result);
  TORCH_CHECK(attributes.type != unregistered,
              "from_blob is given a CUDA device, and a pointer to host memory");
  return {kCUDA, static_cast<DeviceIndex>(attributes.device)};
}

}  // namespace

Tensor from_blob(void* data, IntArrayRef sizes, TensorOptions options) {
  const Device named = options.device();
  TORCH_CHECK(named.is_cpu() || named.is_cuda(), "from_blob cannot take the device ", named);
  const Device device = named.is_cuda() ? gpu_of(data) : kCPU;
  TORCH_CHECK_VALUE(!named.has_index() || named == device, "from_blob is given the device ", named,
                    ", and a pointer to memory on ", device);

  // As in torch, a memory format and pinning count for nothing here.
  const TensorOptions type = options.dtype();
  const Tensor like = empty(sizes, type.device(kMeta));
  const Tensor tensor = empty({0}, type.device(device));
  const python::Object storage =
      python::call("_construct_storage_from_data_pointer",
                   {reinterpret_cast<int64_t>(data), device, static_cast<int64_t>(like.nbytes())});
  python::call_method("set_", {tensor, storage, int64_t{0}, sizes, like.strides()});
  return Tensor(python::call_method("requires_grad_", {tensor, options.requires_grad()}));
}

}  // namespace fusejit::aten
