#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cache/bundle.hpp"
#include "cache/store.hpp"

namespace fusejit {

/// The bundles at `path`: the file itself, or a folder's .fjb files in order of name.
std::vector<fs::path> bundle_files(const fs::path& path);

/// The bundles that an Engine reads. It is never written to, so it gives no turns.
///
/// Extensions come only from those that the user named, and never from those found in a folder.
class BundleSet final : public Store {
 public:
  /// Opens them now, so that replacing a file later does not disturb this process.
  explicit BundleSet(const std::vector<fs::path>& paths);

  enum class Origin : char { named, found };

  void add(Bundle bundle, Origin origin = Origin::named);

  /// Hands the open files to the caller, for an Engine that will outlive its use. They close with
  /// the last copy of the result. From then on a lookup, or another call, opens their paths again.
  std::shared_ptr<void> hand_over();

  std::vector<Entry> find(const Key& key) const override;
  Receipt publish(const Entry& /*entry*/) const override { return {Publication::not_wanted}; }
  Turn await_turn(const Key& key, const Take& take) const override;

  bool holds(const Digest& id) const;

  std::vector<Bundle> all() const;

  /// The keys of all that can be read.
  std::vector<Key> keys() const;

  struct Extension {
    Key key;
    std::string bundle;
    Origin origin;
  };

  /// Those of all the bundles, also the ones that find() withholds. It reads only keys.
  std::vector<Extension> extensions() const;

  /// The first bundle that is a file, to which a missing kernel could be added.
  std::optional<std::string> first_file() const;

  /// Why some bundles could not be opened.
  const std::vector<std::string>& problems() const { return problems_; }

  /// For each bundle that another fusejit than `writer` packed, says so and how to rebuild it.
  std::vector<std::string> stale(const std::string& writer) const;

  /// Call on a miss. Warns of those, once each.
  void warn_if_stale(const std::string& writer) const;

 private:
  struct Member {
    Member(Bundle opened, Origin origin) : bundle(std::move(opened)), origin(origin) {}

    Bundle bundle;
    Origin origin;
    std::atomic<bool> warned_of_damage = false;
    std::atomic<bool> warned_of_age = false;
  };

  using Members = std::vector<std::shared_ptr<Member>>;

  struct Place {
    std::string path;
    Origin origin;
    std::weak_ptr<Member> member;
    bool warned = false;
  };

  Members members() const;

  mutable std::mutex mutex_;
  mutable std::vector<Place> places_;
  Members owned_;
  std::vector<std::string> problems_;
};

}  // namespace fusejit
