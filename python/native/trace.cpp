// The hot call of a fused function. It checks that a trace still holds for this call, and launches
// that trace's graphs. _fuse/watch.py and _fuse/layout.py make the descriptions that it works from.
#include <memory_resource>
#include <numeric>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "native/graph.hpp"

namespace fusejit::python {
namespace {

/// A size if it is 0 or more, and otherwise the complement of a variable's number.
using Size = std::int64_t;

template <class T>
using Scratch = std::pmr::vector<T>;

/// Reads one value from an earlier one, and says what it must be.
struct Watch {
  enum class Read : std::uint8_t { root, constant, attribute, item, index, call };
  enum class Expect : std::uint8_t { anything, same, equal, type, alias, absent, tensor, number };

  explicit Watch(nb::handle given)
      : parent(nb::cast<std::size_t>(given[0])),
        read(Read{nb::cast<std::uint8_t>(given[1])}),
        key(given[2]),
        expect(Expect{nb::cast<std::uint8_t>(given[3])}),
        expected(given[4]),
        length(nb::cast<Py_ssize_t>(given[5])) {}

  /// Null if there is no such value.
  nb::object value(const Scratch<nb::object>& earlier, const nb::tuple& roots) const {
    if (read == Read::root) return roots[parent];
    if (read == Read::constant) return key;
    PyObject* from = earlier[parent].ptr();
    PyObject* found = read == Read::attribute ? PyObject_GetAttr(from, key.ptr())
                      : read == Read::item    ? Py_XNewRef(PyDict_GetItem(from, key.ptr()))
                      : read == Read::index   ? PyObject_GetItem(from, key.ptr())
                                              : PyObject_CallNoArgs(from);
    if (found == nullptr) PyErr_Clear();
    return nb::steal(found);
  }

  bool holds(nb::handle value, const Scratch<nb::object>& earlier, const Torch* torch) const {
    if (!value || expect == Expect::absent) return !value && expect == Expect::absent;
    switch (expect) {
      case Expect::same:
        return value.is(expected);
      case Expect::equal:
        return value.is(expected) || (value.type().is(expected.type()) && is_equal(value));
      case Expect::type:
        return value.type().is(expected) && (length < 0 || PyObject_Length(value.ptr()) == length);
      case Expect::alias:
        return value.is(earlier[static_cast<std::size_t>(length)]);
      case Expect::tensor:
        return expected.is_none() ? torch->is_tensor(value) : value.type().is(expected);
      case Expect::number:
        return PyFloat_Check(value.ptr());
      default:
        return true;
    }
  }

  bool is_equal(nb::handle value) const {
    const auto bits = [](nb::handle its) {
      return std::bit_cast<std::uint64_t>(PyFloat_AsDouble(its.ptr()));
    };
    return PyFloat_Check(value.ptr()) ? bits(value) == bits(expected) : value.equal(expected);
  }

  std::size_t parent;
  Read read;
  nb::object key;
  Expect expect;
  nb::object expected;  ///< For a tensor: its type, if it is not torch's.
  Py_ssize_t length;    ///< Of a container; which value an alias is; or which tensor is first to be
                        ///< this one.
};

/// How a graph sees a tensor. Each of its dimensions is one of the tensor's, in steps of so many.
struct Binding {
  using Step = std::pair<int, std::int64_t>;  ///< The dimension is -1 if the tensor has none.

  explicit Binding(nb::handle given)
      : tensor(nb::cast<std::size_t>(given[0])),
        leading(nb::cast<std::vector<Step>>(given[1])),
        table(nb::cast<int>(given[2])),
        row(nb::cast<std::vector<std::pair<Step, std::int64_t>>>(given[3])),
        is_in_order(nb::cast<bool>(given[4])) {}

  /// False if the row's elements are not evenly spaced.
  bool view(const Array& array, const Dims& rows, Tensor& view) const {
    const bool is_plain = is_in_order && array.contiguous;
    const auto stride = [&](Step step) -> std::int64_t {
      if (is_plain || step.first < 0) return 0;
      auto dim = static_cast<std::size_t>(step.first);
      if (!array.contiguous) return step.second * array.strides[dim];
      while (++dim < array.shape.size()) step.second *= array.shape[dim];
      return step.second;
    };
    const auto add = [&](std::int64_t size, std::int64_t its) {
      view.shape.push_back(size);
      if (!is_plain) view.strides.push_back(its);
    };
    view.data = array.data;
    view.dtype = array.dtype;
    view.device = array.device;
    for (std::size_t i = 0; i < leading.size(); ++i)
      add(leading[i].first < 0 ? 1 : rows[i], stride(leading[i]));
    if (table >= 0) add(array.shape[static_cast<std::size_t>(table)], stride({table, 1}));
    const std::int64_t spacing = row.empty() ? 1 : stride(row[0].first);
    std::int64_t width = 1;
    for (const auto& [step, size] : row) {
      if (stride(step) != width * spacing) return false;
      width *= size;
    }
    add(width, spacing);
    return true;
  }

