#include "jit/reflection.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>

#include <cxxabi.h>

#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

/// The kernel's PTX, from its parameter list to the next function. It may be declared earlier.
std::string_view ptx_of(std::string_view ptx, const std::string& symbol) {
  const std::string opening = ".entry " + symbol + '(';
  const auto begin = ptx.rfind(opening);
  if (begin == std::string_view::npos)
    fail(ErrorKind::compile, "NVRTC's PTX has no kernel {}", symbol);
  ptx.remove_prefix(begin + opening.size());
  return ptx.substr(0, std::min(ptx.find(".entry "), ptx.find(".func ")));
}

/// The bodies of the functions that are not kernels, by name.
std::map<std::string, std::string_view> device_functions(std::string_view ptx) {
  std::map<std::string, std::string_view> bodies;
  for (auto at = ptx.find(".func "); at != std::string_view::npos;
       at = ptx.find(".func ", at + 1)) {
    const auto body = ptx.find_first_of("{;", at);
    if (body == std::string_view::npos || ptx[body] == ';') continue;
    // Its name is the first word that does not belong to the value that it returns.
    std::string_view head = trim(ptx.substr(at, body - at).substr(std::size(".func")));
    if (head.starts_with('(')) head = trim(head.substr(head.find(')') + 1));
    bodies.emplace(head.substr(0, head.find_first_of("( \n")),
                   ptx.substr(body, ptx.find("\n}\n", body) - body));
  }
  return bodies;
}

/// ".param .u64 .ptr .align 1 k_param_0" is 8 bytes; ".param .align 8 .b8 k_param_1[24]" is 24.
std::uint32_t size_of_parameter(const std::string& declaration) {
  std::uint32_t bits = 0;
  for (const std::string& word : split(declaration, " \t\n")) {
    if (word.size() > 2 && word[0] == '.')
      bits += parse_number<std::uint32_t>(word.substr(2)).value_or(0);
  }
  const std::vector<std::string> array = split(declaration, "[]");
  const std::uint32_t size =
      bits / 8 * (array.size() > 1 ? parse_number<std::uint32_t>(array[1]).value_or(0) : 1);
  if (size == 0)
    fail(ErrorKind::compile, "cannot tell the size of the parameter '{}'", declaration);
  return size;
}

}  // namespace

Resources read_resources(std::string_view log, const std::string& symbol) {
  const auto start = log.find("entry function '" + symbol + "'");
  if (start == std::string_view::npos) {
    fail(ErrorKind::compile, "the entry point {} is not a __global__ function", symbol);
  }
  const std::string_view report = log.substr(start, log.find("entry function", start + 1) - start);
  const auto number_before = [&](std::string_view unit) {
    const auto end = report.find(unit);
    if (end == std::string_view::npos) return 0;
    const auto begin = report.rfind(' ', end - 1) + 1;
    return parse_number<int>(report.substr(begin, end - begin)).value_or(0);
  };
  return {number_before(" registers"), number_before(" bytes smem"),
          number_before(" bytes stack frame"), number_before(" bytes spill stores")};
}

std::optional<std::string> demangle(const std::string& symbol) {
  const std::unique_ptr<char, decltype(&std::free)> text(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), &std::free);
  return text ? std::optional<std::string>(text.get()) : std::nullopt;
}

std::string read_signature(const std::string& probe) {
  const std::string text = demangle(probe).value_or("");
  constexpr std::string_view open = "fusejit_signature<void (*)(";
  const auto begin = text.find(open);
  const auto end = text.rfind(")>");
  if (begin == std::string_view::npos || end == std::string_view::npos) return "";
  return text.substr(begin + open.size(), end - begin - open.size());
}

std::vector<std::uint32_t> read_parameter_sizes(std::string_view ptx, const std::string& symbol) {
  const std::string_view kernel = ptx_of(ptx, symbol);
  std::vector<std::uint32_t> sizes;
  for (const std::string& declaration : split(trim(kernel.substr(0, kernel.find(')'))), ",")) {
    sizes.push_back(size_of_parameter(declaration));
  }
  return sizes;
}

bool waits_for_previous_grid(std::string_view ptx, const std::string& symbol) {
  return contains(ptx_of(ptx, symbol), "griddepcontrol.wait");
}

bool syncs_grid(std::string_view ptx, const std::string& symbol) {
  constexpr std::string_view barrier = "%envreg1;";
  if (!contains(ptx, barrier)) return false;
  std::map<std::string, std::string_view> unreached = device_functions(ptx);
  bool has_barrier = false, arrives = false;
  for (std::vector pending{ptx_of(ptx, symbol)}; !pending.empty();) {
    const std::string_view code = pending.back();
    pending.pop_back();
    has_barrier |= contains(code, barrier);
    arrives |= contains(code, "atom.");
    for (const std::string& word : split(code, " \t\n,;()")) {
      if (const auto called = unreached.extract(word)) pending.push_back(called.mapped());
    }
  }
  return has_barrier && arrives;
}

}  // namespace fusejit
