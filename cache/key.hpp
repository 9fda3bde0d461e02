#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "support/binary.hpp"
#include "support/hash.hpp"

namespace fusejit {

struct Field {
  std::string label;
  std::string value;

  bool operator==(const Field&) const = default;
};

/// All that decides what a kernel does, as readable fields, and their SHA-256: the kernel's id.
class Key {
 public:
  explicit Key(std::vector<Field> fields = {});

  const std::vector<Field>& fields() const { return fields_; }
  const Digest& id() const { return id_; }

  /// The value with this label; empty if there is none.
  std::string_view operator[](std::string_view label) const;

  /// "a=1 b=2", from the fields labelled "`group` a" and "`group` b".
  std::string group(std::string_view group) const;

  /// Whether it is an extension's, whose code runs on the host.
  bool is_extension() const { return (*this)["kind"] == "host"; }

  /// "rms_norm dtype=bf16 ... for sm_90".
  std::string describe() const;

  /// The bytes that are hashed. Every label and value has its length in front, so that no two
  /// lists of fields give the same bytes.
  std::string encode() const;
  static Key decode(std::string_view bytes);

 private:
  std::vector<Field> fields_;
  Digest id_;
};

/// Tells apart the builds of one kernel by different compilers.
std::uint64_t compiler_tag(const CompilerId& compiler);

}  // namespace fusejit
