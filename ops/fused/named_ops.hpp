/// Ops that are names for graphs, which warming and packing build.
#pragma once

#include "fusion/graph.hpp"
#include "ops/core/spec.hpp"

namespace fusejit::named {

using Graphs = std::vector<std::string>;

/// How a Call of one becomes a call of its C++ function.
struct Calls {
  void (*run)(const Call&, const Launcher&) = nullptr;
  std::size_t (*workspace)(const Call&) = nullptr;
  void (*complete_output)(const Call&, std::size_t, Tensor&) = nullptr;
};

inline bool add(std::string name, std::string summary, std::string signature,
                std::vector<Variable> params, Graphs (*graphs)(const Spec&), Calls calls = {},
                void (*settle)(Spec&) = nullptr) {
  add_op({.name = std::move(name),
          .summary = std::move(summary),
          .signature = {std::move(signature), std::move(params)},
          .settle = settle,
          .kernels = {},
          .run = calls.run,
          .workspace = calls.workspace,
          .complete_output = calls.complete_output,
          .samples = {},
          .graphs = graphs});
  return true;
}

inline Variable width(std::string name, std::string help) {
  return {std::move(name), "", std::move(help), 1, static_cast<int>(fusion::max_width)};
}

inline Variable first_dtype() {
  return {"dtype", "", "the first tensor's type: fp32, fp16 or bf16"};
}

}  // namespace fusejit::named
