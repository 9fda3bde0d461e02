#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "fusejit/export.hpp"
#include "fusejit/source.hpp"

namespace fusejit {

struct ManifestItem;

/// The kernels that a workload needs: built-in ops with their parameters, and users' own kernels.
/// An op covers every batch size, sequence length, stride and alignment.
class FUSEJIT_API Manifest {
 public:
  /// Reads a manifest file, or the manifest that a bundle carries.
  static Manifest from_file(const std::filesystem::path& path);

  /// Paths in `text` are relative to the working directory.
  static Manifest from_json(std::string_view text);

  /// With the sources of users' kernels inside, so that it stands alone.
  std::string to_json() const;

  /// Adds an op as `fusejit warm --op` takes it: "rms_norm hidden=4096,8192 dtype=bf16 eps=1e-5".
  /// Lists give every combination.
  Manifest& add_op(std::string_view text);

  /// Adds a user's kernel, with the arguments of Engine::kernel(). Its headers are read now.
  Manifest& add_kernel(const Source& source, std::string_view entry, const Params& params = {},
                       const KernelOptions& options = {});

  /// Adds an architecture to build for, such as "sm_90".
  Manifest& add_arch(std::string_view arch);

  /// Adds all that `other` holds.
  Manifest& add(const Manifest& other);

  /// The number of distinct ops and kernels.
  std::size_t size() const { return items_.size(); }

 private:
  friend struct ManifestAccess;

  std::map<std::string, std::shared_ptr<const ManifestItem>> items_;
  std::set<int> archs_;
};

}  // namespace fusejit
