/// The building blocks of the stored formats: little-endian integers and sized strings.
#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>

#include "support/error.hpp"

namespace fusejit {

class ByteWriter {
 public:
  ByteWriter& u32(std::uint32_t value) { return integer(value); }
  ByteWriter& u64(std::uint64_t value) { return integer(value); }
  ByteWriter& raw(std::string_view bytes) {
    out_ += bytes;
    return *this;
  }
  ByteWriter& string(std::string_view bytes) {
    if (bytes.size() > UINT32_MAX) fail(ErrorKind::io, "cannot store a field of 4 GiB or more");
    return u32(static_cast<std::uint32_t>(bytes.size())).raw(bytes);
  }

  const std::string& bytes() const { return out_; }
  std::string take() { return std::move(out_); }

 private:
  ByteWriter& integer(std::unsigned_integral auto value) {
    for (unsigned i = 0; i < sizeof value; ++i) out_ += static_cast<char>(value >> (8 * i));
    return *this;
  }

  std::string out_;
};

/// Reading past the end throws ErrorKind::format.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  std::uint32_t u32() { return integer<std::uint32_t>(); }
  std::uint64_t u64() { return integer<std::uint64_t>(); }
  std::string_view string() { return raw(u32()); }
  std::string_view raw(std::size_t size) {
    if (size > rest_.size()) fail(ErrorKind::format, "it is cut short");
    const std::string_view bytes = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return bytes;
  }

  bool done() const { return rest_.empty(); }

 private:
  template <class Int>
  Int integer() {
    const std::string_view bytes = raw(sizeof(Int));
    Int value = 0;
    for (unsigned i = 0; i < sizeof(Int); ++i) {
      value |= Int{static_cast<unsigned char>(bytes[i])} << (8 * i);
    }
    return value;
  }

  std::string_view rest_;
};

}  // namespace fusejit
