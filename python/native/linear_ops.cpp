// linear and linear_allreduce, as in ops.cpp, and the Communicator.
#include <map>

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "native/call.hpp"
#include "ops/core/activation.hpp"
#include "ops/linear/product.hpp"
#include "support/value.hpp"

namespace fusejit::python {
namespace {

/// An operator can take only a number for one. The GIL guards this.
std::map<std::int64_t, Communicator>& communicators() {
  static auto& open = *new std::map<std::int64_t, Communicator>;
  return open;
}

Communicator communicator_of(std::int64_t number) {
  const auto found = communicators().find(number);
  if (found == communicators().end()) reject("the Communicator no longer exists");
  return found->second;
}

/// Makes the output, and copies the factors that cuBLASLt could not read where they lie.
void prepare(Call& call, Array& x, Array& weight, MaybeArray& out) {
  Dims shape = Operand("linear", "x", x).shape();
  shape[shape.size() - 1] = Operand("linear", "weight", weight).shape()[0];
  call.output(out, x, shape, x.dtype);
  if (count_rows("linear", shape) <= few_rows) return;
  for (Array* factor : {&x, &weight}) {
    if (!factor->empty && !Matrix::of(*factor)) call.make_contiguous(*factor);
  }
}

nb::object product(Call& call, Array& x, Array& weight, const MaybeArray& bias,
                   const MaybeArray& residual, std::string_view activation, bool allow_tf32,
                   MaybeArray& out) {
  const LinearOptions options{parse_activation(activation), allow_tf32};
  prepare(call, x, weight, out);
  const LinearInputs inputs{x, weight, bias, residual};
  const Workspace workspace = call.workspace(x, linear_workspace(*out, inputs, options));
  call.launch([&](const Engine& engine, Stream stream) {
    linear(engine, stream, *out, inputs, workspace, options);
  });
  return out->owner;
}

nb::object summed_product(Call& call, Array& x, Array& weight, MaybeArray& bias,
                          std::int64_t number, bool allow_tf32) {
  const Communicator communicator = communicator_of(number);
  MaybeArray out;
  prepare(call, x, weight, out);
  if (bias && !bias->contiguous) call.make_contiguous(*bias);
  const LinearAllreduceInputs inputs{x, weight, bias};
  const Workspace workspace = call.workspace(x, linear_allreduce_workspace(inputs));
  call.launch([&](const Engine& /*engine*/, Stream stream) {
    linear_allreduce(communicator, stream, *out, inputs, workspace, {allow_tf32});
  });
  return out->owner;
}

nb::tuple open_communicator(std::int64_t number, int rank, int size, const nb::callable& all_gather,
                            int device, const std::vector<std::string>& dtypes,
                            std::int64_t milliseconds, bool peer_memory, bool nccl) {
  CommunicatorOptions options{
      device, {}, std::chrono::milliseconds(milliseconds), peer_memory, nccl};
  for (const std::string& name : dtypes) options.dtypes.push_back(parse_dtype(name));
  const auto gather = [&](const std::string& mine) {
    const nb::gil_scoped_acquire gil;
    const nb::object parts = all_gather(nb::bytes(mine.data(), mine.size()));
    std::vector<std::string> all;
    for (const nb::handle part : parts) {
      if (!nb::isinstance<nb::bytes>(part)) reject("all_gather must return a list of bytes");
      const auto bytes = nb::borrow<nb::bytes>(part);
      all.emplace_back(bytes.c_str(), bytes.size());
    }
    return all;
  };
  const Communicator made = without_gil([&, &engine = current_engine()] {
    return Communicator(engine, rank, size, gather, options);
  });
  communicators().emplace(number, made);
  return nb::make_tuple(made.has_peer_memory(), made.has_nccl());
}

void close_communicator(std::int64_t number) {
  auto last = communicators().extract(number);
  without_gil([&] { last = {}; });
}

}  // namespace

void bind_linear_ops(nb::module_& module, nb::module_& ops) {
  def_op(ops, "linear", product);
  def_op(ops, "linear_allreduce", summed_product);
  module.def("open_communicator", open_communicator);
  module.def("check_communicator", [](std::int64_t number) { communicator_of(number).check(); });
  module.def("close_communicator", close_communicator);
}

}  // namespace fusejit::python
