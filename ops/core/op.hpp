/// What an op is, and the registry of them. Checks, bindings, manifests and the tests that hold for
/// every op all follow from this one description.
#pragma once

#include <functional>

#include "fusejit/tensor.hpp"
#include "jit/program.hpp"
#include "ops/core/signature.hpp"

namespace fusejit {

class Call;
class DeviceScope;
class Engine;
class Launcher;
class Operand;
class Spec;
struct Config;

/// One of an op's kernels. A call chooses among its variants by what is not baked in, such as the
/// batch and the alignment.
struct OpKernel {
  std::function<Program(const Spec&, int variant, Arch)> plan;
  int variants = 1;

  /// Whether any call can launch it. Architectures that share cubins must get the same answer.
  std::function<bool(const Spec&, Arch)> is_used = {};

  /// 90 to use sm_90a's instructions, and so run on nothing else. 0 for a portable kernel.
  int only_on = 0;

  bool runs_on(Arch arch) const { return only_on == 0 || only_on == arch.number; }
};

struct Op {
  std::string name, summary;
  Signature signature;

  /// The rules between parameters. It throws, or resets those that make no difference.
  std::function<void(Spec&)> settle = {};

  /// The rules between the inputs' shapes that the signature cannot state. It runs on every call,
  /// but what it sets is remembered, and so must not depend on addresses.
  std::function<void(Call&)> check = {};

  std::vector<const OpKernel*> kernels;
  bool loads_together = false;  ///< Whether its first call builds them all, side by side.

  /// Launches kernels, for a checked call that has something to write.
  std::function<void(const Call&, const Launcher&)> run;
  std::function<std::size_t(const Call&)> workspace = {};
  bool may_lack_workspace = false;  ///< Whether it only makes the op faster.

  /// For an output that is `like` no input, by its place: sets what the signature leaves open,
  /// which is a type that it does not give, or a shape with `*`. The inputs' shapes have been
  /// checked.
  std::function<void(const Call&, std::size_t, Tensor&)> complete_output = {};

  /// Whether a caller that can allocate should first copy an input to its natural layout.
  std::function<bool(const Call&, const Operand&)> wants_copy = {};

  /// What preloading does besides loading the kernels.
  std::function<void(const DeviceScope&, const Config&)> prepare = {};

  /// For a collective: the Engine and device of its group. Even its empty calls run.
  std::function<std::pair<const Engine*, int>(const Call&)> group = {};

  /// The op that computes its gradients. That one's arguments are found by name: `dy` and
  /// `d<output>` are the outputs' gradients, `<input>_grad` is whether an input needs one, and the
  /// rest are saved from the call. Its outputs are named `d<input>`.
  std::string gradient = {};

  bool takes_out = false;  ///< Whether Python's callers may give the outputs.

  /// Parameters that between them reach every branch of its templates, as `warm --op` takes them.
  /// The tests compile these for every architecture.
  std::vector<std::string> samples;

  /// For a fused function: its graph's text, by which manifests know it.
  std::string graph = {};

  /// For an op that is made of fused functions, and so has no kernels of its own: the graphs that
  /// its calls can need. Without a `run` it is only a name for those.
  std::function<std::vector<std::string>(const Spec&)> graphs = {};

  /// Throws for an unknown name, with the likely intended one.
  const Variable& param(std::string_view wanted) const;
};

/// Any thread may add one at any time, under a name that is free. It stays for good.
const Op& add_op(Op op);

/// Those that a manifest can name, in the order of their names. Fused functions have none.
std::vector<const Op*> named_ops();

/// Those of them that have kernels of their own.
std::vector<const Op*> all_ops();

bool has_op(std::string_view name);

/// Throws for an unknown name, with the likely intended one.
const Op& find_op(std::string_view name);

}  // namespace fusejit
