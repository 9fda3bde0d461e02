#include "cli/bundle_contents.hpp"

#include <set>

#include "cli/output.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace fusejit::cli {

BundleContents::BundleContents(const Bundle& bundle) : kernel_count(bundle.size()) {
  std::set<std::string> names;
  for (std::size_t i = 0; i < bundle.size(); ++i) {
    try {
      if (const Key key = bundle.key(bundle.row(i)); key.is_extension()) {
        names.emplace(key["name"]);
        --kernel_count;
      }
    } catch (const Error& error) {
      log::debug("{}", error.what());
    }
  }
  extensions.assign(names.begin(), names.end());
}

std::string BundleContents::describe(const std::string& archs) const {
  std::string kernels = counted(kernel_count, "kernel") + (archs.empty() ? "" : " for " + archs);
  if (extensions.empty()) return kernels;
  return formatted("{}the host code of {} ({})", kernel_count > 0 ? kernels + " and " : "",
                   counted(extensions.size(), "extension"), join(extensions, ", "));
}

}  // namespace fusejit::cli
