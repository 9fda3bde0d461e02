/// The table of kernels that `cache ls` and `bundle ls` print.
#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include "cache/entry.hpp"
#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "support/arch.hpp"

namespace fusejit::cli {

/// What is shown of an entry. It leaves out the cubin and the sources, so that many fit in memory.
struct Listed {
  Listed(const Entry& entry, std::uint64_t bytes,
         std::optional<std::chrono::system_clock::time_point> last_use = {});

  Json to_json() const;

  Key key;
  CompilerId compiler;
  Resources resources;
  std::uint64_t bytes;
  std::optional<std::chrono::system_clock::time_point> last_use;
};

/// Enough of an id to tell it from any other.
std::string short_id(const Digest& id);

/// Whether `key` is for one of `archs`. An empty list takes all.
bool is_for(const Key& key, const std::vector<Arch>& archs);

/// Filters, sorts and prints. In JSON, the members of `more` follow.
void print_listing(std::vector<Listed> kernels, const ListOptions& options,
                   const Json& more = Json::object());

}  // namespace fusejit::cli
