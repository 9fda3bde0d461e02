/// What is behind the handles that several files use.
#pragma once

#include <string>
#include <vector>

#include "capi/boundary.hpp"
#include "fusejit/communicator.hpp"
#include "fusejit/engine.hpp"
#include "ops/core/op.hpp"

struct fusejit_engine {
  fusejit::Engine engine;
};

struct fusejit_communicator {
  fusejit::Communicator communicator;
};

/// An op as C sees it. The flags that ask for outputs are not among its arguments.
struct fusejit_op {
  /// There is one for each op, which stays for good. Throws if the op cannot be called.
  static const fusejit_op& of(const fusejit::Op& op);

  explicit fusejit_op(const fusejit::Op& op);

  const fusejit::Op& op;
  std::string signature;
  std::vector<fusejit_argument_info> arguments;
  std::vector<std::size_t> places;  ///< Of each argument, among the tensors or the options.

  /// For each tensor: the optional input without which it does not exist, or -1.
  std::vector<int> sources;
};

namespace fusejit::capi {

/// Hands `found` to the caller, as fusejit_list_ops() does. Those that cannot be called are left
/// out.
void list(std::vector<const Op*> found, const fusejit_op** ops, std::size_t capacity,
          std::size_t* count);

}  // namespace fusejit::capi
