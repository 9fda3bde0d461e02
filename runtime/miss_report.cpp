#include "runtime/miss_report.hpp"

#include <algorithm>

#include "support/format.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

/// What a person would change. The variant and the preamble follow from the parameters, and all
/// else of an op's but its architecture is fusejit's own.
std::vector<Difference> causes(const Key& wanted, const Key& found) {
  std::vector<Difference> all = differences(wanted, found);
  std::erase_if(all, [&](const Difference& difference) {
    const std::string& label = difference.label;
    return wanted["kind"] == "op" ? label != "arch" && !label.starts_with("param ")
                                  : label == "preamble" || label.starts_with("variant ");
  });
  return all;
}

/// Null if none has the same name.
const Key* find_nearest(const Key& wanted, const std::vector<Key>& available) {
  const auto distance = [&](const Key& key) {
    const std::size_t all = differences(wanted, key).size();
    return std::tuple(key["name"] != wanted["name"], causes(wanted, key).size(), all);
  };
  const auto nearest = std::ranges::min_element(available, {}, distance);
  return nearest == available.end() || (*nearest)["name"] != wanted["name"] ? nullptr : &*nearest;
}

std::string describe_nearest(const Key& wanted, const Key* nearest) {
  if (nearest == nullptr)
    return formatted("No other specialization of {} is available.", wanted["name"]);
  std::string text =
      formatted("The nearest available is {} {} for {} ({}), which differs in:", (*nearest)["name"],
                nearest->group("param"), (*nearest)["arch"], hex(nearest->id()).substr(0, 12));
  const std::vector<Difference> shown = causes(wanted, *nearest);
  for (const auto& [label, left, right] : shown.empty() ? differences(wanted, *nearest) : shown) {
    text += formatted("\n    {}: needs {}, has {}", label, abridged(left), abridged(right));
  }
  return text;
}

std::string remedy(const Request& request, const std::optional<std::string>& bundle) {
  if (!request.program.untracked.empty()) {
    return "It cannot be stored, because " + request.program.untracked + '.';
  }
  const bool is_named = request.program.builtin && !request.program.from_graph;
  const std::string what = formatted(
      "{} --arch {}", is_named ? "--op " + shell_word(request.program.describe()) : "recorded.json",
      request.arch.name());
  return formatted(
      "To add it{}: fusejit {}",
      is_named ? "" : ", run once with FUSEJIT_RECORD=recorded.json, then",
      bundle ? formatted("pack {0} {1} -o {0}", shell_word(*bundle), what) : "warm " + what);
}

}  // namespace

std::vector<Difference> differences(const Key& left, const Key& right) {
  const auto value_in = [](const Key& key, const std::string& label) -> std::optional<std::string> {
    const auto field = std::ranges::find(key.fields(), label, &Field::label);
    if (field == key.fields().end()) return std::nullopt;
    return field->value;
  };
  std::vector<Difference> found;
  for (const auto& [label, value] : left.fields()) {
    if (auto other = value_in(right, label); other != value) found.push_back({label, value, other});
  }
  for (const auto& [label, value] : right.fields()) {
    if (!value_in(left, label)) found.push_back({label, std::nullopt, value});
  }
  return found;
}

std::string abridged(const std::optional<std::string>& value) {
  return !value ? "(none)" : parse_digest(*value) ? value->substr(0, 12) : *value;
}

std::string describe_miss(const Request& request, const std::vector<Key>& available,
                          const BundleSet& bundles) {
  std::vector<std::string> lines = bundles.stale(this_writer());
  const Key* nearest = find_nearest(request.key, available);
  const bool rebuilding_adds_it = !lines.empty() && nearest != nullptr &&
                                  causes(request.key, *nearest).empty() &&
                                  bundles.holds(nearest->id());
  if (!rebuilding_adds_it) {
    lines.push_back(describe_nearest(request.key, nearest));
    lines.push_back(remedy(request, bundles.first_file()));
  }
  return formatted("{} is not cached.\n  {}", request.describe(), join(lines, "\n  "));
}

std::string describe_unread(const Stores& stores) {
  std::string text;
  for (const std::string& problem : stores.bundles().problems())
    text += "\n  A bundle was ignored: " + problem;
  if (const RemoteCache* remote = stores.remote(); remote != nullptr && remote->is_paused())
    text += formatted("\n  The remote cache {} has failed, and may have it", remote->name());
  return text;
}

}  // namespace fusejit
