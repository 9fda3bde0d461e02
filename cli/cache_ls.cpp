#include "cli/cache_access.hpp"
#include "cli/listing.hpp"

namespace fusejit::cli {

int cache_ls(const ListOptions& options) {
  std::vector<Listed> kernels;
  const auto damaged = read_all(open_cache(), [&](const StoredFile& file, const Entry& entry) {
    kernels.emplace_back(entry, file.bytes, file.last_use);
  });
  print_listing(std::move(kernels), options);
  if (!damaged.empty()) {
    print_note(formatted("left out {}; see fusejit cache verify",
                         counted(damaged.size(), "damaged file")));
  }
  return exit_success;
}

}  // namespace fusejit::cli
