#include "runtime/function_table.hpp"

#include "support/process.hpp"

namespace fusejit {

FunctionTable::FunctionTable() { current_ = &generations_.emplace_back(64); }

void FunctionTable::place(Slots& slots, const Node& node) {
  std::uint64_t at = hash(node.family, node.bytes);
  while (slots[at & (slots.size() - 1)] != nullptr) ++at;
  slots[at & (slots.size() - 1)] = &node;
}

void FunctionTable::insert(std::uint64_t family, std::string_view bytes, const Function& function) {
  const ForkBarrier barrier;
  const std::scoped_lock lock(writing_);
  if (find(family, bytes) != nullptr) return;
  nodes_.push_back({family, std::string(bytes), &function});

  if (const std::size_t size = generations_.back().size(); 2 * nodes_.size() > size) {
    Slots& larger = generations_.emplace_back(2 * size);
    for (const Node& node : nodes_) place(larger, node);
    current_ = &larger;
  } else {
    place(generations_.back(), nodes_.back());
  }
}

}  // namespace fusejit
