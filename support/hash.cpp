#include "support/hash.hpp"

#include <algorithm>

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/SHA256.h>
#include <xxhash.h>

#include "support/text.hpp"

namespace fusejit {

Digest sha256(std::string_view bytes) {
  return llvm::SHA256::hash(llvm::arrayRefFromStringRef(bytes));
}

std::uint64_t checksum(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

std::string hex(std::string_view bytes) { return llvm::toHex(bytes, /*LowerCase=*/true); }

std::string hex(const Digest& digest) { return llvm::toHex(digest, /*LowerCase=*/true); }

std::optional<std::string> from_hex(std::string_view text) {
  if (text.size() % 2 != 0 || !is_hex(text)) return std::nullopt;
  return llvm::fromHex(text);
}

std::optional<Digest> parse_digest(std::string_view text) {
  Digest digest;
  if (text.size() != 2 * digest.size() || !is_hex(text)) return std::nullopt;
  std::ranges::copy(llvm::fromHex(text), digest.begin());
  return digest;
}

}  // namespace fusejit
