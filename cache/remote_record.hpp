/// How entries lie in Redis, version 1.
///
///     fusejit:v1:kernel:(id)     a hash from compiler tags, in 16 hexadecimal digits, to records
///     fusejit:v1:lease:(id)      a random token, which expires, while someone compiles the kernel
///
///     record    = signature:string entry
///     signature = nothing, or the HMAC-SHA-256 of  key:string field:string entry
#pragma once

#include <string>
#include <string_view>

#include "cache/entry.hpp"

namespace fusejit {

inline constexpr std::string_view remote_kernels = "fusejit:v1:kernel:";
inline constexpr std::string_view remote_leases = "fusejit:v1:lease:";

/// The key and the field that a record is filed under.
struct RecordPlace {
  static std::string key_of(const Digest& id);
  static RecordPlace of(const Entry& entry);

  bool operator==(const RecordPlace&) const = default;

  std::string key, field;
};

/// With an empty secret, records are written unsigned and signatures are ignored.
std::string seal_record(const Entry& entry, std::string_view secret);

/// Throws ErrorKind::format unless it is signed with the secret, whole, and in its own place.
/// Nothing in it is parsed before the signature has been checked.
Entry open_record(std::string_view record, const RecordPlace& place, std::string_view secret);

}  // namespace fusejit
