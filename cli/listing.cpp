#include "cli/listing.hpp"

#include <algorithm>

#include "deploy/job.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "support/value.hpp"

namespace fusejit::cli {
namespace {

/// A key's value as the number, boolean or name that it spells.
Json typed(std::string_view text) {
  if (text.size() > 1 && text.ends_with('f') && is_digit(text[text.size() - 2]))
    text.remove_suffix(1);
  const Json parsed = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  return parsed.is_discarded() || parsed.is_structured() ? Json(text) : parsed;
}

Json group_json(const Key& key, std::string_view prefix) {
  Json group = Json::object();
  for (const auto& [label, value] : key.fields()) {
    if (label.starts_with(prefix)) group[label.substr(prefix.size())] = typed(value);
  }
  return group;
}

/// Compares values, not spellings: 1e-5 is 0.00001, and bf16 is bfloat16.
bool same_value(std::string_view stored, const std::string& wanted) {
  const Json value = typed(stored);
  if (value == typed(wanted)) return true;
  try {
    return value.is_boolean() ? value == parse_bool(wanted)
                              : stored == name_of(parse_dtype(wanted));
  } catch (const Error&) {
    return false;
  }
}

void filter(std::vector<Listed>& kernels, const ListOptions& options) {
  const std::vector<Arch> archs = parse_archs(options.archs);
  std::erase_if(kernels, [&](const Listed& kernel) {
    const std::string_view name = kernel.key["name"];
    const bool named = name == options.op || name.starts_with(options.op + '<');
    return !is_for(kernel.key, archs) || (!options.op.empty() && !named);
  });
  for (const std::string& param : options.params) {
    const auto equals = param.find('=');
    if (equals == std::string::npos) reject("write --param '{}' as NAME=VALUE", param);
    const std::string label = "param " + param.substr(0, equals);
    const std::string value = param.substr(equals + 1);
    std::erase_if(kernels,
                  [&](const Listed& kernel) { return !same_value(kernel.key[label], value); });
  }
}

/// Orders keys field by field, with shorter values first so that 512 comes before 4096.
bool by_name(const Listed& left, const Listed& right) {
  if (left.key["name"] != right.key["name"]) return left.key["name"] < right.key["name"];
  return std::ranges::lexicographical_compare(
      left.key.fields(), right.key.fields(), [](const Field& a, const Field& b) {
        return std::pair(a.value.size(), std::string_view(a.value)) <
               std::pair(b.value.size(), std::string_view(b.value));
      });
}

void sort(std::vector<Listed>& kernels, const ListOptions& options) {
  std::ranges::stable_sort(kernels, by_name);
  const auto by = [&](auto order, auto field) { std::ranges::stable_sort(kernels, order, field); };
  if (options.sort == "arch") {
    by(std::less(), [](const Listed& k) { return std::pair(k.key["arch"].size(), k.key["arch"]); });
  } else if (options.sort == "size") {
    by(std::greater(), &Listed::bytes);
  } else if (options.sort == "registers") {
    by(std::greater(), [](const Listed& k) { return k.resources.registers; });
  } else if (options.sort == "used") {
    by(std::greater(), &Listed::last_use);
  } else if (options.sort != "op") {
    reject_unknown("order", options.sort, {"op", "arch", "size", "registers", "used"});
  }
  if (options.reverse) std::ranges::reverse(kernels);
}

}  // namespace

Listed::Listed(const Entry& entry, std::uint64_t bytes,
               std::optional<std::chrono::system_clock::time_point> last_use)
    : key(entry.key),
      compiler(entry.binary.compiler),
      resources(entry.binary.resources),
      bytes(bytes),
      last_use(last_use) {}

Json Listed::to_json() const {
  Json json{{"id", hex(key.id())},
            {"op", key["name"]},
            {"kind", key["kind"]},
            {"params", group_json(key, "param ")},
            {"variant", group_json(key, "variant ")},
            {"arch", key["arch"]},
            {"compiler", compiler.name()},
            {"bytes", bytes},
            {"registers", resources.registers},
            {"shared_bytes", resources.shared_bytes},
            {"local_bytes", resources.local_bytes},
            {"spill_bytes", resources.spill_bytes}};
  json["last_use"] = last_use ? Json(format_time(*last_use)) : Json();
  return json;
}

std::string short_id(const Digest& id) { return hex(id).substr(0, 12); }

bool is_for(const Key& key, const std::vector<Arch>& archs) {
  return archs.empty() || std::ranges::any_of(archs, [&](Arch arch) {
           return key["arch"] == arch.name() || key["arch"] == Arch{arch.number, true}.name();
         });
}

void print_listing(std::vector<Listed> kernels, const ListOptions& options, const Json& more) {
  filter(kernels, options);
  sort(kernels, options);
  if (options.json) {
    Json list = Json::array();
    for (const Listed& kernel : kernels) list.push_back(kernel.to_json());
    Json json{{"kernels", std::move(list)}};
    json.update(more);
    print_json(json);
    return;
  }
  if (kernels.empty()) {
    print_note("no kernels");
    return;
  }
  std::map<Digest, int> builds;
  for (const Listed& kernel : kernels) ++builds[kernel.key.id()];
  std::vector<std::vector<std::string>> rows{
      {"ID", "OP", "ARCH", "SIZE", "REGS", "LAST USE", "PARAMETERS"}};
  for (const Listed& kernel : kernels) {
    const std::string variant = kernel.key.group("variant");
    rows.push_back({short_id(kernel.key.id()), std::string(kernel.key["name"]),
                    std::string(kernel.key["arch"]), format_size(kernel.bytes),
                    kernel.compiler.tool.empty() ? std::to_string(kernel.resources.registers) : "",
                    kernel.last_use ? format_age(*kernel.last_use) : "",
                    kernel.key.group("param") + (variant.empty() ? "" : " (" + variant + ')') +
                        (builds[kernel.key.id()] > 1 ? " by " + kernel.compiler.name() : "")});
  }
  if (!kernels[0].last_use) {
    for (auto& row : rows) row.erase(row.end() - 2);
  }
  print_table(rows);
}

}  // namespace fusejit::cli
