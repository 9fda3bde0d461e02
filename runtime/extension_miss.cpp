#include "runtime/extension_miss.hpp"

#include <algorithm>

#include "runtime/bundled_extensions.hpp"
#include "runtime/miss_report.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

/// A stored extension that has the wanted one's name.
struct Namesake {
  Namesake(const Key& wanted, Key stored, std::string bundle = "", bool is_withheld = false)
      : key(std::move(stored)),
        bundle(std::move(bundle)),
        is_withheld(is_withheld),
        causes(differences(without_installed_headers(wanted), without_installed_headers(key))) {}

  Key key;
  std::string bundle;  ///< Empty for the disk cache.
  bool is_withheld;    ///< Its bundle was not named.
  std::vector<Difference> causes;
};

std::vector<Namesake> namesakes_in(const BundleSet& bundles, const Key& wanted) {
  std::vector<Namesake> namesakes;
  for (auto& [key, bundle, origin] : bundles.extensions()) {
    if (key["name"] == wanted["name"])
      namesakes.emplace_back(wanted, std::move(key), bundle, origin != BundleSet::Origin::named);
  }
  return namesakes;
}

/// Why one that has the right sources and settings was passed over.
std::string why_unfit(EngineState& engine, const Namesake& nearest, const std::string& build) {
  const Tier tier = nearest.bundle.empty() ? Tier::disk : Tier::bundles;
  const std::vector<Entry> builds =
      engine.fetcher.stores().within({tier, tier}).front().store.find(nearest.key);
  if (builds.empty()) return "its entry is damaged";
  const auto is_own = [&](const Entry& entry) { return entry.binary.compiler.build == build; };
  if (engine.config.exact_compiler && std::ranges::none_of(builds, is_own))
    return "other compilers built it, and FUSEJIT_EXACT_COMPILER asks for this machine's";
  return "it was built with other installed headers or libraries than this machine has";
}

std::string describe_namesakes(EngineState& engine, const std::vector<Namesake>& namesakes,
                               const std::string& build) {
  // Of those that are as near, the one in a named bundle, and then the one in any bundle.
  const Namesake& nearest = *std::ranges::min_element(namesakes, {}, [](const Namesake& each) {
    return std::tuple(each.causes.size(), each.bundle.empty(), each.is_withheld);
  });
  std::string text =
      formatted("\n  The nearest available is {} in {}", hex(nearest.key.id()).substr(0, 12),
                nearest.bundle.empty() ? "the cache" : nearest.bundle);
  if (!nearest.causes.empty()) {
    text += ", which differs in:";
  } else if (!nearest.is_withheld) {
    text += ", but " + why_unfit(engine, nearest, build);
  }
  for (const auto& [label, needed, held] : nearest.causes) {
    text += formatted("\n    {}: needs {}, has {}",
                      label == "arch" ? "arch (TORCH_CUDA_ARCH_LIST, or else the GPUs')" : label,
                      abridged(needed), abridged(held));
  }
  if (nearest.is_withheld) {
    text +=
        "\n  That bundle was only found in a folder, and host code is loaded only from one that is "
        "named. If you trust it, put the file's own path in FUSEJIT_BUNDLES";
  }
  if (!nearest.bundle.empty() && !(nearest.is_withheld && nearest.causes.empty())) {
    text += formatted(
        "\n  To add this one, run once with FUSEJIT_RECORD=recorded.json where it can be built, "
        "then: fusejit pack {0} recorded.json -o {0}",
        shell_word(nearest.bundle));
  }
  return text;
}

}  // namespace

std::string describe_extension_miss(EngineState& engine, const Key& key, const std::string& build) {
  const Stores& stores = engine.fetcher.stores();
  std::vector<Namesake> namesakes = namesakes_in(stores.bundles(), key);
  std::vector<Key> recent = stores.recent_keys();
  std::ranges::reverse(recent);
  for (Key& stored : recent) {
    if (stored.is_extension() && stored["name"] == key["name"])
      namesakes.emplace_back(key, std::move(stored));
  }
  std::string text = namesakes.empty()
                         ? "\n  No bundle has an extension of that name, and nor has the disk cache"
                         : describe_namesakes(engine, namesakes, build);
  return text + describe_unread(stores);
}

std::string describe_bundles_miss(EngineState& engine, const Key& key, const std::string& build) {
  std::vector<Namesake> namesakes = namesakes_in(engine.fetcher.stores().bundles(), key);
  std::erase_if(namesakes,
                [](const Namesake& each) { return each.is_withheld && !each.causes.empty(); });
  return namesakes.empty() ? "" : describe_namesakes(engine, namesakes, build);
}

}  // namespace fusejit
