/// The one table of Config's fields, from which variables, `doctor` and Python know them.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "fusejit/config.hpp"

namespace fusejit {

struct Setting {
  template <class... Types>
  using FieldOf = std::variant<Types Config::*...>;

  /// Sets the field from text as people write it, or throws.
  void parse(Config& config, const std::string& text) const;

  /// The field as text, with no password or secret in it. Empty if it is not set.
  std::string show(const Config& config) const;

  const char* name;
  const char* variable;
  FieldOf<bool, std::uint64_t, std::chrono::milliseconds, CompileMode, std::string,
          std::filesystem::path, std::vector<std::filesystem::path>>
      field;
};

std::span<const Setting> all_settings();

/// Throws for a size that is neither 0 nor enough for a few kernels. It would empty the cache, and
/// more likely lacks its unit.
void check_cache_size(std::uint64_t bytes);

/// `path` with the home folder in place of a leading ~.
std::filesystem::path with_home(const std::filesystem::path& path);

/// `config` with the default cache folder filled in, and paths that a later chdir cannot change.
/// The folder stays empty if there is no home: a shared temporary folder would let other users
/// supply code. Throws for a path or a size that cannot be meant.
Config settled(Config config);

}  // namespace fusejit
