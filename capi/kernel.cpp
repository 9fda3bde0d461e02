// Users' kernels: their sources, and their launches.
#include <algorithm>
#include <memory_resource>

#include "capi/handles.hpp"
#include "capi/tensor.hpp"
#include "runtime/specialization.hpp"

using namespace fusejit;
using namespace fusejit::capi;

struct fusejit_source {
  Source source;
  Params params = {};
  KernelOptions options = {};
};

struct fusejit_kernel {
  mutable Specialization specialization;  ///< Threads may share it.
};

namespace {

template <class Make>
fusejit_status set_param(fusejit_source* source, const char* name, Make make) {
  return guarded([&] {
    Params& params = required(source, "source").params;
    Param param{text_of(name, "name"), make()};
    std::erase_if(params, [&](const Param& each) { return each.name == param.name; });
    params.push_back(std::move(param));
  });
}

KernelOptions& options_of(fusejit_source* source) { return required(source, "source").options; }

void report(KernelInfo found, fusejit_kernel_info* info) {
  if (info == nullptr) return;
  thread_local KernelInfo kept;
  kept = std::move(found);
  const auto [registers, shared_bytes, local_bytes, spill_bytes] = kept.resources;
  *info = {kept.id.c_str(), kept.symbol.c_str(), kept.log.c_str(), registers,
           shared_bytes,    local_bytes,         spill_bytes};
}

LaunchConfig config_from(const fusejit_launch_config& given) {
  const auto extent = [](const auto& sizes) { return Dim3(sizes[0], sizes[1], sizes[2]); };
  if (given.cooperative < -1 || given.cooperative > 1)
    reject("cooperative is {}; it must be -1, 0 or 1", given.cooperative);
  return {
      .grid = extent(given.grid),
      .block = extent(given.block),
      .stream = static_cast<Stream>(given.stream),
      .shared_bytes = given.shared_bytes,
      .cluster = extent(given.cluster),
      .dependent_launch = given.dependent_launch,
      .device = given.device,
      .cooperative = given.cooperative < 0 ? std::nullopt : std::optional(given.cooperative == 1)};
}

/// One launch's arguments. A tensor becomes its address, and says which device the launch is on.
class LaunchArguments {
 public:
  LaunchArguments(std::span<const fusejit_value> values, int& device) {
    all_.reserve(values.size());
    pointers_.reserve(values.size());
    for (const fusejit_value& value : values)
      as_argument(all_.size(), [&] { all_.push_back(read(value, device)); });
  }

  std::span<const Argument> checked_for(const Function& function) const {
    function.check_count(all_.size());
    for (const Pointer& each : pointers_)
      as_argument(each.place, [&] { each.check(function.parameters()[each.place]); });
    return all_;
  }

 private:
  struct Pointer {
    void check(const KernelParameter& parameter) const {
      if (parameter.dtype && parameter.dtype != dtype)
        reject("the tensor holds {}, but the kernel takes {}", name_of(dtype), parameter.type);
      if (reinterpret_cast<std::uintptr_t>(data) % std::max(parameter.alignment, size_of(dtype)) !=
          0)
        reject("the tensor is not aligned as {} must be", parameter.type);
    }

    void* data;
    DType dtype;
    std::size_t place;
  };

  template <class Work>
  static void as_argument(std::size_t place, Work work) {
    try {
      work();
    } catch (const Error& error) {
      fail(error.kind(), "argument {}: {}", place + 1, error.what());
    }
  }

  Argument read(const fusejit_value& value, int& device) {
    using enum Argument::Kind;
    constexpr std::array kinds{other, pointer, integer, floating};
    if (value.address == nullptr) reject("address is NULL");
    if (value.kind >= 0 && value.kind < std::ssize(kinds))
      return {value.address, value.size, kinds[value.kind]};
    if (value.kind != FUSEJIT_VALUE_TENSOR) reject("{} is not a fusejit_value_kind", value.kind);
    if (value.size != sizeof(fusejit_tensor))
      reject("size is {}; a tensor's must be {}", value.size, sizeof(fusejit_tensor));

    const Tensor tensor = from_dlpack(static_cast<const fusejit_tensor*>(value.address));
    if (!tensor.strides.empty())
      reject("the tensor is not contiguous; if the kernel is given its strides, pass a pointer");
    if (tensor.data == nullptr && std::ranges::count(tensor.shape, 0) == 0)
      reject("the tensor's data is NULL");
    if (device == current_device) device = tensor.device;
    if (device != tensor.device)
      reject("the tensor is on device {}, but the launch is on device {}", tensor.device, device);
    pointers_.push_back({tensor.data, tensor.dtype, all_.size()});
    return Argument::of(pointers_.back().data);
  }

