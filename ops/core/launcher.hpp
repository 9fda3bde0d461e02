#pragma once

#include "ops/core/call.hpp"
#include "runtime/engine_state.hpp"

namespace fusejit {

/// Whether a block can have over 200 KiB. Architectures that share cubins get the same answer.
constexpr bool has_large_shared_memory(Arch arch) {
  return arch.number / 10 == 9 || arch.number / 10 == 10;
}

struct Geometry {
  Dim3 grid, block;
  std::int64_t shared_bytes = 0;
  int cluster = 1;  ///< Blocks.
};

/// Holds the right context while an op launches its kernels. Mark the op's `run` [[gnu::flatten]],
/// so that its whole hot path is one run of code.
class Launcher {
 public:
  Launcher(const Spec& spec, const Engine& engine, Stream stream, int device)
      : spec_(spec),
        engine_(engine),
        state_(state_of(engine)),
        stream_(stream),
        scope_(stream, device) {}

  const Engine& engine() const { return engine_; }
  const Device& device() const { return scope_.device(); }
  const DeviceScope& scope() const { return scope_; }
  const Config& config() const { return state_.config; }
  Stream stream() const { return stream_; }
  bool can_run(const OpKernel& kernel) const { return kernel.runs_on(device().arch); }

  /// One hash, one lookup and one launch, which is a dependent one if that is allowed.
  template <class... Args>
  void launch(const OpKernel& kernel, auto index, const Geometry& geometry,
              const Args&... args) const {
    launch_with({&kernel, static_cast<int>(index)}, geometry, Argument::of(args)...);
  }

  /// The same for arguments whose types are known only at run time.
  void launch_with(Spec::Variant variant, const Geometry& geometry,
                   std::same_as<Argument> auto... args) const {
    const Function* function = state_.find(scope_, family_of(variant), spec_.key());
    // An op always passes the same types, so they are checked once.
    if (function == nullptr) [[unlikely]]
      function = &load(variant, std::array{args...});
    function->launch(scope_,
                     {.grid = geometry.grid,
                      .block = geometry.block,
                      .stream = stream_,
                      .shared_bytes = static_cast<std::size_t>(geometry.shared_bytes),
                      .cluster = geometry.cluster,
                      .dependent_launch = state_.config.dependent_launch},
                     std::array{args.address...}.data());
  }

  /// Loads a kernel that only other batches need, so that they will not compile.
  template <class Args>
  void prepare(const OpKernel& kernel, const Args& args) const {
    if (state_.find(scope_, family_of({&kernel, 0}), spec_.key()) == nullptr) [[unlikely]]
      load({&kernel, 0}, std::array{Argument::of(args)});
  }

 private:
  using Variant = Spec::Variant;

  /// An address has 48 bits. The index takes the next byte, and the Engine the last for the device.
  static std::uint64_t family_of(Variant variant) {
    return std::bit_cast<std::uintptr_t>(variant.kernel) ^ static_cast<std::uint64_t>(variant.index)
                                                               << 48;
  }

  [[gnu::cold, gnu::noinline]] const Function& load(Variant variant,
                                                    std::span<const Argument> arguments) const;

  const Spec& spec_;
  const Engine& engine_;
  EngineState& state_;
  Stream stream_;
  DeviceScope scope_;
};

}  // namespace fusejit
