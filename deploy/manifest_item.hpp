/// The inside of a Manifest.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cache/bundle.hpp"
#include "deploy/manifest_editor.hpp"
#include "fusejit/manifest.hpp"
#include "ops/core/op.hpp"

namespace fusejit {

/// One op with a value for each parameter, or one user's kernel.
struct ManifestItem {
  const Op* op = nullptr;  ///< Null for a user's kernel.
  Program program;         ///< For an op, it has no source and no variant.
};

/// An extension that a run loaded. It is only named: its code must come from a store.
struct ManifestExtension {
  Key key;                          ///< Just the name, if there is a problem.
  std::string problem = {};         ///< Why no store can hold it, if none can.
  std::set<fs::path> bundles = {};  ///< Those whose manifests it was read from.
};

struct ManifestAccess {
  static constexpr std::size_t max_items = 100'000;

  static const auto& items(const Manifest& manifest) { return manifest.items_; }
  static const auto& extensions(const Manifest& manifest) { return manifest.extensions_; }
  static std::vector<Arch> archs(const Manifest& manifest);
  static Manifest without_archs(Manifest manifest) {
    manifest.archs_.clear();
    return manifest;
  }

  /// Adds the op or kernel that `program` is a variant of.
  static void add(Manifest& manifest, Program program);
  static void add(Manifest& manifest, ManifestExtension extension);
  static void add(Manifest& manifest, Arch arch) { manifest.archs_.insert(arch.number); }
};

/// The same for every variant of an op, and for every architecture. Manifests are sorted by it.
std::string identity_of(const Program& program);

inline constexpr std::size_t max_manifest_bytes = 64 << 20;

/// A manifest, with what adding to its file needs to know.
struct ManifestContents {
  Manifest manifest;
  int version = 1;
  std::size_t combinations = 0;  ///< As they count against the limit: with repeats.

  /// For each kernel that is read from files, by sources_of(): a JSON object that names them.
  std::map<std::string, std::string> references;
  std::map<fs::path, fs::file_time_type> files;  ///< Those files, and when they last changed.
};

/// The same for users' kernels whose source and headers are the same.
std::string sources_of(const Program& program);

/// `item` as an element of "ops" or "kernels". It refers to files if `contents` does for its
/// source.
ManifestElement element_of(const ManifestItem& item, const ManifestContents& contents);
ManifestElement element_of(const ManifestExtension& extension);
ManifestElement element_of(Arch arch);

/// A manifest file's bytes, and what they hold.
std::pair<std::string, ManifestContents> read_manifest(const fs::path& path);

/// `name` stands for the file in errors, and paths in it are relative to `folder`.
ManifestContents parse_contents(std::string bytes, const std::string& name, const fs::path& folder);
Manifest parse_manifest(std::string bytes, const std::string& name, const fs::path& folder);
Manifest manifest_of(const Bundle& bundle);

/// A parameter and the values that it takes.
struct Choices {
  std::string name;
  std::vector<Value> values;
};

/// How many combinations `choices` give. Throws if there are more than a manifest may hold.
std::size_t count_combinations(const std::vector<Choices>& choices);

void for_each_combination(const std::vector<Choices>& choices,
                          const std::function<void(const Params&)>& visit);

/// Adds `op` with every combination of `choices`.
void add_combinations(Manifest& manifest, const Op& op, const std::vector<Choices>& choices);

}  // namespace fusejit
