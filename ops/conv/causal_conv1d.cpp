// causal_conv1d and its gradients.
#include "ops/conv/conv.hpp"
#include "ops/core/partial_sums.hpp"

namespace fusejit {
namespace {

constexpr int warp = 32, warps = 4;

/// The kernels' variants: what the lanes of a warp take.
enum class Lanes : std::uint8_t { runs, packs_of_channels, channels };

/// The constants that conv.cuh reads from a Spec.
struct Patches {
  Patches(const Spec& spec, Lanes lanes, bool backward)
      : lanes(lanes), along_time(lanes == Lanes::runs) {
    // The registers that a thread's patches need grow with each of these.
    const bool is_light =
        spec.size("width") <= 4 && spec.dtype() != DType::fp32 && !spec.flag("seq_idx");
    if (lanes == Lanes::packs_of_channels) channels = is_light && backward ? 4 : 2;
    if (along_time) {
      steps = backward && is_light ? 16 : 8;
      runs = backward ? 1 : is_light ? 4 : 2;
      resident_blocks = !is_light ? 4 : backward ? 7 : 8;
    } else {
      steps = backward ? 8 : 16;
      resident_blocks = backward ? (is_light ? 4 : 2) : (is_light ? 5 : 3);
    }
  }

  int block_channels() const { return along_time ? warps : warp * channels; }
  int workers() const { return along_time ? warp : warps; }  ///< Of a channel, in a block.

  Lanes lanes;
  bool along_time;
  int channels = 1, steps, runs = 1, resident_blocks;
};

template <bool backward>
Program plan(const Spec& spec, int lanes, Arch /*arch*/) {
  const Patches patches(spec, static_cast<Lanes>(lanes), backward);
  return spec.program("conv/" + spec.op().name, spec.op().name,
                      {{"backward", backward},
                       {"along_time", patches.along_time},
                       {"channels", patches.channels},
                       {"steps", patches.steps},
                       {"runs", patches.runs},
                       {"warps", warps},
                       {"resident_blocks", patches.resident_blocks}});
}

const OpKernel forward_kernel{plan<false>, 3}, backward_kernel{plan<true>, 3};

/// Picks the variant for x and the other tensors of its shape.
template <class... Others>
Patches patches_for(const Call& call, bool backward, const Others&... others) {
  const Operand& x = call["x"];
  const std::int64_t channels = x.shape()[1], length = x.shape()[2];
  if (length > 1 && (channels == 1 || std::abs(x.stride(2)) < std::abs(x.stride(1))))
    return {call, Lanes::runs, backward};
  const Patches packed(call, Lanes::packs_of_channels, backward);
  const bool fits = channels % packed.channels == 0 && x.has_aligned_lines(1, packed.channels) &&
                    (others.has_aligned_lines(1, packed.channels) && ...);
  return fits ? packed : Patches(call, Lanes::channels, backward);
}

ConvArgs arguments(const Call& call, const Patches& patches, const Operand& out,
                   const Operand& final_states, bool reaches_back) {
  const Dims& shape = out.shape();
  const int lead = reaches_back ? patches.steps : 0;
  const bool is_skewed = patches.along_time && !out.has_aligned_lines(2, 8);
  const std::int64_t row_runs =
      std::max<std::int64_t>(divide_up(lead + shape[2] + (is_skewed ? 7 : 0), patches.steps), 1);
  if (shape[0] * row_runs > INT32_MAX)
    reject("{}: x has shape {}; batch * length must be under 2^33", call.op().name, to_text(shape));
  return {view_of(call["x"]),
          view_of(call["weight"]),
          view_of(call["bias"]),
          with_dimension(view_of(call["seq_idx"]), 1),
          view_of(call["initial_states"]),
          view_of(out),
          view_of(final_states),
          static_cast<int>(shape[1]),
          static_cast<int>(shape[2]),
          lead,
          divisor(row_runs),
          static_cast<unsigned>(shape[0] * row_runs),
          static_cast<unsigned>(patches.runs * patches.workers()),
          divisor(divide_up(shape[1], patches.block_channels()))};
}

Geometry geometry_of(const ConvArgs& args) {
  return {divide_up(std::int64_t{args.runs}, args.block_runs) * args.channel_blocks.value,
          {warp, warps}};
}

[[gnu::flatten]] void run_forward(const Call& call, const Launcher& launcher) {
  const Patches patches = patches_for(call, false, call["out"]);
  const ConvArgs args = arguments(call, patches, call["out"], call["final_states"], false);
  launcher.launch(forward_kernel, patches.lanes, geometry_of(args), args);
}

/// The most blocks that leave partial sums for a channel. Few channels need many, to fill the GPU.
std::int64_t most_splits(const Call& call) {
  const std::int64_t to_fill = std::clamp(divide_up(1 << 18, call.size("channels")), 1, 512);
  return std::min(to_fill,
                  divide_up(call.size("batch") * (std::int64_t{call.size("length")} + 16), 64));
}

std::size_t partial_bytes(const Call& call) {
  const int channels = call.size("channels");
  return channels == 0 ? 0
                       : most_splits(call) * channels * (call.size("width") + 1) * sizeof(float);
}

bool has_sums(const Call& call) { return call["dweight"].present() || call["dbias"].present(); }

[[gnu::flatten]] void run_backward(const Call& call, const Launcher& launcher) {
  const Operand &dy = call["dy"], &dx = call["dx"], &dinitial = call["dinitial_states"];
  const std::int64_t channels = call.size("channels"), width = call.size("width");
  auto* partials = static_cast<float*>(has_sums(call) ? call.workspace() : nullptr);
  std::int64_t splits = 0;
  if (call.size("batch") > 0) {
    const Patches patches = patches_for(call, true, dx, dy);
    ConvBackwardArgs args{arguments(call, patches, dx, call["dfinal_states"], dinitial.present()),
                          view_of(dy), view_of(dinitial), partials};
    const std::int64_t workers = patches.workers();
    // Blocks should be many, but each has sums to finish, which costs more across channels.
    const std::int64_t blocks = launcher.device().multiprocessors * (patches.along_time ? 28 : 7);
    const std::int64_t wanted =
        std::min(divide_up(blocks, args.channel_blocks.value), most_splits(call));
    args.block_runs = static_cast<unsigned>(divide_up(args.runs, wanted * workers) * workers);
    splits = divide_up(std::int64_t{args.runs}, args.block_runs);
    launcher.launch(backward_kernel, patches.lanes, geometry_of(args), args);
  }

  PartialSummer summer;
  const std::int64_t spacing = (width + 1) * channels;
  summer.add_by_channel(call["dweight"], {partials, splits, spacing});
  summer.add_by_channel(call["dbias"],
                        {splits > 0 ? partials + width * channels : nullptr, splits, spacing});
  summer.launch(launcher);
}

/// The kernel reads dy in x's order. Against the grain, that takes longer than a copy.
bool is_against_the_grain(const Call& call, const Operand& input) {
  const Operand &x = call["x"], &dy = call["dy"];
  const std::size_t along = x.stride(1) == 1 && x.stride(2) != 1 ? 1 : 2;
  return &input == &dy && dy.stride(3 - along) == 1 && dy.stride(along) > 1;
}

template <bool backward>
void check(Call& call) {
  if (!call.flag("seq_idx")) return;
  if (backward ? call["dfinal_states"].present() : call.flag("return_final_states"))
    reject("seq_idx and {} cannot be used together", backward ? "dfinal_states" : "final_states");
  if (call["initial_states"].present())
    reject("seq_idx and initial_states cannot be used together");
}

const std::string inputs = R"(
    x: dtype[batch, channels, length]
    weight: weight_dtype[channels, width]
    bias?: weight_dtype[channels]
    seq_idx?: int32[batch, length]
    initial_states?: dtype[batch, channels, width - 1]
    activation: activation)";

const auto params = filter_params({"seq_idx", "false", "whether there is a seq_idx"});

const std::vector<std::string> samples{"width=4 dtype=bf16 activation=silu",
                                       "width=8 dtype=fp32 activation=silu seq_idx=true",
                                       "width=3 dtype=fp16 weight_dtype=fp32"};

const Op& forward = add_op({
    .name = "causal_conv1d",
    .summary = "a short causal filter for each channel",
    .signature = {inputs + R"(
        return_final_states: bool
        -> out: like x; same layout
        -> final_states?: dtype[batch, channels, width - 1]; if return_final_states)",
                  params},
    .check = check<false>,
    .kernels = {&forward_kernel},
    .run = run_forward,
    .gradient = "causal_conv1d_backward",
    .samples = samples,
});

