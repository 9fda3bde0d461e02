// Describes the ops in the registry.
#include <algorithm>
#include <map>
#include <mutex>

#include "capi/handles.hpp"
#include "ops/fused/fused_op.hpp"
#include "support/process.hpp"
#include "support/text.hpp"

using namespace fusejit;
using namespace fusejit::capi;

namespace {

/// In the order of Variable::Type.
constexpr std::array option_kinds{FUSEJIT_ARGUMENT_INT,        FUSEJIT_ARGUMENT_FLOAT,
                                  FUSEJIT_ARGUMENT_BOOL,       FUSEJIT_ARGUMENT_DTYPE,
                                  FUSEJIT_ARGUMENT_ACTIVATION, FUSEJIT_ARGUMENT_COMMUNICATOR};

int source_of(const Signature& its, std::size_t place) {
  const Signature::Tensor& output = its.tensors[place];
  for (int i = 0; place >= its.inputs && i < static_cast<int>(its.inputs); ++i) {
    const Signature::Tensor& input = its.tensors[i];
    const bool shares_presence = output.presence >= 0 && output.presence == input.presence;
    if (input.is_optional && (output.model == i || shares_presence)) return i;
  }
  return -1;
}

}  // namespace

fusejit_op::fusejit_op(const Op& op) : op(op) {
  const Signature& its = op.signature;
  for (const std::string& line : split(its.text, "\n")) {
    if (!trim(line).empty()) signature.append(trim(line)) += '\n';
  }
  const auto add_tensor = [&](std::size_t place) {
    const Signature::Tensor& tensor = its.tensors[place];
    sources.push_back(source_of(its, place));
    places.push_back(place);
    arguments.push_back({tensor.name.c_str(), FUSEJIT_ARGUMENT_TENSOR, place >= its.inputs,
                         tensor.is_written, !tensor.is_optional && sources.back() < 0, ""});
  };
  for (std::size_t place = 0; place < its.inputs; ++place) add_tensor(place);
  for (std::size_t place = 0; place < its.options.size(); ++place) {
    if (std::ranges::count(its.tensors, its.options[place], &Signature::Tensor::presence) > 0)
      continue;
    const Variable& option = its.variables[its.options[place]];
    const bool is_off = option.type == Variable::Type::boolean && option.fallback.empty();
    const char* fallback = is_off ? "false" : option.fallback.c_str();
    places.push_back(place);
    arguments.push_back({option.name.c_str(),
                         option_kinds.at(static_cast<std::size_t>(option.type)), false, false,
                         *fallback == '\0', fallback});
  }
  for (std::size_t place = its.inputs; place < its.tensors.size(); ++place) add_tensor(place);
}

const fusejit_op& fusejit_op::of(const Op& op) {
  if (!op.run) reject("{} only names kernels to warm and pack; it cannot be called", op.name);
  const ForkBarrier barrier;
  static constinit std::mutex mutex;
  static auto& all = *new std::map<const Op*, fusejit_op>;
  const std::scoped_lock lock(mutex);
  return all.try_emplace(&op, op).first->second;
}

void capi::list(std::vector<const Op*> found, const fusejit_op** ops, std::size_t capacity,
                std::size_t* count) {
  if (capacity > 0) required(ops, "ops");
  std::erase_if(found, [](const Op* op) { return !op->run; });
  required(count, "count") = found.size();
  for (std::size_t i = 0; i < std::min(capacity, found.size()); ++i)
    ops[i] = &fusejit_op::of(*found[i]);
}

fusejit_status fusejit_list_ops(const fusejit_op** ops, size_t capacity, size_t* count) {
  return guarded([&] { list(named_ops(), ops, capacity, count); });
}

fusejit_status fusejit_op_from_graph(const char* graph, const fusejit_op** op) {
  return guarded([&] {
    const FusedOp& found = FusedOp::of(fusion::Graph::parse(text_of(graph, "graph")));
    required(op, "op") = &fusejit_op::of(found.op());
  });
}

fusejit_status fusejit_op_describe(const fusejit_op* op, fusejit_op_info* info) {
  return guarded([&] {
    const Op& its = required(op, "op").op;
    required(info, "info") = {its.name.c_str(),  its.summary.c_str(),  op->signature.c_str(),
                              its.graph.c_str(), op->arguments.data(), op->arguments.size()};
  });
}
