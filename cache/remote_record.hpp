/// How entries lie in Redis.
///
///     fusejit:v1:kernel:(id)     a hash from compiler tags, in 16 hexadecimal digits, to records
///     fusejit:v1:lease:(id)      a random token, which expires, while someone compiles the kernel
///
///     record    = signature:string entry
///     signature = nothing, or the HMAC-SHA-256 of  key:string field:string entry
///
/// An entry is written without its sources and its log. Its key may quote the user's text too, in a
/// flag such as -D or in a string. The record is then of version 2: its entry's key has just the
/// fields `record`, which is 2, and `id`. Whoever asks for a kernel knows the rest.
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
std::string seal_record(Entry entry, std::string_view secret);

/// Throws ErrorKind::format unless it is signed with the secret, whole, and in its own place.
/// Nothing in it is parsed before the signature has been checked. The key may be a stand-in.
Entry open_record(std::string_view record, const RecordPlace& place, std::string_view secret);

}  // namespace fusejit
