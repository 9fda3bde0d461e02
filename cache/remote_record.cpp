#include "cache/remote_record.hpp"

#include <algorithm>

#include "cache/bytes.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

std::string signature_of(std::string_view entry, const RecordPlace& place,
                         std::string_view secret) {
  if (secret.empty()) return "";
  const Digest digest =
      hmac_sha256(secret, ByteWriter().string(place.key).string(place.field).raw(entry).bytes());
  return {digest.begin(), digest.end()};
}

bool quotes_users_text(const Key& key) {
  return key["kind"] != "op" && std::ranges::any_of(key.fields(), [](const Field& field) {
           return contains(field.label, "flag") || contains(field.value, "\"");
         });
}

/// The id of the kernel whose key this is, or stands in for.
std::string id_named_by(const Key& key) {
  return key["record"] == "2" ? std::string(key["id"]) : hex(key.id());
}

}  // namespace

std::string RecordPlace::key_of(const Digest& id) { return std::string(remote_kernels) + hex(id); }

RecordPlace RecordPlace::of(const Entry& entry) {
  return {std::string(remote_kernels) + id_named_by(entry.key),
          formatted("{:016x}", compiler_tag(entry.binary.compiler))};
}

std::string seal_record(Entry entry, std::string_view secret) {
  entry.sources.clear();
  entry.binary.log.clear();
  if (quotes_users_text(entry.key)) entry.key = Key({{"record", "2"}, {"id", hex(entry.key.id())}});
  const std::string bytes = entry.encode();
  return ByteWriter().string(signature_of(bytes, RecordPlace::of(entry), secret)).raw(bytes).take();
}

Entry open_record(std::string_view record, const RecordPlace& place, std::string_view secret) {
  const std::string_view signature = ByteReader(record).string();
  const std::string_view bytes = record.substr(sizeof(std::uint32_t) + signature.size());
  if (!secret.empty()) {
    if (signature.empty()) fail(ErrorKind::format, "it is not signed");
    if (!equal_in_constant_time(signature, signature_of(bytes, place, secret)))
      fail(ErrorKind::format, "it was altered, or signed with another secret");
  }
  Entry entry = Entry::decode(bytes);
  if (RecordPlace::of(entry) != place)
    fail(ErrorKind::format, "it holds another kernel than its name says");
  return entry;
}

}  // namespace fusejit
