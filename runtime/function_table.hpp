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

namespace fusejit {

class Function;

/// A hash for a few words, which is done sooner than XXH3: mix() each in, and spread() the sum.
constexpr std::uint64_t mix(std::uint64_t sum, std::uint64_t word) {
  return std::rotl(sum, 19) + word;
}
constexpr std::uint64_t spread(std::uint64_t sum) {
  return (sum ^ sum >> 32) * 0x9E37'79B9'7F4A'7C15 >> 32;
}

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
  static void place(Slots& slots, const Node& node);

  std::atomic<const Slots*> current_;
  std::mutex writing_;
  std::deque<Node> nodes_;
  std::deque<Slots> generations_;  ///< Outgrown ones stay, for the readers that are still in them.
};

}  // namespace fusejit
