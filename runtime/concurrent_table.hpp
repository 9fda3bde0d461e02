#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <cstring>
#include <deque>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "support/process.hpp"

namespace fusejit {

/// A hash for a few words, which is done sooner than XXH3: mix() each in, and spread() the sum.
constexpr std::uint64_t mix(std::uint64_t sum, std::uint64_t word) {
  return std::rotl(sum, 19) + word;
}
constexpr std::uint64_t spread(std::uint64_t sum) {
  return (sum ^ sum >> 32) * 0x9E37'79B9'7F4A'7C15 >> 32;
}

/// Maps a few bytes to a value. Lookups take no lock and write nothing, so they cost the
/// same from any number of threads. Entries are never removed.
template <class Value>
class ConcurrentTable {
 public:
  ConcurrentTable() { current_ = &generations_.emplace_back(64); }

  /// `family` keeps apart equal bytes that mean different things.
  const Value* find(std::uint64_t family, std::string_view bytes) const {
    const Slots& slots = *current_.load(std::memory_order_acquire);
    for (std::uint64_t at = hash(family, bytes);; ++at) {
      const Node* node = slots[at & (slots.size() - 1)].load(std::memory_order_acquire);
      if (node == nullptr) return nullptr;
      if (node->family == family && node->bytes.size() == bytes.size() &&
          std::memcmp(node->bytes.data(), bytes.data(), bytes.size()) == 0) [[likely]]
        return &node->value;
    }
  }

  /// Gives the value that is there afterwards, which may be another thread's.
  const Value& insert(std::uint64_t family, std::string_view bytes, Value value) {
    const ForkBarrier barrier;
    const std::scoped_lock lock(writing_);
    if (const Value* known = find(family, bytes)) return *known;
    nodes_.push_back({family, std::string(bytes), std::move(value)});

    if (const std::size_t size = generations_.back().size(); 2 * nodes_.size() > size) {
      Slots& larger = generations_.emplace_back(2 * size);
      for (const Node& node : nodes_) place(larger, node);
      current_ = &larger;
    } else {
      place(generations_.back(), nodes_.back());
    }
    return nodes_.back().value;
  }

 private:
  struct Node {
    std::uint64_t family;
    std::string bytes;
    Value value;
  };

  /// Open addressing, a power of two long and at most half full.
  using Slots = std::vector<std::atomic<const Node*>>;

  static std::uint64_t hash(std::uint64_t family, std::string_view bytes) {
    const auto word = [&](std::size_t at) {
      std::uint64_t read = 0;
      std::memcpy(&read, &bytes[at], sizeof read);
      return read;
    };
    if (bytes.size() < 8) [[unlikely]]
      return family + std::hash<std::string_view>()(bytes);
    std::uint64_t sum = mix(family, word(bytes.size() - 8));
    for (std::size_t at = 0; at + 8 < bytes.size(); at += 8) sum = mix(sum, word(at));
    return spread(sum);
  }

  static void place(Slots& slots, const Node& node) {
    std::uint64_t at = hash(node.family, node.bytes);
    while (slots[at & (slots.size() - 1)] != nullptr) ++at;
    slots[at & (slots.size() - 1)] = &node;
  }

  std::atomic<const Slots*> current_;
  std::mutex writing_;
  std::deque<Node> nodes_;
  std::deque<Slots> generations_;  ///< Outgrown ones stay, for the readers that are still in them.
};

}  // namespace fusejit
