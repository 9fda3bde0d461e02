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

struct Generation {
  std::string_view name, archs;
};

constexpr std::array<Generation, 12> generations{{{"maxwell", "50 52"},
                                                  {"maxwell+tegra", "53"},
                                                  {"pascal", "60 61"},
                                                  {"volta", "70"},
                                                  {"volta+tegra", "72"},
                                                  {"turing", "75"},
                                                  {"ampere", "80 86"},
                                                  {"ampere+tegra", "87"},
                                                  {"ada", "89"},
                                                  {"hopper", "90"},
                                                  {"blackwell", "100 103 120 121"},
                                                  {"blackwell+tegra", "110"}}};

std::string without_ptx(std::string_view text) {
  std::string name = lower(trim(text));
  if (name.ends_with("+ptx")) name.erase(name.rfind('+'));
  return name;
}

/// Unless it names a generation, `text` itself.
std::string spelled_out(std::string_view text) {
  const auto generation = std::ranges::find(generations, without_ptx(text), &Generation::name);
  return std::string(generation == generations.end() ? text : generation->archs);
}

}  // namespace

Arch Arch::parse(std::string_view text) {
  std::string digits = without_ptx(spelled_out(text));
  if (digits.ends_with('a') || digits.ends_with('f')) digits.pop_back();
  for (const std::string_view prefix : {"sm_", "sm"}) {
    if (digits.starts_with(prefix)) digits.erase(0, prefix.size());
  }
  if (digits.size() >= 3 && digits[digits.size() - 2] == '.') digits.erase(digits.size() - 2, 1);

  const int number = parse_number<int>(digits).value_or(0);
  if (std::ranges::count(known, number) > 0 || (number > 100 && number < 200)) return {number};
  std::vector<std::string> names;
  for (const int common : {90, 80, 86, 89, 75, 100, 103, 120, 121}) {
    names.push_back(Arch{common}.name());
  }
  reject_unknown("architecture", text, names);
}

std::vector<Arch> Arch::parse_list(std::string_view text) {
  std::vector<Arch> archs;
  for (const std::string& word : split(text, ",; \t\r\n")) {
    for (const std::string& name : split(spelled_out(word), " ")) archs.push_back(parse(name));
  }
  if (archs.empty()) reject("an architecture is empty; write one like sm_90");
  return archs;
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
