/// What describes a user's kernel: its source, its compile-time parameters and its options.
#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "fusejit/dtype.hpp"
#include "fusejit/error.hpp"
#include "fusejit/export.hpp"

namespace fusejit {

/// CUDA C++ text. A string converts to it.
class FUSEJIT_API Source {
 public:
  /// `name` is what the compiler's messages call the text.
  Source(std::string text, std::string name = "kernel.cu")
      : text_(std::move(text)), name_(std::move(name)) {}
  Source(const char* text) : Source(std::string(text)) {}
  Source(std::string_view text) : Source(std::string(text)) {}

  /// Reads `path` now. Its quoted includes are looked up beside it first.
  static Source from_file(const std::filesystem::path& path);

  /// The text, its name, and the folder of its file, which is empty for a string.
  const std::string& text() const { return text_; }
  const std::string& name() const { return name_; }
  const std::filesystem::path& folder() const { return folder_; }

 private:
  std::string text_;
  std::string name_;
  std::filesystem::path folder_;
};

/// A compile-time value. A DType becomes a type alias in the kernel; the rest become constants.
/// An integer gets the type that a literal would: `int` if it fits, and otherwise `long long`.
class Value {
 public:
  template <std::integral Int>
  Value(Int value) : value_(static_cast<std::int64_t>(value)) {
    if (value > 0 && static_cast<std::int64_t>(value) < 0) {
      throw Error(ErrorKind::invalid_argument, "an integer parameter must fit in int64_t");
    }
  }
  Value(bool value) : value_(value) {}
  Value(float value) : value_(value) {}
  Value(double value) : value_(value) {}
  Value(DType value) : value_(value) {}
  Value(std::string value) : value_(std::move(value)) {}
  Value(const char* value) : value_(std::string(value)) {}
  Value(const void*) = delete;  // It would turn into a bool.

 private:
  using Variant = std::variant<bool, std::int64_t, float, double, DType, std::string>;
  friend const Variant& variant_of(const Value& value) { return value.value_; }

  Variant value_;
};

/// A name that a kernel can use, and its value.
struct Param {
  std::string name;
  Value value;
};

/// `{{"T", DType::bf16}, {"N", 4096}}`. The order does not matter.
using Params = std::vector<Param>;

/// Where a user's kernel finds its headers, and how it is compiled.
struct KernelOptions {
  /// Folders searched for the source's own headers.
  std::vector<std::filesystem::path> include_dirs = {};

  /// Headers given as text, by the name that `#include` uses.
  std::map<std::string, std::string> headers = {};

  /// NVRTC options, such as "--use_fast_math", "-DTILE=64" or "-std=c++20".
  std::vector<std::string> flags = {};

  /// From sm_90 on, compile for the architecture-specific target (sm_90a), as wgmma requires.
  bool arch_specific = false;
};

}  // namespace fusejit
