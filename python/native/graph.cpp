// Binds the fusion layer, for the tracer to build graphs with.
#include "native/graph.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "native/kernel.hpp"

namespace fusejit::python {
namespace {

using Sizes = std::vector<std::int64_t>;
using MaybeExpr = std::optional<Expr>;

DType fusable_dtype(nb::handle object) {
  if (const auto dtype = traced_dtype(object)) return *dtype;
  reject("fused functions do not take {}", nb::str(object).c_str());
}

Expr constant_of(nb::handle number) {
  if (PyBool_Check(number.ptr())) return number.ptr() == Py_True;
  if (std::int64_t whole = 0; PyLong_Check(number.ptr()) && nb::try_cast(number, whole))
    return whole;
  return nb::cast<double>(number);
}

nb::dict expr_functions() {
  using namespace fusion;
  nb::dict all;
  const auto add = [&](const char* name, auto function) { all[name] = nb::cpp_function(function); };
  add("input", [](int place, nb::handle dtype, std::int64_t width, bool is_broadcast,
                  const MaybeExpr& index, bool wraps) {
    return input({place, fusable_dtype(dtype), width, is_broadcast, index, wraps});
  });
  add("cast",
      [](const Expr& x, nb::handle dtype) { return fusion::cast(x, fusable_dtype(dtype)); });
  add("retyped", [](const Expr& x, nb::handle dtype) { return retyped(x, fusable_dtype(dtype)); });
  add("apply", [](std::string_view name, const nb::args& all) {
    return fusion::apply(name, nb::cast<std::vector<Expr>>(all));
  });
  add("expand", [](const Expr& x, const Sizes& shape) { return expand(x, Dims(shape)); });
  add("first_maximum", [](const Expr& x, int dim) { return reduce("amax", x, dim, true); });
  add("divide", [](const Expr& a, const Expr& b) { return a / b; });
#define FUSEJIT_BIND(name) add(#name, fusion::name);
#define FUSEJIT_BIND_ACTIVATION(name, value, slope) add(#name, fusion::name);
  FUSEJIT_UNARY_FUNCTIONS(FUSEJIT_BIND)
  FUSEJIT_ACTIVATIONS(FUSEJIT_BIND_ACTIVATION)
  // clang-format off
#define FUSEJIT_OTHER_FUNCTIONS(ROW) \
  ROW(number) ROW(columns) ROW(pow) ROW(remainder) ROW(floor_divide) ROW(transpose) ROW(slice) \
  ROW(cat) ROW(gather) ROW(sum) ROW(mean) ROW(amax) ROW(amin) ROW(argmax) ROW(var) ROW(norm) \
  ROW(logsumexp) ROW(softmax) ROW(log_softmax) ROW(rms_norm) ROW(layer_norm) ROW(cross_entropy) \
  ROW(linear)
  // clang-format on
  FUSEJIT_OTHER_FUNCTIONS(FUSEJIT_BIND)
  return all;
}

void run_graph(const BoundGraph& self, const nb::sequence& tensors,
               const std::vector<float>& numbers) {
  const TorchArrays library{*Torch::get(), Caller::dispatcher};
  Call call(self.fused().op());
  const Signature& signature = call.op().signature;
  std::vector<Array> arrays(nb::len(tensors));
  if (arrays.size() != signature.tensors.size() || numbers.size() != signature.options.size())
    reject("the graph takes {} tensors and {} numbers", signature.tensors.size(),
           signature.options.size());
  for (std::size_t i = 0; Array & array : arrays) {
    const nb::object tensor = tensors[i++];
    if (!library.read(tensor, "", array))
      reject(
          "a fused function's tensors and gradients must be in a GPU's memory, not batched by "
          "vmap, with at most {} dimensions",
          Dims::capacity);
    call.add(array);
  }
  for (const float number : numbers) call.add(number);
  library.launch(call, arrays[0]);
}

/// A graph with no inputs is given one all the same, for its library and its device.
nb::list call_graph(const BoundGraph& self, const nb::list& inputs, const Sizes& rows,
                    const std::vector<float>& numbers) {
  ForeignArrays library("a fused function");
  Call call(self.fused().op());
  const Signature& signature = call.op().signature;
  if (inputs.size() != std::max<std::size_t>(signature.inputs, 1) ||
      numbers.size() != signature.options.size())
    reject("the graph takes {} arrays and {} numbers", signature.inputs, signature.options.size());
  std::vector<Array> arrays;
  arrays.reserve(inputs.size() + self.graph.outputs.size());
  for (const nb::handle each : inputs) {
    if (!library.read(each, "an array", arrays.emplace_back())) library.decline(each, "an array");
    if (signature.inputs > 0) call.add(arrays.back());
  }
  nb::list outputs;
  for (const fusion::Output& each : self.graph.outputs) {
    Dims shape(rows);
    shape.push_back(each.width());
    call.add(arrays.emplace_back(library.empty(arrays[0], shape, each.dtype)));
    outputs.append(arrays.back().owner);
  }
  for (const float number : numbers) call.add(number);
  library.launch(call, arrays[0]);
  return outputs;
}

}  // namespace

void bind_graphs(nb::module_& module) {
  using fusion::Graph;
  using fusion::Output;
  nb::class_<Expr>(module, "Expr")
      .def("__init__", [](Expr* self, nb::handle number) { new (self) Expr(constant_of(number)); })
      .def_prop_ro("dtype_name", [](const Expr& self) { return usual_name(self.dtype()); })
      .def("shaped", [](const Expr& self, const Sizes& shape, std::uint8_t strength) {
        return Expr(self.node(), reshape(self, Dims(shape)).shape(),
                    static_cast<Expr::Strength>(strength));
      });
  module.attr("max_product_rows") = fusion::max_product_rows;
  module.attr("exprs") = expr_functions();

  nb::class_<BoundGraph>(module, "Graph")
      .def("__init__", [](BoundGraph* self,
                          std::string_view text) { new (self) BoundGraph(Graph::parse(text)); })
      .def_static("traced",
                  [](const std::vector<std::tuple<Expr, MaybeExpr, bool>>& given) {
                    std::vector<Output> outputs;
                    for (const auto& [value, index, wraps] : given) {
                      outputs.push_back({value.node(), value.dtype(),
                                         index ? Output::Role::put : Output::Role::row, 1,
                                         index ? index->node() : nullptr, wraps});
                    }
                    return BoundGraph(Graph::traced(std::move(outputs)));
                  })
      .def_prop_ro("text", [](const BoundGraph& self) { return self.graph.text(); })
      .def_prop_ro("places",
                   [](const BoundGraph& self) {
                     return std::pair(self.graph.input_places, self.graph.number_places);
                   })
      .def_prop_ro("outputs",
                   [](const BoundGraph& self) {
                     nb::list all;
                     for (const Output& each : self.graph.outputs)
                       all.append(nb::make_tuple(Torch::get()->dtype(each.dtype), each.width(),
                                                 each.role == Output::Role::sum));
                     return all;
                   })
      .def_prop_ro("tables",
                   [](const BoundGraph& self) {
                     nb::list all;
                     for (const fusion::NodePtr& each : self.graph.inputs) {
                       if (!each->operands.empty()) all.append(each->place());
                     }
                     return all;
                   })
      .def("register", [](const BoundGraph& self) { return self.fused().op().name; })
      .def("saving_statistics",
           [](const BoundGraph& self) { return BoundGraph(saving_statistics(self.graph)); })
      .def("gradient",
           [](const BoundGraph& self, const std::vector<bool>& wanted,
              const std::vector<bool>& given) {
             auto [graph, of] = gradient(self.graph, wanted, given, true);
             return nb::make_tuple(graph ? nb::cast(BoundGraph(std::move(*graph))) : nb::none(),
                                   of);
           })
      .def("sources",
           [](const BoundGraph& self, std::string_view arch) {
             std::vector<std::string> all;
             for (const Program& each : self.fused().programs(Arch::parse(arch)))
               all.push_back(each.files->front().text);
             return all;
           })
      .def("compile",
           [](const BoundGraph& self, std::string_view arch) {
             nb::list all;
             for (const Program& each : self.fused().programs(Arch::parse(arch))) {
               all.append(to_python(without_gil([&, &engine = current_engine()] {
                 return Specialization(engine, each).compile(arch);
               })));
             }
             return all;
           })
      .def("run", run_graph)
      .def("call", call_graph);
}

}  // namespace fusejit::python
