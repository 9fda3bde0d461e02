#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "fusejit/export.hpp"
#include "fusejit/source.hpp"

namespace fusejit {

struct ManifestExtension;
struct ManifestItem;

/// How a model will be run, for Manifest::from_model().
struct ModelOptions {
  std::optional<DType> dtype = {};  ///< By default the config's.
  int tensor_parallel = 1;          ///< The ranks that share each MLP.
  bool training = false;            ///< Add the backward passes.
};

/// What a workload needs: built-in ops with their parameters, users' own kernels, and the torch
/// extensions that a recording noted. An op covers every batch size, sequence length, stride and
/// alignment.
class FUSEJIT_API Manifest {
 public:
  /// Reads a manifest file, the manifest that a bundle carries, or a model as from_model() does.
  static Manifest from_file(const std::filesystem::path& path);

  /// The ops of a model, from its Hugging Face config.json or the folder that holds that.
  static Manifest from_model(const std::filesystem::path& path, const ModelOptions& options = {});

  /// Reads a manifest from text. Paths in it are relative to the working directory.
  static Manifest from_json(std::string_view text);

  /// The manifest as text, with the sources of users' kernels inside, so that it stands alone.
  std::string to_json() const;

  /// Adds an op as `fusejit warm --op` takes it: "rms_norm hidden=4096,8192 dtype=bf16 eps=1e-5".
  /// Lists give every combination.
  Manifest& add_op(std::string_view text);

  /// Adds a fused function, as Fused::graph() or Fused::backward_graph() gives it.
  Manifest& add_graph(std::string_view text);

  /// Adds a user's kernel, with the arguments of Engine::kernel(). Its headers are read now.
  Manifest& add_kernel(const Source& source, std::string_view entry, const Params& params = {},
                       const KernelOptions& options = {});

  /// Adds an architecture to build for, such as "sm_90".
  Manifest& add_arch(std::string_view arch);

  /// Adds all that `other` holds.
  Manifest& add(const Manifest& other);

  /// The number of distinct ops, kernels and extensions.
  std::size_t size() const { return items_.size() + extensions_.size(); }

 private:
  friend struct ManifestAccess;

  std::map<std::string, std::shared_ptr<const ManifestItem>> items_;
  std::set<int> archs_;
  std::map<std::string, std::shared_ptr<const ManifestExtension>> extensions_;
};

}  // namespace fusejit
