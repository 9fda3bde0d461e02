#include "cache/bundle_set.hpp"

#include <algorithm>

#include "support/error.hpp"
#include "support/log.hpp"
#include "support/process.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

std::string describe_stale(const Bundle& bundle, const std::string& writer) {
  return formatted(
      "{} was packed by {}, and this is another version, {}, so its kernels may not match. To "
      "rebuild it: {}",
      bundle.name(), bundle.writer(), writer,
      bundle.is_file() ? formatted("fusejit pack {0} -o {0}", shell_word(bundle.name()))
                       : "run fusejit pack again, and rebuild the program");
}

}  // namespace

std::vector<fs::path> bundle_files(const fs::path& path) {
  if (!is_folder(path)) return {path};
  std::vector<fs::path> files;
  for (const std::string& name : list_folder(path)) {
    if (name.ends_with(".fjb") && !name.starts_with('.')) files.push_back(path / name);
  }
  return files;
}

BundleSet::BundleSet(const std::vector<fs::path>& paths) {
  for (const fs::path& path : paths) {
    const std::vector<fs::path> files = bundle_files(path);
    if (files.empty()) problems_.push_back(path.string() + " holds no .fjb file");
    for (const fs::path& file : files) {
      try {
        add(Bundle(file), file == path ? Origin::named : Origin::found);
      } catch (const Error& error) {
        problems_.emplace_back(error.what());
      }
    }
  }
  for (const std::string& problem : problems_) log::warn("ignoring a bundle: {}", problem);
}

void BundleSet::add(Bundle bundle, Origin origin) {
  const ForkBarrier barrier;
  const std::scoped_lock lock(mutex_);
  owned_.push_back(std::make_shared<Member>(std::move(bundle), origin));
  places_.push_back({owned_.back()->bundle.name(), origin, owned_.back()});
}

std::shared_ptr<void> BundleSet::hand_over() {
  const ForkBarrier barrier;
  auto all = std::make_shared<Members>(members());
  const std::scoped_lock lock(mutex_);
  std::erase_if(owned_, [](const auto& member) { return member->bundle.is_file(); });
  return all;
}

BundleSet::Members BundleSet::members() const {
  const ForkBarrier barrier;
  const std::scoped_lock lock(mutex_);
  Members all;
  for (Place& place : places_) {
    try {
      std::shared_ptr<Member> member = place.member.lock();
      if (member == nullptr)
        place.member = member = std::make_shared<Member>(Bundle(place.path), place.origin);
      all.push_back(std::move(member));
    } catch (const Error& error) {
      if (!std::exchange(place.warned, true)) log::warn("ignoring a bundle: {}", error.what());
    }
  }
  return all;
}

std::vector<Entry> BundleSet::find(const Key& key) const {
  std::vector<Entry> entries;
  for (const auto& member : members()) {
    if (key.is_extension() && member->origin != Origin::named) continue;
    for (const Bundle::Row& row : member->bundle.rows(key.id())) {
      try {
        entries.push_back(member->bundle.entry(row));
      } catch (const Error& error) {
        if (!member->warned_of_damage.exchange(true)) log::warn("ignoring {}", error.what());
      }
    }
  }
  return entries;
}

Store::Turn BundleSet::await_turn(const Key& key, const Take& take) const {
  take(find(key));
  return nullptr;
}

bool BundleSet::holds(const Digest& id) const {
  return std::ranges::any_of(members(),
                             [&](const auto& member) { return !member->bundle.rows(id).empty(); });
}

std::vector<Bundle> BundleSet::all() const {
  std::vector<Bundle> bundles;
  for (const auto& member : members()) bundles.push_back(member->bundle);
  return bundles;
}

std::vector<Key> BundleSet::keys() const {
  std::vector<Key> keys;
  for (const auto& member : members()) {
    for (std::size_t i = 0; i < member->bundle.size(); ++i) {
      try {
        keys.push_back(member->bundle.entry(member->bundle.row(i)).key);
      } catch (const Error& error) {
        log::debug("{}", error.what());
      }
    }
  }
  return keys;
}

std::vector<BundleSet::Extension> BundleSet::extensions() const {
  std::vector<Extension> extensions;
  for (const auto& member : members()) {
    const Bundle& bundle = member->bundle;
    for (std::size_t i = 0; i < bundle.size(); ++i) {
      if (i > 0 && bundle.row(i).id == bundle.row(i - 1).id) continue;
      try {
        if (Key key = bundle.key(bundle.row(i)); key.is_extension())
          extensions.push_back({std::move(key), bundle.name(), member->origin});
      } catch (const Error& error) {
        if (!member->warned_of_damage.exchange(true)) log::warn("ignoring {}", error.what());
      }
    }
  }
  return extensions;
}

std::optional<std::string> BundleSet::first_file() const {
  for (const auto& member : members()) {
    if (member->bundle.is_file()) return member->bundle.name();
  }
  return std::nullopt;
}

std::vector<std::string> BundleSet::stale(const std::string& writer) const {
  std::vector<std::string> notes;
  for (const auto& member : members()) {
    if (member->bundle.writer() != writer) notes.push_back(describe_stale(member->bundle, writer));
  }
  return notes;
}

void BundleSet::warn_if_stale(const std::string& writer) const {
  for (const auto& member : members()) {
    if (member->bundle.writer() != writer && !member->warned_of_age.exchange(true))
      log::warn("{}", describe_stale(member->bundle, writer));
  }
}

}  // namespace fusejit