  std::size_t tensor;
  std::vector<Step> leading;
  int table;
  std::vector<std::pair<Step, std::int64_t>> row;  ///< With their sizes, from the innermost.
  bool is_in_order;
};

struct Launch {
  explicit Launch(nb::handle given)
      : graph(given[0]),
        bound(nb::cast<const BoundGraph*>(graph)),
        rows(nb::cast<std::vector<Size>>(given[1])),
        numbers(nb::cast<std::vector<std::size_t>>(given[3])) {
    for (const nb::handle each : given[2]) tensors.emplace_back(each);
  }

  std::span<const Binding> outputs() const {
    return std::span(tensors).subspan(bound->graph.inputs.size());
  }

  nb::object graph;
  const BoundGraph* bound;
  std::vector<Size> rows;
  std::vector<Binding> tensors;  ///< Its inputs, and then its outputs.
  std::vector<std::size_t> numbers;
};

class Trace {
 public:
  /// `shapes` has a dtype and Sizes for each watched tensor, or None if it went unused. `outputs`
  /// has a dtype and each dimension's factors; they are numbered after the watched tensors.
  /// `numbers_of` gives the graphs' numbers from the call's, or None if the trace does not hold for
  /// those. `finish` makes the result from the outputs, the tensors and the numbers. Any of the
  /// last four may be None: with no `launches`, every call goes through Python.
  Trace(const nb::list& watches, const nb::list& shapes, nb::handle launches, nb::handle outputs,
        nb::object numbers_of, nb::object finish)
      : numbers_of_(std::move(numbers_of)), finish_(std::move(finish)) {
    for (const nb::handle each : watches) {
      const Watch& watch = watches_.emplace_back(each);
      is_foreign_ |= watch.expect == Watch::Expect::tensor && !watch.expected.is_none();
    }
    for (const nb::handle each : shapes) {
      shapes_.emplace_back();
      if (each.is_none()) continue;
      shapes_.back() = {traced_dtype(each[0]), nb::cast<std::vector<Size>>(each[1])};
      for (const Size size : shapes_.back()->sizes) variables_ = std::max(variables_, -size);
    }
    if (launches.is_none()) return;
    for (const nb::handle each : launches) launches_.emplace_back(each);
    for (const nb::handle each : outputs)
      outputs_.emplace_back(traced_dtype(each[0]).value_or(DType::fp32),
                            nb::cast<std::vector<std::vector<Size>>>(each[1]));
  }

  /// A call's tensors and float arguments, if the watches hold.
  std::optional<std::pair<nb::list, nb::list>> gather(const nb::tuple& roots) const {
    Arena arena;
    Found found(arena);
    if (!walk(roots, found)) return std::nullopt;
    return std::pair(as_list(found.tensors), as_list(found.numbers));
  }

  bool fits(const std::vector<std::pair<nb::handle, std::vector<Size>>>& tensors) const {
    Scratch<Size> variables(static_cast<std::size_t>(variables_), -1);
    for (std::size_t i = 0; i < shapes_.size(); ++i) {
      if (!fits(i, traced_dtype(tensors.at(i).first), tensors[i].second, variables)) return false;
    }
    return true;
  }

  /// Null if the trace does not hold, and NotImplemented if the call must go through Python.
  nb::object call(const Torch* torch, const nb::tuple& roots) const {
    Arena arena;
    Found found(arena);
    if (launches_.empty() || !walk(roots, found)) return {};
    if (!is_foreign_) return launch_all(TorchArrays{*torch, Caller::user}, arena, found);
    return launch_all(ForeignArrays("a fused function", ForeignArrays::Elsewhere::decline), arena,
                      found);
  }

 private:
  struct Arena {
    std::array<std::byte, 8 << 10> bytes;
    std::pmr::monotonic_buffer_resource memory{bytes.data(), bytes.size()};
  };

  struct Found {
    explicit Found(Arena& arena)
        : values(&arena.memory), tensors(&arena.memory), numbers(&arena.memory) {}

    Scratch<nb::object> values;
    Scratch<nb::handle> tensors, numbers;
  };

  struct Shape {
    std::optional<DType> dtype;
    std::vector<Size> sizes;
  };

