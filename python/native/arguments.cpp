#include "native/arguments.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include <nanobind/stl/string_view.h>

#include "runtime/stream_order.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit::python {
namespace {

using Kind = Argument::Kind;

std::string class_of(nb::handle object) { return nb::type_name(object.type()).c_str(); }

nb::object ask_python(const char* function) {
  return nb::module_::import_("fusejit._runtime.streams").attr(function);
}

Stream to_stream(nb::handle number) {
  return reinterpret_cast<Stream>(nb::cast<std::uintptr_t>(number));
}

/// Whether it could be an array. It saves plain numbers a failed attribute lookup.
bool may_be_array(nb::handle object) {
  return !object.is_none() && !PyLong_CheckExact(object.ptr()) && !PyFloat_CheckExact(object.ptr());
}

struct Pointee {
  std::string_view type;
  DType dtype;
};

/// The types whose arrays are checked. Pointers to bytes, vectors and structs take any.
constexpr std::array<Pointee, 15> pointees{{
    {"float", DType::fp32},
    {"__nv_bfloat16", DType::bf16},
    {"__half", DType::fp16},
    {"double", DType::fp64},
    {"__nv_fp8_e4m3", DType::fp8_e4m3},
    {"__nv_fp8_e5m2", DType::fp8_e5m2},
    {"bool", DType::boolean},
    {"short", DType::int16},
    {"int", DType::int32},
    {"long", DType::int64},
    {"long long", DType::int64},
    {"unsigned short", DType::uint16},
    {"unsigned int", DType::uint32},
    {"unsigned long", DType::uint64},
    {"unsigned long long", DType::uint64},
}};

bool is_integer(DType dtype) { return dtype >= DType::int8 && dtype <= DType::uint64; }

/// Takes the star and the qualifiers off "float const*", and says whether it was const.
bool strip_pointer(std::string_view& type) {
  const auto strip = [&](std::string_view suffix) {
    const bool present = type.ends_with(suffix);
    if (present) type.remove_suffix(suffix.size());
    return present;
  };
  strip("*");
  strip(" volatile");
  return strip(" const");
}

/// Of one of CUDA's vector types, such as float4, whose loads fault if it is not met. Else 1.
std::size_t vector_alignment(std::string_view type) {
  if (!type.ends_with('2') && !type.ends_with('4')) return 1;
  constexpr std::array<std::pair<std::string_view, std::size_t>, 8> elements{{{"char", 1},
                                                                              {"short", 2},
                                                                              {"__half", 2},
                                                                              {"__nv_bfloat16", 2},
                                                                              {"int", 4},
                                                                              {"float", 4},
                                                                              {"longlong", 8},
                                                                              {"double", 8}}};
  std::string_view element = type.substr(0, type.size() - 1);
  if (element.starts_with('u')) element.remove_prefix(1);
  for (const auto& [name, size] : elements) {
    if (element == name) return std::min<std::size_t>(size * (type.ends_with('2') ? 2 : 4), 16);
  }
  return 1;
}

void check_writable(const Array& array, bool is_immutable) {
  constexpr std::string_view advice = "; if the kernel only reads it, make the pointer const";
  if (array.read_only) reject("the array is read-only{}", advice);
  if (array.is_copy) reject("its library gave a copy, so that writes would be lost{}", advice);
  if (is_immutable) {
    reject(
        "JAX's arrays are read-only{}. For a result, write to an array of CuPy's or torch's, and "
        "pass that to jax.numpy.from_dlpack",
        advice);
  }
}

void check_array(const Array& array, std::string_view type, bool allow_strided) {
  if (!array.contiguous && !allow_strided) {
    reject(
        "the array is not contiguous, and the kernel gets only its address; copy it, or pass "
        "strided=True if the kernel is given the strides");
  }
  strip_pointer(type);
  if (const std::size_t alignment = vector_alignment(type);
      reinterpret_cast<std::uintptr_t>(array.data) % alignment != 0) {
    reject("the array does not start on a multiple of {} bytes", alignment);
  }

  const auto pointee = std::ranges::find(pointees, type, &Pointee::type);
  if (pointee == pointees.end() || (array.typed && array.dtype == pointee->dtype)) return;
  if (!array.typed) reject("the array does not hold {}", name_of(pointee->dtype));
  // Torch has few ops on unsigned types, so signed tensors stand in for them.
  const bool same_but_for_sign = is_integer(array.dtype) && is_integer(pointee->dtype) &&
                                 size_of(array.dtype) == size_of(pointee->dtype);
  if (!same_but_for_sign)
    reject("the array holds {}, not {}", name_of(array.dtype), name_of(pointee->dtype));
}

/// The Python value in a NumPy bool or a ctypes scalar, neither of which is a number itself.
nb::object unwrapped(nb::handle object) {
  if (may_be_array(object)) {
    const std::string library = nb::str(object.type().attr("__module__")).c_str();
    if (library == "numpy" && class_of(object).starts_with("bool")) return object.attr("item")();
    if (library == "ctypes" && nb::hasattr(object, "value")) return object.attr("value");
  }
  return nb::borrow(object);
}

std::uint64_t integer_bits(nb::handle object, const Function::Parameter& parameter) {
  const nb::object number = nb::steal(PyNumber_Index(object.ptr()));
  if (!number.is_valid()) {
    PyErr_Clear();
    reject("a {} is not {}", class_of(object),
           parameter.kind == Kind::pointer ? "an array, an address or None" : "an integer");
  }
  const int unused = parameter.type == "bool" ? 63 : 64 - 8 * static_cast<int>(parameter.size);
  if (parameter.kind == Kind::pointer || unused == 63 || parameter.type.starts_with("unsigned")) {
    std::uint64_t value = 0;
    if (nb::try_cast(nb::int_(number), value) && value <= UINT64_MAX >> unused) return value;
  } else if (std::int64_t value = 0; nb::try_cast(nb::int_(number), value) &&
                                     value >= INT64_MIN >> unused && value <= INT64_MAX >> unused) {
    return static_cast<std::uint64_t>(value);
  }
  reject("{} is out of range", nb::str(number).c_str());
}

std::uint64_t floating_bits(nb::handle object, std::size_t size) {
  double value = 0;
  if (!nb::try_cast(object, value)) reject("a {} is not a number", class_of(object));
  if (size == sizeof value) return std::bit_cast<std::uint64_t>(value);
  const auto narrow = static_cast<float>(value);
  if (std::isinf(narrow) && !std::isinf(value)) reject("{} is out of range", value);
  return std::bit_cast<std::uint32_t>(narrow);
}

nb::bytes bytes_of(nb::handle object, std::size_t size) {
  // The types that ml_dtypes adds to NumPy, such as bfloat16, have no buffer.
  const nb::object held =
      nb::hasattr(object, "tobytes") ? object.attr("tobytes")() : nb::borrow(object);
  const nb::object view = nb::steal(PyMemoryView_FromObject(held.ptr()));
  if (!view.is_valid()) {
    PyErr_Clear();
    reject("a {} has no bytes to copy; pass bytes, a ctypes object or a NumPy scalar",
           class_of(object));
  }
  nb::bytes copy(view);
  if (copy.size() != size) reject("it has {} bytes, and the parameter {}", copy.size(), size);
  return copy;
}

}  // namespace