  std::array<std::byte, 64 * (sizeof(Argument) + sizeof(Pointer))> room_;
  std::pmr::monotonic_buffer_resource stack_{room_.data(), room_.size()};
  std::pmr::vector<Argument> all_{&stack_};
  std::pmr::vector<Pointer> pointers_{&stack_};
};

}  // namespace

fusejit_status fusejit_source_create(const char* text, const char* name, fusejit_source** source) {
  return create(source, [&] {
    return name != nullptr ? Source(text_of(text, "text"), name) : Source(text_of(text, "text"));
  });
}

fusejit_status fusejit_source_from_file(const char* path, fusejit_source** source) {
  return create(source, [&] { return Source::from_file(text_of(path, "path")); });
}

void fusejit_source_destroy(fusejit_source* source) { delete source; }

fusejit_status fusejit_source_set_int(fusejit_source* source, const char* name, int64_t value) {
  return set_param(source, name, [&] { return value; });
}

fusejit_status fusejit_source_set_float(fusejit_source* source, const char* name, float value) {
  return set_param(source, name, [&] { return value; });
}

fusejit_status fusejit_source_set_double(fusejit_source* source, const char* name, double value) {
  return set_param(source, name, [&] { return value; });
}

fusejit_status fusejit_source_set_bool(fusejit_source* source, const char* name, bool value) {
  return set_param(source, name, [&] { return value; });
}

fusejit_status fusejit_source_set_dtype(fusejit_source* source, const char* name,
                                        fusejit_dtype value) {
  return set_param(source, name, [&] { return from_dlpack(value); });
}

fusejit_status fusejit_source_set_string(fusejit_source* source, const char* name,
                                         const char* value) {
  return set_param(source, name, [&] { return text_of(value, "value"); });
}

fusejit_status fusejit_source_add_flag(fusejit_source* source, const char* flag) {
  return guarded([&] { options_of(source).flags.emplace_back(text_of(flag, "flag")); });
}

fusejit_status fusejit_source_add_include_dir(fusejit_source* source, const char* path) {
  return guarded([&] { options_of(source).include_dirs.emplace_back(text_of(path, "path")); });
}

fusejit_status fusejit_source_add_header(fusejit_source* source, const char* name,
                                         const char* text) {
  return guarded([&] {
    options_of(source).headers.insert_or_assign(text_of(name, "name"), text_of(text, "text"));
  });
}

fusejit_status fusejit_source_set_arch_specific(fusejit_source* source, bool value) {
  return guarded([&] { options_of(source).arch_specific = value; });
}

fusejit_status fusejit_kernel_create(const fusejit_engine* engine, const fusejit_source* source,
                                     const char* entry, fusejit_kernel** kernel) {
  return create(kernel, [&] {
    const auto& [text, params, options] = required(source, "source");
    return Specialization(required(engine, "engine").engine,
                          user_program(text, text_of(entry, "entry"), params, options));
  });
}

void fusejit_kernel_destroy(fusejit_kernel* kernel) { delete kernel; }

fusejit_status fusejit_kernel_compile(const fusejit_kernel* kernel, const char* arch,
                                      fusejit_kernel_info* info) {
  return guarded([&] {
    report(required(kernel, "kernel").specialization.compile(text_of(arch, "arch")), info);
  });
}

fusejit_status fusejit_kernel_preload(const fusejit_kernel* kernel, int32_t device,
                                      fusejit_kernel_info* info) {
  return guarded([&] { report(required(kernel, "kernel").specialization.preload(device), info); });
}

fusejit_launch_config fusejit_launch_defaults() {
  return {.grid = {1, 1, 1},
          .block = {1, 1, 1},
          .cluster = {1, 1, 1},
          .shared_bytes = 0,
          .stream = nullptr,
          .device = FUSEJIT_CURRENT_DEVICE,
          .cooperative = -1,
          .dependent_launch = false};
}

fusejit_status fusejit_kernel_launch(const fusejit_kernel* kernel,
                                     const fusejit_launch_config* config,
                                     const fusejit_value* arguments, size_t count) {
  return guarded([&] {
    Specialization& its = required(kernel, "kernel").specialization;
    LaunchConfig launch = config_from(required(config, "config"));
    if (count > 0) required(arguments, "arguments");
    if (count > Specialization::max_arguments)
      reject("count is {}; a kernel takes at most {} arguments", count,
             Specialization::max_arguments);
    const LaunchArguments given({arguments, count}, launch.device);
    const DeviceScope scope(launch.stream, launch.device);
    const Function& function = its.function(scope);
    its.launch(scope, function, launch, given.checked_for(function));
  });
}
