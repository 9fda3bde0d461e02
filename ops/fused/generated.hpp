/// The kernels of an op that a graph defines.
#pragma once

#include "fusion/schedule.hpp"
#include "ops/core/launcher.hpp"

namespace fusejit {

/// A graph, its kernels, and where a call has its tensors. Their leading dimensions broadcast. A
/// table has one more dimension, before its last.
struct ScheduledGraph {
  /// `outputs` has a place among the op's tensors for each output, as `inputs` has for each input.
  ScheduledGraph(fusion::Graph its, std::vector<int> inputs, const std::vector<int>& outputs);

  /// Architectures that share cubins get the same.
  const fusion::Schedule& schedule_for(Arch arch) const {
    return has_large_shared_memory(arch) ? schedules.front() : schedules.back();
  }

  /// How many of a tensor's dimensions are not leading ones.
  std::size_t row_rank(fusion::Slot slot) const { return (tables & set_of(slot)) != 0 ? 2 : 1; }

  /// The workspace that lets a call fill any GPU.
  std::size_t workspace(const Call& call) const;

  fusion::Graph graph;
  std::vector<fusion::Schedule> schedules;  ///< With clusters; then without, if that differs.
  std::vector<int> places;                  ///< By slot.
  bool has_products;
  Set tables = 0;
  bool sums_in_order = false;  ///< So that no layout changes their bits. Some are then slower.
};

/// An op may have several forms, such as with and without a tensor, and a graph for each.
class GeneratedKernels {
 public:
  using Definition = std::function<const ScheduledGraph&(const Spec&, int form)>;

  /// No schedule may have over `most_kernels`. Each has a variant for any layout, one for aligned
  /// tensors, and with products a third.
  GeneratedKernels(Definition definition, int forms, std::size_t most_kernels, int variants = 2);
  GeneratedKernels(const GeneratedKernels&) = delete;

  std::vector<const OpKernel*> all() const;

  /// A kernel that sums over rows gets no more blocks than `workspace_bytes` have room for.
  void launch(const Call& call, const Launcher& launcher, int form = 0,
              std::size_t workspace_bytes = SIZE_MAX) const;

  static constexpr int sums_threads = 256;

 private:
  Definition definition_;
  std::vector<std::vector<OpKernel>> kernels_;  ///< For each form, in the order of their launches.
  OpKernel sums_kernel_;
};

}  // namespace fusejit