Arguments::Arguments(std::string_view kernel, const nb::tuple& given, LaunchConfig& config,
                     bool has_stream) {
  const auto place_on = [&](int device) {
    if (config.device == current_device) config.device = device;
    if (config.device != device)
      reject("it is on device {}, but the launch is on device {}", device, config.device);
  };
  const Torch* torch = Torch::get();
  bool has_tensor = false;
  std::vector<std::size_t> foreign;
  items_.reserve(given.size());
  try {
    for (const nb::handle object : given) {
      Item& item = items_.emplace_back(Item{object});
      if (torch != nullptr && torch->is_tensor(object)) {
        read_tensor(*torch, item);
        place_on(item.array->device);
        has_tensor = true;
      } else if (may_be_array(object) && nb::hasattr(object, "__dlpack_device__")) {
        const nb::object place = object.attr("__dlpack_device__")();
        // A host array may still be a struct's bytes, which convert() decides.
        if (nb::cast<int>(place[0]) == static_cast<int>(dlpack::DeviceType::cpu)) continue;
        place_on(nb::cast<int>(place[1]));
        foreign.push_back(items_.size() - 1);
      }
    }
  } catch (const Error& error) {
    fail(error.kind(), "{}: argument {}: {}", kernel, items_.size(), error.what());
  }

  if (has_tensor && torch->is_watched())
    nb::module_::import_("fusejit._runtime.watchers").attr("check_launch")(kernel, given);
  if (!has_stream && has_tensor) config.stream = torch->current_stream(config.device);
  if (!foreign.empty()) {
    read_foreign(foreign, config, has_stream || has_tensor);
  } else if (!has_stream && !has_tensor) {
    config.stream = to_stream(ask_python("stream_without_arrays")(config.device));
  }
}