  nb::object launch_all(auto library, Arena& arena, const Found& found) const {
    Scratch<Array> arrays(&arena.memory);
    arrays.reserve(shapes_.size() + outputs_.size());
    Scratch<Size> variables(static_cast<std::size_t>(variables_), -1, &arena.memory);
    const Array* like = nullptr;
    for (std::size_t i = 0; const nb::handle tensor : found.tensors) {
      Array& its = arrays.emplace_back();
      if (!shapes_[i++]) continue;
      if (!library.read(tensor, "an array", its)) return nb::not_implemented();
      if (!fits(i - 1, its.dtype, {its.shape.begin(), its.shape.size()}, variables)) return {};
      if (like == nullptr) like = &its;
    }
    const nb::object numbers =
        numbers_of_.is_none() ? nb::object() : numbers_of_(as_list(found.numbers));
    if (like == nullptr || (numbers && numbers.is_none())) return {};

    const auto value = [&](Size size) {
      return size >= 0 ? size : variables[static_cast<std::size_t>(~size)];
    };
    for (const auto& [dtype, dimensions] : outputs_) {
      Dims shape;
      for (const auto& factors : dimensions) {
        shape.push_back(1);
        for (const Size factor : factors) shape[shape.size() - 1] *= value(factor);
      }
      arrays.push_back(library.empty(*like, shape, dtype));
    }
    // Nothing is launched until all are known to be possible.
    Scratch<Tensor> views(&arena.memory);
    for (const Launch& launch : launches_) {
      Dims rows;
      for (const Size size : launch.rows) rows.push_back(value(size));
      if (launch.bound->fused().scheduled.has_products &&
          std::reduce(rows.begin(), rows.end(), Size{1}, std::multiplies()) >
              fusion::max_product_rows)
        return nb::not_implemented();
      views.reserve(views.size() + launch.tensors.size());
      for (const Binding& each : launch.tensors) {
        if (!each.view(arrays[each.tensor], rows, views.emplace_back()))
          return nb::not_implemented();
      }
      for (const Binding& each : launch.outputs())
        library.check_writable(arrays[each.tensor], "an array");
    }
    for (const Tensor* view = views.data(); const Launch& launch : launches_) {
      Call call(launch.bound->fused().op());
      for (std::size_t i = 0; i < launch.tensors.size(); ++i) call.add(*view++);
      for (const std::size_t i : launch.numbers)
        call.add(nb::cast<float>(numbers ? nb::object(numbers[i]) : nb::borrow(found.numbers[i])));
      library.launch(call, *like);
      for (const Binding& each : launch.outputs()) {
        if (each.tensor < shapes_.size()) library.mark_changed(found.tensors[each.tensor]);
      }
    }
    if (finish_.is_none() && outputs_.size() == 1) return arrays.back().owner;
    nb::list outputs;
    for (const Array& each : std::span(arrays).last(outputs_.size())) outputs.append(each.owner);
    return finish_.is_none() ? nb::tuple(outputs)
                             : finish_(outputs, as_list(found.tensors), as_list(found.numbers));
  }

  static nb::list as_list(const Scratch<nb::handle>& items) {
    nb::list list;
    for (const nb::handle each : items) list.append(each);
    return list;
  }

  bool walk(const nb::tuple& roots, Found& found) const {
    const Torch* torch = Torch::get();
    found.values.reserve(watches_.size());
    found.tensors.reserve(shapes_.size());
    for (const Watch& watch : watches_) {
      const nb::handle value = found.values.emplace_back(watch.value(found.values, roots));
      if (!watch.holds(value, found.values, torch)) return false;
      if (watch.expect == Watch::Expect::tensor) found.tensors.push_back(value);
      if (watch.expect == Watch::Expect::tensor && watch.length >= 0) {
        const auto is_same = [&](nb::handle other) { return other.is(value); };
        if (std::ranges::find_if(found.tensors, is_same) - found.tensors.begin() != watch.length)
          return false;
      }
      if (watch.expect == Watch::Expect::number) found.numbers.push_back(value);
    }
    return true;
  }

  bool fits(std::size_t tensor, std::optional<DType> dtype, std::span<const Size> sizes,
            Scratch<Size>& variables) const {
    const std::optional<Shape>& its = shapes_[tensor];
    if (!its) return true;
    if (dtype != its->dtype || sizes.size() != its->sizes.size()) return false;
    for (std::size_t dim = 0; Size wanted : its->sizes) {
      if (wanted < 0) {
        Size& variable = variables[static_cast<std::size_t>(~wanted)];
        wanted = variable = variable < 0 ? sizes[dim] : variable;
      }
      if (sizes[dim++] != wanted) return false;
    }
    return true;
  }

  std::vector<Watch> watches_;
  std::vector<std::optional<Shape>> shapes_;
  bool is_foreign_ = false;
  Size variables_ = 0;
  std::vector<Launch> launches_;
  std::vector<std::pair<DType, std::vector<std::vector<Size>>>> outputs_;
  nb::object numbers_of_, finish_;
};

/// The result by the first of `traces` that holds, or else NotImplemented.
nb::object call_traces(const nb::tuple& traces, const nb::tuple& roots) {
  const Torch* torch = Torch::get();
  if (torch != nullptr && torch->is_watched()) return nb::not_implemented();
  for (const nb::handle each : traces) {
    if (nb::object result = nb::cast<const Trace&>(each).call(torch, roots)) return result;
  }
  return nb::not_implemented();
}

}  // namespace

void bind_traces(nb::module_& module) {
  nb::class_<Trace>(module, "Trace")
      .def(nb::init<nb::list, nb::list, nb::handle, nb::handle, nb::object, nb::object>(),
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none(),
           nb::arg().none())
      .def("gather", &Trace::gather)
      .def("fits", nb::overload_cast<const std::vector<std::pair<nb::handle, std::vector<Size>>>&>(
                       &Trace::fits, nb::const_));
  module.def("call_traces", call_traces);
  module.def("is_watched", [] { return Torch::get()->is_watched(); });
}

}  // namespace fusejit::python