const Op& backward = add_op({
    .name = "causal_conv1d_backward",
    .summary = "the gradients of causal_conv1d's inputs",
    .signature = {R"(
        dy: like x
        dfinal_states?: dtype[batch, channels, width - 1])" +
                      inputs + R"(
        -> dx: like x; same layout
        -> dweight?: like weight
        -> dbias?: like bias
        -> dinitial_states?: like initial_states)",
                  params},
    .check = check<true>,
    .kernels = {&backward_kernel, &PartialSummer::kernel},
    .run = run_backward,
    .workspace = [](const Call& call) { return has_sums(call) ? partial_bytes(call) : 0; },
    .wants_copy = is_against_the_grain,
    .samples = samples,
});

}  // namespace

void causal_conv1d(const Engine& engine, Stream stream, const CausalConv1dOutputs& outputs,
                   const CausalConv1dInputs& inputs, const CausalConv1dOptions& options) {
  const auto& [x, weight, bias, seq_idx, initial_states] = inputs;
  Call(forward, x, weight, bias, seq_idx, initial_states, options.activation, outputs.out,
       outputs.final_states)
      .run(engine, stream);
}

std::size_t causal_conv1d_backward_workspace(const CausalConv1dInputs& inputs) {
  const ConstTensor x{.shape = inputs.x.shape}, weight{.shape = inputs.weight.shape};
  return partial_bytes(Call::of_shapes(backward, std::nullopt, std::nullopt, x, weight));
}

void causal_conv1d_backward(const Engine& engine, Stream stream,
                            const CausalConv1dGradients& gradients, const ConstTensor& dy,
                            const std::optional<ConstTensor>& dfinal_states,
                            const CausalConv1dInputs& inputs, Workspace workspace,
                            const CausalConv1dOptions& options) {
  const auto& [x, weight, bias, seq_idx, initial_states] = inputs;
  Call(backward, dy, dfinal_states, x, weight, bias, seq_idx, initial_states, options.activation,
       gradients.dx, gradients.dweight, gradients.dbias, gradients.dinitial_states)
      .run(engine, stream, workspace);
}

}  // namespace fusejit
