#pragma once

#include <compare>
#include <string>
#include <string_view>
#include <vector>

namespace fusejit {

/// A GPU architecture that cubins are built for.
struct Arch {
  int number = 0;         ///< 90 for sm_90.
  bool specific = false;  ///< sm_90a: extra instructions, for exactly this architecture.

  /// Reads "sm_90", "SM_90", "sm90", "90" or "9.0". Whether NVRTC supports it is checked later.
  /// "9.0a", "10.0f" and "9.0+PTX" name the same GPUs: each kernel says which instructions it
  /// needs, and no PTX is kept.
  static Arch parse(std::string_view text);

  /// Several, apart by commas, semicolons or spaces. A generation, such as "Ampere", stands for
  /// what it does in TORCH_CUDA_ARCH_LIST.
  static std::vector<Arch> parse_list(std::string_view text);

  std::string name() const;

  /// The architectures whose cubins run on a GPU of this one, best first, starting with itself.
  std::vector<Arch> runnable() const;

  auto operator<=>(const Arch&) const = default;
};

}  // namespace fusejit
