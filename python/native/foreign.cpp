#include "native/foreign.hpp"

#include <mutex>

#include "runtime/capture.hpp"
#include "runtime/stream_order.hpp"
#include "support/error.hpp"

namespace fusejit::python {
namespace {

/// The objects that CUDA graphs have given up. Their thread cannot free them, so a later call does.
class Returns {
 public:
  static Returns& get() {
    static auto& returns = *new Returns;
    return returns;
  }

  static std::shared_ptr<void> share_of(nb::handle object) {
    return {object.inc_ref().ptr(), [](PyObject* held) {
              const std::scoped_lock lock(get().mutex_);
              get().objects_.push_back(held);
            }};
  }

  void free() {
    std::unique_lock lock(mutex_);
    const std::vector<PyObject*> objects = std::exchange(objects_, {});
    lock.unlock();
    for (PyObject* each : objects) Py_DECREF(each);
  }

 private:
  std::mutex mutex_;
  std::vector<PyObject*> objects_;
};

std::string name_of_library(const ArrayLibrary& library) {
  return nb::cast<std::string>(library.python.attr("name"));
}

}  // namespace

ArrayLibrary::ArrayLibrary(nb::handle array) {
  static constinit PyObject* library_of = nullptr;  // Guarded by the GIL.
  if (library_of == nullptr) {
    nb::object found = nb::module_::import_("fusejit._runtime.arrays").attr("library_of");
    library_of = found.release().ptr();
  }
  python = nb::handle(library_of)(array);
}

std::optional<Stream> ArrayLibrary::stream(int device) const {
  const nb::object number = python.attr("stream")(device);
  if (number.is_none()) return std::nullopt;
  return reinterpret_cast<Stream>(nb::cast<std::uintptr_t>(number));
}

Array ArrayLibrary::read(nb::handle array, Stream stream) const {
  Array its = read_dlpack(array, stream);
  its.is_immutable = nb::cast<bool>(python.attr("is_immutable"));
  return its;
}

bool ForeignArrays::read(nb::handle object, std::string_view name, Array& array) {
  if (!has_dlpack(object)) return false;
  if (const Torch* torch = Torch::get(); torch != nullptr && torch->is_tensor(object))
    reject("{}: {} is from torch, but other arrays are not; convert it with from_dlpack", op_,
           name);
  const nb::object place = object.attr("__dlpack_device__")();
  const int device = nb::cast<int>(nb::int_(place[1]));
  if (!is_gpu(dlpack::DeviceType{nb::cast<int>(nb::int_(place[0]))})) {
    if (elsewhere_ == Elsewhere::decline) return false;
    reject("{}: {} is not on an NVIDIA GPU; copy it there. Only torch's tensors may be on the CPU",
           op_, name);
  }
  ArrayLibrary its(object);
  if (!library_) {
    own_stream_ = its.stream(device_ = device);
    library_ = std::move(its);
  } else if (!its.python.is(library().python)) {
    reject("{}: {} is from {}, but the arrays before it are from {}; convert it with from_dlpack",
           op_, name, name_of_library(its), name_of_library(library()));
  } else if (device != device_) {
    reject("{}: {} is on device {}, but the arrays before it are on device {}", op_, name, device,
           device_);
  }
  hold(object, array);
  if (!array.typed) reject("{}: {} holds a type that fusejit does not know", op_, name);
  if (!array.shaped) reject("{}: {} has over {} dimensions", op_, name, Dims::capacity);
  return true;
}

void ForeignArrays::hold(nb::handle object, Array& array) {
  array = library().read(object, own_stream_.value_or(nullptr));
  exports_.append(std::exchange(array.owner, nb::borrow(object)));
}

void ForeignArrays::check_writable(const Array& array, std::string_view name) const {
  if (const char* why = array.why_unwritable()) reject("{}: {} is written, but {}", op_, name, why);
}

nb::object ForeignArrays::as_option(nb::handle object) {
  return is_numpy_scalar(object) ? object.attr("item")() : nb::borrow(object);
}

nb::object ForeignArrays::decline(nb::handle object, std::string_view name) const {
  const std::string type = nb::type_name(object.type()).c_str();
  throw nb::type_error(
      formatted("{}: {} cannot be this {}{}", op_, name, type,
                type.ends_with("Tracer") ? "; call it outside jax.jit and its kin" : "")
          .c_str());
}

Array ForeignArrays::empty(const Array& like, const Dims& shape, DType dtype) {
  return read_new(library().python.attr("empty")(like.owner, as_tuple(shape), usual_name(dtype)));
}

Array ForeignArrays::empty_like(const Array& like, bool same_layout) {
  if (like.contiguous || !same_layout) return empty(like, like.shape, like.dtype);
  return read_new(library().python.attr("empty_like")(like.owner));
}

Array ForeignArrays::copy(const Array& array, const Array* model) {
  const Array room = model != nullptr ? empty_like(*model, true) : empty_like(array);
  return read_new(library().python.attr("filled")(room.owner, array.owner));
}

Array ForeignArrays::read_new(const nb::object& object) {
  Array array;
  hold(object, array);
  made_.append(object);
  array.is_immutable = false;  // Nothing has seen its values yet.
  if (!array.on_gpu || array.device != device_ || array.why_unwritable() != nullptr) {
    reject("{}: {} did not make a new array that can be written on device {}", op_,
           name_of_library(library()), device_);
  }
  return array;
}

void ForeignArrays::launch(Call& call, const Array& like) {
  Returns::get().free();
  const Workspace workspace = [&] {
    const std::size_t bytes = workspace_bytes_of(call);
    return Workspace{bytes > 0 ? empty(like, {bytes}, DType::uint8).data : nullptr, bytes};
  }();
  const Engine& engine = current_engine();
  Stream stream = own_stream_.value_or(nullptr);
  const DeviceScope scope(stream, device_);
  // CuPy reuses memory in stream order, and does not know that a graph will come back to it.
  if (CUgraph graph = capturing_graph(scope, stream))
    tie_to_graph(scope, graph, Returns::share_of(made_));
  without_gil([&] {
    call.run(engine, stream, workspace);
    // DLPack orders a library's earlier work before the launch, and leaves its later work to us.
    if (!own_stream_) wait_for_stream(scope, stream);
  });
}

}  // namespace fusejit::python
