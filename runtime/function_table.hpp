#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <deque>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include <xxhash.h>

namespace fusejit {

class Function;

/// Maps a few bytes to a loaded kernel. Lookups take no lock and write nothing, so they cost the
/// same from any number of threads. Entries are never removed.
class FunctionTable {
 public:
  FunctionTable();

  /// `family` keeps apart equal bytes that mean different things.
  const Function* find(std::uint64_t family, std::string_view bytes) const {
    const Slots& slots = *current_.load(std::memory_order_acquire);
    for (std::uint64_t at = hash(family, bytes);; ++at) {
      const Node* node = slots[at & (slots.size() - 1)].load(std::memory_order_acquire);
      if (node == nullptr) return nullptr;
      if (node->family == family && node->bytes.size() == bytes.size() &&
          std::memcmp(node->bytes.data(), bytes.data(), bytes.size()) == 0) [[likely]]
        return node->function;
    }
  }

  void insert(std::uint64_t family, std::string_view bytes, const Function& function);

 private:
  struct Node {
    std::uint64_t family;
    std::string bytes;
    const Function* function;
  };

  /// Open addressing, a power of two long and at most half full.
  using Slots = std::vector<std::atomic<const Node*>>;

  static std::uint64_t hash(std::uint64_t family, std::string_view bytes) {
    return XXH3_64bits_withSeed(bytes.data(), bytes.size(), family);
  }
  static void place(Slots& slots, const Node& node);

  std::atomic<const Slots*> current_;
  std::mutex writing_;
  std::deque<Node> nodes_;
  std::deque<Slots> generations_;  ///< Outgrown ones stay, for the readers that are still in them.
};

}  // namespace fusejit
