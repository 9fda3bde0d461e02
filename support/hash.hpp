#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace fusejit {

using Digest = std::array<std::uint8_t, 32>;

/// For identity: it resists collisions that someone sets out to make.
Digest sha256(std::string_view bytes);

/// RFC 2104's code, which only someone who knows `secret` can compute.
Digest hmac_sha256(std::string_view secret, std::string_view bytes);

/// For comparing such codes: its time does not tell where they differ.
bool equal_in_constant_time(std::string_view a, std::string_view b);

/// 16 random hexadecimal digits.
std::string random_token();

/// XXH3, for detecting damage.
std::uint64_t checksum(std::string_view bytes);

std::string hex(std::string_view bytes);
std::string hex(const Digest& digest);

/// The inverses of hex().
std::optional<std::string> from_hex(std::string_view text);
std::optional<Digest> parse_digest(std::string_view text);

}  // namespace fusejit
