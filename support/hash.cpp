#include "support/hash.hpp"

#include <algorithm>

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/SHA256.h>
#include <unistd.h>
#include <xxhash.h>

#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit {

Digest sha256(std::string_view bytes) {
  return llvm::SHA256::hash(llvm::arrayRefFromStringRef(bytes));
}

Digest hmac_sha256(std::string_view secret, std::string_view bytes) {
  constexpr std::size_t block_bytes = 64;
  std::string key(secret);
  if (key.size() > block_bytes) key = llvm::toStringRef(sha256(secret));
  key.resize(block_bytes);
  const auto keyed = [&](char pad, std::string_view message) {
    std::string padded = key;
    for (char& byte : padded) byte = static_cast<char>(byte ^ pad);
    return sha256(padded.append(message));
  };
  return keyed(0x5c, llvm::toStringRef(keyed(0x36, bytes)));
}

bool equal_in_constant_time(std::string_view a, std::string_view b) {
  if (a.size() != b.size()) return false;
  volatile int differences = 0;
  for (std::size_t i = 0; i < a.size(); ++i) differences = differences | (a[i] ^ b[i]);
  return differences == 0;
}

std::string random_token() {
  std::array<char, 8> bytes{};
  if (getentropy(bytes.data(), bytes.size()) != 0)
    fail(ErrorKind::io, "the system gives no random numbers");
  return hex({bytes.data(), bytes.size()});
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
