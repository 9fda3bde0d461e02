#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cache/key.hpp"
#include "support/binary.hpp"

namespace fusejit {

/// One compiled kernel, as every store holds it.
struct Entry {
  static constexpr std::uint64_t max_bytes = 256 << 20;

  Key key;
  Binary binary;
  std::vector<Field> sources = {};  ///< What the compiler read, by file name. Optional.
  std::optional<std::chrono::microseconds> compile_time = {};
  bool is_unverified = false;  ///< It came from a remote, and no signature was checked.
  bool is_refusal = false;     ///< It holds no code, only a note that its tools could not build it.

  std::string encode() const;

  /// An encoded entry has its key after this many bytes, from which key_size() tells the length.
  static constexpr std::size_t head_size = 16;
  static std::uint32_t key_size(std::string_view head);

  /// Throws ErrorKind::format unless `bytes` are one whole, undamaged entry.
  static Entry decode(std::string_view bytes);

  /// Also throws if they are the entry of another kernel or compiler than they were filed under.
  static Entry decode(std::string bytes, const Digest& id, std::uint64_t compiler);
};

}  // namespace fusejit
