#include "ops/core/op.hpp"

#include <algorithm>
#include <atomic>

#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

/// A list that only grows. It takes no lock, which a fork could leave held.
struct Registered {
  Op op;
  const Registered* next;
};
constinit std::atomic<const Registered*> newest = nullptr;

const Op* find_among(const Registered* list, std::string_view name) {
  while (list != nullptr && list->op.name != name) list = list->next;
  return list != nullptr ? &list->op : nullptr;
}

}  // namespace

const Variable& Op::param(std::string_view wanted) const {
  std::vector<std::string> names;
  for (const Variable& each : signature.parameters()) {
    if (each.name == wanted) return each;
    names.push_back(each.name);
  }
  reject_unknown(name + " parameter", wanted, names);
}

const Op& add_op(Op op) {
  if (!op.graphs && std::ranges::count(op.kernels, 0, &OpKernel::only_on) == 0)
    reject("{} needs a kernel that runs on every architecture", op.name);
  auto added = std::make_unique<Registered>(Registered{std::move(op), newest});
  do {
    if (find_among(added->next, added->op.name) != nullptr)
      reject("there is already an op named {}", added->op.name);
  } while (!newest.compare_exchange_weak(added->next, added.get()));
  return added.release()->op;
}

std::vector<const Op*> named_ops() {
  std::vector<const Op*> ops;
  for (const Registered* at = newest; at != nullptr; at = at->next) {
    if (at->op.graph.empty()) ops.push_back(&at->op);
  }
  std::ranges::sort(ops, {}, &Op::name);
  return ops;
}

std::vector<const Op*> all_ops() {
  std::vector ops = named_ops();
  std::erase_if(ops, [](const Op* op) { return op->kernels.empty(); });
  return ops;
}

bool has_op(std::string_view name) { return find_among(newest, name) != nullptr; }

const Op& find_op(std::string_view name) {
  if (const Op* found = find_among(newest, name)) return *found;
  std::vector<std::string> names;
  for (const Op* op : named_ops()) names.push_back(op->name);
  reject_unknown("op", name, names);
}

}  // namespace fusejit
