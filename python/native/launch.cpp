// The launch of a user's kernel, with Python objects for its arguments.
#include <algorithm>
#include <bit>
#include <cmath>

#include "native/foreign.hpp"
#include "native/kernel.hpp"
#include "runtime/stream_order.hpp"
#include "support/error.hpp"

namespace fusejit::python {
namespace {

using Kind = Argument::Kind;

std::string class_of(nb::handle object) { return nb::type_name(object.type()).c_str(); }

Stream stream_without_arrays(int device) {
  const nb::object streams = nb::module_::import_("fusejit._runtime.streams");
  return reinterpret_cast<Stream>(
      nb::cast<std::uintptr_t>(streams.attr("stream_without_arrays")(device)));
}

bool is_integer(DType dtype) { return dtype >= DType::int8 && dtype <= DType::uint64; }

void check_writable(const Array& array) {
  const char* why = array.why_unwritable();
  if (why == nullptr) return;
  reject("{}; if the kernel only reads it, make the pointer const{}", why,
         array.is_immutable ? ". For a result, write to an array of CuPy's or torch's, and pass "
                              "that to jax.numpy.from_dlpack"
                            : "");
}

void check_array(const Array& array, const KernelParameter& parameter, bool allow_strided) {
  if (parameter.kind != Kind::pointer) reject("an array can only be passed to a pointer");
  if (!array.on_gpu) reject("the array is not on an NVIDIA GPU");
  if (!array.contiguous && !allow_strided) {
    reject(
        "the array is not contiguous, and the kernel gets only its address; copy it, or pass "
        "strided=True if the kernel is given the strides");
  }
  if (reinterpret_cast<std::uintptr_t>(array.data) % parameter.alignment != 0)
    reject("the array does not start on a multiple of {} bytes", parameter.alignment);
  if (!parameter.dtype || (array.typed && array.dtype == parameter.dtype)) return;
  const DType wanted = *parameter.dtype;
  if (!array.typed) reject("the array does not hold {}", name_of(wanted));
  // Torch has few ops on unsigned types, so signed tensors stand in for them.
  const bool same_but_for_sign =
      is_integer(array.dtype) && is_integer(wanted) && size_of(array.dtype) == size_of(wanted);
  if (!same_but_for_sign)
    reject("the array holds {}, not {}", name_of(array.dtype), name_of(wanted));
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

std::uint64_t integer_bits(nb::handle object, const KernelParameter& parameter) {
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

void read_tensor(const Torch& torch, nb::handle tensor, Array& array) {
  if (!torch.read(tensor, array)) {
    reject(
        "the tensor's values are not in memory; it may be fake or sparse, or need resolve_neg() or "
        "resolve_conj(). To trace a kernel, wrap it in torch.library.custom_op");
  }
  if (!array.on_gpu) reject("the tensor is not on a GPU");
  if (torch.needs_gradient(tensor)) {
    reject(
        "the tensor needs a gradient, which a kernel does not give; detach it, or launch from a "
        "torch.autograd.Function");
  }
}

/// One argument.
struct Item {
  /// Gives it the parameter's type, or throws. The result points into this.
  Argument convert(const KernelParameter& parameter, bool allow_strided) {
    if (array) {
      check_array(*array, parameter, allow_strided);
      if (!parameter.is_const) check_writable(*array);
      bits = reinterpret_cast<std::uintptr_t>(array->data);
    } else if (parameter.kind == Kind::pointer) {
      if (has_dlpack(object)) reject("the array is not on a GPU");
      if (const nb::object address = unwrapped(object); !address.is_none())
        bits = integer_bits(address, parameter);
    } else if (parameter.kind == Kind::integer) {
      bits = integer_bits(unwrapped(object), parameter);
    } else if (parameter.kind == Kind::floating) {
      bits = floating_bits(unwrapped(object), parameter.size);
    } else {
      copy = bytes_of(object, parameter.size);
      return {copy.data(), parameter.size, parameter.kind};
    }
    return {&bits, parameter.size, parameter.kind};
  }

  nb::handle object;
  std::optional<Array> array = {};
  bool is_tensor = false;
  std::uint64_t bits = 0;  ///< A pointer or number, in the low bytes.
  nb::bytes copy = {};     ///< Any other value.
};

class Arguments {
 public:
  /// Reads the arrays among `given`. Where `config` has no device yet, or `has_stream` is false, it
  /// sets them from the arrays.
  Arguments(std::string_view kernel, const nb::tuple& given, LaunchConfig& config,
            bool has_stream) {
    const auto place_on = [&](int device) {
      if (config.device == current_device) config.device = device;
      if (config.device != device)
        reject("it is on device {}, but the launch is on device {}", device, config.device);
    };
    bool has_tensor = false;
    std::vector<Item*> foreign;
    items_.reserve(given.size());
    try {
      for (const nb::handle object : given) {
        Item& item = items_.emplace_back(Item{object});
        if (torch_ != nullptr && torch_->is_tensor(object)) {
          read_tensor(*torch_, object, item.array.emplace());
          place_on(item.array->device);
          has_tensor = item.is_tensor = true;
        } else if (has_dlpack(object)) {
          const nb::object place = object.attr("__dlpack_device__")();
          // A host array may still be a struct's bytes, which convert() decides.
          if (nb::cast<int>(place[0]) == static_cast<int>(dlpack::DeviceType::cpu)) continue;
          place_on(nb::cast<int>(place[1]));
          foreign.push_back(&item);
        }
      }
    } catch (const Error& error) {
      fail(error.kind(), "{}: argument {}: {}", kernel, items_.size(), error.what());
    }

    if (has_tensor && torch_->is_watched())
      nb::module_::import_("fusejit._runtime.watchers").attr("check_launch")(kernel, given);
    if (!has_stream && has_tensor) config.stream = torch_->current_stream(config.device);
    if (!foreign.empty()) {
      read_foreign(foreign, config, has_stream || has_tensor);
    } else if (!has_stream && !has_tensor) {
      config.stream = stream_without_arrays(config.device);
    }
  }

  /// The result points into this.
  std::vector<Argument> convert(const Function& function, bool allow_strided) {
    function.check_count(items_.size());
    std::vector<Argument> all;
    all.reserve(items_.size());
    for (const KernelParameter& parameter : function.parameters()) {
      try {
        all.push_back(items_[all.size()].convert(parameter, allow_strided));
      } catch (const Error& error) {
        fail(error.kind(), "{}: argument {}, for {}: {}", function.declaration(), all.size() + 1,
             parameter.type, error.what());
      }
    }
    return all;
  }

  /// After the launch: makes the work that the arrays' libraries are given later wait for it.
  void order_after(const DeviceScope& scope, Stream stream) const {
    if (must_wait_) {
      wait_for_stream(scope, stream);
    } else if (later_stream_) {
      order_streams(scope, stream, *later_stream_);
    }
  }

  /// Tells autograd of the tensors that went to pointers that are not const.
  void mark_written(const Function& function) const {
    for (std::size_t i = 0; i < items_.size(); ++i) {
      if (items_[i].is_tensor && !function.parameters()[i].is_const)
        torch_->mark_changed(items_[i].object);
    }
  }

 private:
  /// DLPack orders a library's earlier work before the launch, and leaves its later work to us.
  void read_foreign(const std::vector<Item*>& items, LaunchConfig& config, bool has_stream) {
    for (Item* item : items) {
      const ArrayLibrary library(item->object);
      const std::optional<Stream> own = library.stream(config.device);
      if (item == items.front() && !has_stream) config.stream = own.value_or(nullptr);
      item->array = library.read(item->object, config.stream);
      must_wait_ |= !own || item->array->is_copy;
      if (own && own != config.stream) later_stream_ = own;
    }
  }

  const Torch* torch_ = Torch::get();
  std::vector<Item> items_;
  std::optional<Stream> later_stream_;  ///< CuPy's, if the launch is on another.
  bool must_wait_ = false;              ///< For a library that does not tell its stream.
};

Dim3 to_extent(const char* name, nb::handle object) {
  std::array<std::int64_t, 3> sizes{1, 1, 1};
  if (PyTuple_Check(object.ptr()) || PyList_Check(object.ptr())) {
    const std::size_t count = nb::len(object);
    bool valid = count >= 1 && count <= sizes.size();
    for (std::size_t i = 0; valid && i < count; ++i) valid = nb::try_cast(object[i], sizes[i]);
    if (valid) return {sizes[0], sizes[1], sizes[2]};
  } else if (nb::try_cast(object, sizes[0])) {
    return {sizes[0]};
  }
  reject("{} is {}; it must be an integer, or a tuple of one to three", name,
         nb::repr(object).c_str());
}

}  // namespace

void launch(BoundKernel& kernel, const nb::tuple& given, const nb::tuple& extents,
            std::int64_t shared_bytes, std::int64_t stream, int device, bool dependent_launch,
            int cooperative, bool strided) {
  if (shared_bytes < 0) reject("shared_bytes is {}; it must not be negative", shared_bytes);
  LaunchConfig config{.grid = to_extent("grid", extents[0]),
                      .block = to_extent("block", extents[1]),
                      .stream = reinterpret_cast<Stream>(stream),
                      .shared_bytes = static_cast<std::size_t>(shared_bytes),
                      .cluster = to_extent("cluster", extents[2]),
                      .dependent_launch = dependent_launch,
                      .device = device,
                      .cooperative = cooperative < 0 ? std::optional<bool>() : cooperative != 0};
  Arguments arguments(kernel.program().name, given, config, stream >= 0);

  const std::shared_ptr<Specialization> current = kernel.current();
  const DeviceScope scope(config.stream, config.device);
  const Function* function = current->find(scope);
  if (function == nullptr) function = without_gil([&] { return &current->load(scope); });
  const std::vector<Argument> converted = arguments.convert(*function, strided);
  without_gil([&] {
    current->launch(scope, *function, config, converted);
    arguments.order_after(scope, config.stream);
  });
  arguments.mark_written(*function);
}

}  // namespace fusejit::python
