/// What one kernel does to a row, before it is known how many threads share that.
#pragma once

#include <variant>

#include "fusion/graph.hpp"
#include "fusion/terms.hpp"

namespace fusejit::fusion {

/// A tensor of a call. A graph's inputs come first, then its outputs, then any reductions that one
/// kernel leaves in the workspace for another.
using Slot = int;

struct Body {
  /// A pass over `packs` packs. Values of one width share a loop, and so their loads.
  struct Loop {
    std::int64_t packs;
    int pack;
    std::vector<int> weights = {};  ///< In an epilogue, the tensors whose products it finishes.
  };

  struct Tensor {
    Slot slot;
    DType dtype;
    bool is_written;
    int alignment = 1;  ///< In elements, for its widest access.
  };

  /// Adjacent elements, which a thread reads at once and may keep.
  struct Load {
    int row, column;  ///< Terms.
    int loop, count;
    DType dtype;
    bool is_broadcast;
  };

  struct Reduction {
    std::string accumulator;
    int stage;
  };

  /// Where the values of a loop go.
  struct Sink {
    enum class Kind : std::uint8_t { store, sum_over_rows, reduce };

    Kind kind;
    int loop, stage, value;
    int target;       ///< The term of a row to store to, or a number among tensors or reductions.
    int column = -1;  ///< The term of the pack's first.
    DType dtype = {};
    std::int64_t pitch = 0;  ///< Of a row of partial sums.
  };

  bool has(Sink::Kind kind) const;
  int last_stage() const;

  /// The loads that the sinks which are `chosen` need.
  std::vector<int> loads_for(const std::function<bool(const Sink&)>& chosen) const;

  /// Whether each thread reads only what it will itself overwrite, and before it does. The
  /// `held` loads are not made again in later stages.
  bool can_overwrite(Slot input, Slot output, const std::vector<int>& held) const;

  /// The kernel works on each of this many equal parts of a row by itself.
  std::int64_t groups = 1;
  int factor = -1;  ///< In an epilogue, the tensor that its weights are multiplied by.
  std::int64_t factor_width = 0;
  int function_registers = 0;  ///< About what functions such as exp of each element take.
  Terms terms;
  std::vector<Loop> loops;
  std::vector<Tensor> tensors;
  std::vector<Load> loads;
  std::vector<Reduction> reductions;
  std::vector<Sink> sinks;
};

struct Target {
  Output output;
  Slot slot;
};

/// The reductions and products that earlier kernels have left in the workspace.
using Stored = std::map<const Node*, Slot>;

/// Gives the kernel that writes `targets`; or else a reduction that it needs in a thread that takes
/// no part in it, and so an earlier kernel must store.
std::variant<Body, NodePtr> lower(const std::vector<Target>& targets, std::int64_t groups,
                                  const Stored& stored);

/// Targets of one width, and the one or two products that they are elementwise functions of.
struct Segment {
  std::vector<Target> targets;
  std::vector<NodePtr> products;
};

/// Likewise for the end of a kernel that multiplies the row in `factor`. There a thread has one
/// column of one segment, which is one of the Body's loops.
std::variant<Body, NodePtr> lower_epilogue(const std::vector<Segment>& segments, Slot factor,
                                           const Stored& stored);

/// As a kernel spells it.
std::string device_type(DType dtype);

}  // namespace fusejit::fusion
