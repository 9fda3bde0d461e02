#pragma once

#include <utility>

#include "ops/core/operand.hpp"

namespace fusejit {

/// Lays arrays out in a workspace, one after another. Without a workspace it only counts the bytes.
class WorkspaceLayout {
 public:
  explicit WorkspaceLayout(void* workspace) : start_(reinterpret_cast<std::uintptr_t>(workspace)) {}

  template <class T = char>
  T* take(std::int64_t count) {
    const std::size_t size = divide_up(static_cast<std::size_t>(count) * sizeof(T), line) * line;
    return std::bit_cast<T*>(start_ + std::exchange(bytes_, bytes_ + size));
  }

  std::size_t bytes() const { return bytes_; }

 private:
  static constexpr std::size_t line = 128;

  std::uintptr_t start_;
  std::size_t bytes_ = 0;
};

}  // namespace fusejit
