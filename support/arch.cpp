#include "support/arch.hpp"

#include <algorithm>
#include <array>

#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

/// Every architecture of CUDA 12.4 to 13.0. Numbers above these are left for NVRTC to judge.
constexpr std::array known{50, 52, 53, 60, 61,  62,  70,  72,  75,  80, 86,
                           87, 88, 89, 90, 100, 101, 103, 110, 120, 121};

/// Tegra parts, to which binary compatibility does not extend.
bool is_embedded(int number) {
  return number == 53 || number == 62 || number == 72 || number == 87 || number == 88 ||
         number == 101;
}

}  // namespace

Arch Arch::parse(std::string_view text) {
  std::string digits = lower(trim(text));
  for (const std::string_view prefix : {"sm_", "sm"}) {
    if (digits.starts_with(prefix)) digits.erase(0, prefix.size());
  }
  if (digits.size() >= 3 && digits[digits.size() - 2] == '.') digits.erase(digits.size() - 2, 1);

  const int number = parse_number<int>(digits).value_or(0);
  if (std::ranges::count(known, number) > 0 || (number > 100 && number < 200)) return {number};
  if (digits.ends_with('a') && parse_number<int>(digits.substr(0, digits.size() - 1))) {
    reject(
        "write the architecture '{}' without the 'a': kernels that need that target set "
        "arch_specific",
        text);
  }
  std::vector<std::string> names;
  for (const int common : {90, 80, 86, 89, 75, 100, 103, 120, 121}) {
    names.push_back(Arch{common}.name());
  }
  reject_unknown("architecture", text, names);
}

std::string Arch::name() const { return formatted("sm_{}{}", number, specific ? "a" : ""); }

std::vector<Arch> Arch::runnable() const {
  std::vector<Arch> archs{*this};
  if (specific || is_embedded(number)) return archs;
  for (int older = number - 1; older / 10 == number / 10; --older) {
    if (std::ranges::count(known, older) > 0 && !is_embedded(older)) archs.push_back({older});
  }
  return archs;
}

}  // namespace fusejit