/// DLPack orders a library's earlier work before the launch, and leaves its later work to us.
void Arguments::read_foreign(const std::vector<std::size_t>& indices, LaunchConfig& config,
                             bool has_stream) {
  nb::object own_stream;
  for (const Item* previous = nullptr; const std::size_t index : indices) {
    Item& item = items_[index];
    if (previous == nullptr || !previous->object.type().is(item.object.type()))
      own_stream = ask_python("stream_of")(item.object, config.device);
    if (previous == nullptr && !has_stream)
      config.stream = own_stream.is_none() ? nullptr : to_stream(own_stream);
    previous = &item;

    item.array = read_dlpack(item.object, config.stream);
    must_wait_ |= own_stream.is_none() || item.array->is_copy;
    if (own_stream.is_none()) {
      item.is_immutable = nb::cast<bool>(ask_python("is_immutable")(item.object));
    } else if (to_stream(own_stream) != config.stream) {
      later_stream_ = to_stream(own_stream);
    }
  }
}

void Arguments::order_after(const DeviceScope& scope, Stream stream) const {
  if (must_wait_) {
    wait_for_stream(scope, stream);
  } else if (later_stream_) {
    order_streams(scope, stream, *later_stream_);
  }
}

void Arguments::read_tensor(const Torch& torch, Item& item) {
  if (!torch.read(item.object, item.array.emplace())) {
    reject(
        "the tensor's values are not in memory; it may be fake or sparse, or need resolve_neg() or "
        "resolve_conj(). To trace a kernel, wrap it in torch.library.custom_op");
  }
  if (!item.array->on_gpu) reject("the tensor is not on a GPU");
  if (torch.needs_gradient(item.object)) {
    reject(
        "the tensor needs a gradient, which a kernel does not give; detach it, or launch from a "
        "torch.autograd.Function");
  }
}

std::span<const Argument> Arguments::convert(const Function& function, bool allow_strided) {
  function.check_count(items_.size());
  arguments_.reserve(items_.size());
  for (const Function::Parameter& parameter : function.parameters()) {
    try {
      arguments_.push_back(convert(items_[arguments_.size()], parameter, allow_strided));
    } catch (const Error& error) {
      fail(error.kind(), "{}: argument {}, for {}: {}", function.declaration(),
           arguments_.size() + 1, parameter.type, error.what());
    }
  }
  return arguments_;
}

void Arguments::mark_written(const Function& function) const {
  const Torch* torch = Torch::get();
  for (std::size_t i = 0; torch != nullptr && i < items_.size(); ++i) {
    std::string_view type = function.parameters()[i].type;
    if (items_[i].array && !strip_pointer(type) && torch->is_tensor(items_[i].object))
      torch->mark_changed(items_[i].object);
  }
}

Argument Arguments::convert(Item& item, const Function::Parameter& parameter, bool allow_strided) {
  if (item.array) {
    if (parameter.kind != Kind::pointer) reject("an array can only be passed to a pointer");
    if (!item.array->on_gpu) reject("the array is not on an NVIDIA GPU");
    check_array(*item.array, parameter.type, allow_strided);
    if (std::string_view type = parameter.type; !strip_pointer(type))
      check_writable(*item.array, item.is_immutable);
    item.bits = reinterpret_cast<std::uintptr_t>(item.array->data);
  } else if (parameter.kind == Kind::pointer) {
    if (may_be_array(item.object) && nb::hasattr(item.object, "__dlpack_device__"))
      reject("the array is not on a GPU");
    if (const nb::object address = unwrapped(item.object); !address.is_none())
      item.bits = integer_bits(address, parameter);
  } else if (parameter.kind == Kind::integer) {
    item.bits = integer_bits(unwrapped(item.object), parameter);
  } else if (parameter.kind == Kind::floating) {
    item.bits = floating_bits(unwrapped(item.object), parameter.size);
  } else {
    item.copy = bytes_of(item.object, parameter.size);
    return {item.copy.data(), parameter.size, parameter.kind};
  }
  return {&item.bits, parameter.size, parameter.kind};
}

}  // namespace fusejit::python
