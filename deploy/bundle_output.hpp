#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fusejit/manifest.hpp"
#include "support/file.hpp"

namespace fusejit {

/// A turn at writing a bundle file. Whoever adds to a bundle takes the turn before reading it, and
/// so loses nobody else's addition.
class BundleOutput {
 public:
  /// Waits for other writers, by whichever path they name the file. Throws if it is a file that a
  /// bundle should not replace, or is in no folder.
  explicit BundleOutput(fs::path path);

  /// Replaces the file all at once, and returns the bundle's size.
  std::size_t write(std::vector<std::string> entries, const Manifest& manifest,
                    const std::string& writer) const;

 private:
  fs::path path_;
  std::optional<FileLock> turn_;
  std::string stamp_;  ///< Tells the file that was there from any that replaces it.
};

}  // namespace fusejit
