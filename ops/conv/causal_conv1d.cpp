// causal_conv1d and its gradients.
#include "ops/conv/conv.hpp"
#include "ops/core/partial_sums.hpp"

namespace fusejit {
namespace {

constexpr const char* forward_name = "causal_conv1d";
constexpr const char* backward_name = "causal_conv1d_backward";

constexpr int warp = 32, warps = 4;

/// What the lanes of a warp take.
enum class Lanes : std::uint8_t { runs, packs_of_channels, channels };

struct ConvSpec : FilterSpec {
  const char* name() const { return backward ? backward_name : forward_name; }
  Params params() const { return FilterSpec::params({"seq_idx", seq_idx}); }

  bool seq_idx;
  bool backward;
  Lanes lanes = Lanes::runs;
};

/// The constants that conv.cuh reads from a Spec.
struct Patches {
  explicit Patches(const ConvSpec& spec) : along_time(spec.lanes == Lanes::runs) {
    // The registers that a thread's patches need grow with each of these.
    const bool is_light = spec.width <= 4 && spec.dtype != DType::fp32 && !spec.seq_idx;
    if (spec.lanes == Lanes::packs_of_channels) channels = is_light && spec.backward ? 4 : 2;
    if (along_time) {
      steps = spec.backward && is_light ? 16 : 8;
      runs = spec.backward ? 1 : is_light ? 4 : 2;
      resident_blocks = !is_light ? 4 : spec.backward ? 7 : 8;
    } else {
      steps = spec.backward ? 8 : 16;
      resident_blocks = spec.backward ? (is_light ? 4 : 2) : (is_light ? 5 : 3);
    }
  }

  int block_channels() const { return along_time ? warps : warp * channels; }
  int workers() const { return along_time ? warp : warps; }  ///< Of a channel, in a block.

  bool along_time;
  int channels = 1, steps, runs = 1, resident_blocks;
};

Program plan(const ConvSpec& spec, Arch /*arch*/) {
  const Patches patches(spec);
  return builtin_program(spec.name(), std::string("conv/") + spec.name(), spec.name(),
                         spec.params(),
                         {{"backward", spec.backward},
                          {"along_time", patches.along_time},
                          {"channels", patches.channels},
                          {"steps", patches.steps},
                          {"runs", patches.runs},
                          {"warps", warps},
                          {"resident_blocks", patches.resident_blocks}});
}

Program plan_sums(const ConvSpec& spec, Arch /*arch*/) {
  return PartialSummer::program(backward_name, spec.params());
}

template <bool backward>
std::vector<Program> variants(const Params& params, Arch arch) {
  ConvSpec spec{FilterSpec::from(backward ? backward_name : forward_name, params),
                get<bool>(params, "seq_idx"), backward};
  std::vector<Program> programs;
  if (backward) programs.push_back(plan_sums(spec, arch));
  for (const Lanes lanes : {Lanes::runs, Lanes::packs_of_channels, Lanes::channels}) {
    spec.lanes = lanes;
    programs.push_back(plan(spec, arch));
  }
  return programs;
}

constexpr auto parameters =
    filter_parameters({"seq_idx", OpParam::Type::boolean, "false", "whether there is a seq_idx"});

constexpr std::array<std::string_view, 3> samples{
    "width=4 dtype=bf16 activation=silu",
    "width=8 dtype=fp32 activation=silu seq_idx=true",
    "width=3 dtype=fp16 weight_dtype=fp32",
};

/// The most slabs of partial sums. Few channels need many, to fill the GPU.
std::int64_t most_slabs(std::int64_t batch, std::int64_t channels, std::int64_t length) {
  const std::int64_t to_fill = std::clamp<std::int64_t>(divide_up(1 << 18, channels), 1, 512);
  return std::min(to_fill, divide_up(batch * (length + 16), 64));
}

/// The checked inputs of a call, and the kernel's arguments.
class ConvCall {
 public:
  ConvCall(bool backward, const CausalConv1dInputs& inputs, const CausalConv1dOptions& options)
      : op(backward ? backward_name : forward_name),
        x(op, "x", inputs.x),
        weight(op, "weight", inputs.weight),
        bias(op, "bias", inputs.bias),
        seq_idx(op, "seq_idx", inputs.seq_idx, Operand::Indices{}),
        initial_states(op, "initial_states", inputs.initial_states),
        spec{check_filter(options), seq_idx.present(), backward} {
    seq_idx.expect_shape({batch(), length()});
    expect_states(initial_states);
  }

  std::int64_t batch() const { return x.shape()[0]; }
  std::int64_t channels() const { return x.shape()[1]; }
  std::int64_t length() const { return x.shape()[2]; }

  void expect_states(const Operand& states) const {
    if (states.present() && seq_idx.present())
      reject("{}: seq_idx and {} cannot be used together", op, states.name());
    states.expect_like(x.dtype(), {batch(), channels(), spec.width - 1});
  }

  /// Checks the outputs against the inputs, and gives the device.
  template <class... Others>
  int check_outputs(Operands outputs, const Others&... others) const {
    expect_separate(outputs, {&x, &weight, &bias, &seq_idx, &initial_states});
    return Operand::common_device(x, weight, bias, seq_idx, initial_states, others...);
  }

  /// Picks the kernel for x and the other tensors of its shape, the output first.
  template <class... Others>
  ConvArgs arrange(const Operand& final_states, bool reaches_back, const Operand& out,
                   const Others&... others) {
    spec.lanes = Lanes::packs_of_channels;
    const int pack = Patches(spec).channels;
    if (length() > 1 && (channels() == 1 || std::abs(x.stride(2)) < std::abs(x.stride(1)))) {
      spec.lanes = Lanes::runs;
    } else if (channels() % pack != 0 || !has_aligned_lines(x, 1, pack) ||
               !has_aligned_lines(out, 1, pack) || !(has_aligned_lines(others, 1, pack) && ...)) {
      spec.lanes = Lanes::channels;
    }

    const Patches patches(spec);
    const int lead = reaches_back ? patches.steps : 0;
    const bool is_skewed = patches.along_time && !has_aligned_lines(out, 2, 8);
    const std::int64_t row_runs =
        std::max<std::int64_t>(divide_up(lead + length() + (is_skewed ? 7 : 0), patches.steps), 1);
    if (batch() * row_runs > INT32_MAX)
      reject("{}: x has shape {}; batch * length must be under 2^33", op, to_text(x.shape()));
    return {view_of(x),
            view_of(weight),
            view_of(bias),
            with_dimension(view_of(seq_idx), 1),
            view_of(initial_states),
            view_of(out),
            view_of(final_states),
            static_cast<int>(channels()),
            static_cast<int>(length()),
            lead,
            divisor(row_runs),
            static_cast<unsigned>(batch() * row_runs),
            static_cast<unsigned>(patches.runs * patches.workers()),
            divisor(divide_up(channels(), patches.block_channels()))};
  }

  template <class Args>
  void launch(const OpLauncher& launcher, const Args& args) const {
    const std::int64_t blocks = divide_up(args.runs, args.block_runs) * args.channel_blocks.value;
    launcher.launch(plan, spec, {blocks, {warp, warps}}, args);
  }

  const char* op;
  Operand x, weight, bias, seq_idx, initial_states;
  ConvSpec spec;

 private:
  FilterSpec check_filter(const CausalConv1dOptions& options) const {
    expect_rank(op, "x", x.shape(), 3, 3, "[batch, channels, length]");
    return FilterSpec::of(op, x, weight, bias, options);
  }
};

}  // namespace

extern constexpr Op causal_conv1d_op{forward_name, "a short causal filter for each channel",
                                     parameters, variants<false>, samples};

extern constexpr Op causal_conv1d_backward_op{
    backward_name, "the gradients of causal_conv1d's inputs", parameters, variants<true>, samples};

void causal_conv1d(const Engine& engine, Stream stream, const CausalConv1dOutputs& outputs,
                   const CausalConv1dInputs& inputs, const CausalConv1dOptions& options) {
  ConvCall call(false, inputs, options);
  const Operand out(call.op, "out", outputs.out);
  const Operand final_states(call.op, "final_states", outputs.final_states);
  out.expect_like(inputs.x.dtype, inputs.x.shape);
  call.expect_states(final_states);
  const int device = call.check_outputs({&out, &final_states}, out, final_states);
  if (out.empty() && final_states.empty()) return;
  const ConvArgs args = call.arrange(final_states, false, out);
  call.launch(OpLauncher(engine, stream, device), args);
}

std::size_t causal_conv1d_backward_workspace(const CausalConv1dInputs& inputs) {
  const Dims &x = inputs.x.shape, &weight = inputs.weight.shape;
  expect_rank(backward_name, "x", x, 3, 3, "[batch, channels, length]");
  expect_rank(backward_name, "weight", weight, 2, 2, "[channels, width]");
  if (x[1] == 0) return 0;
  return static_cast<std::size_t>(most_slabs(x[0], x[1], x[2]) * x[1] * (weight[1] + 1)) *
         sizeof(float);
}

void causal_conv1d_backward(const Engine& engine, Stream stream,
                            const CausalConv1dGradients& gradients, const ConstTensor& dy,
                            const std::optional<ConstTensor>& dfinal_states,
                            const CausalConv1dInputs& inputs, Workspace workspace,
                            const CausalConv1dOptions& options) {
  ConvCall call(true, inputs, options);
  const char* op = call.op;
  const Operand upstream(op, "dy", dy), dfinal(op, "dfinal_states", dfinal_states);
  const Operand dx(op, "dx", gradients.dx), dweight(op, "dweight", gradients.dweight);
  const Operand dbias(op, "dbias", gradients.dbias);
  const Operand dinitial(op, "dinitial_states", gradients.dinitial_states);
  const bool sums = dweight.present() || dbias.present();
  const Operand scratch(op, workspace, sums ? causal_conv1d_backward_workspace(inputs) : 0);
  upstream.expect_like(inputs.x.dtype, inputs.x.shape);
  call.expect_states(dfinal);
  expect_gradient_of(op, dx, call.x);
  expect_gradient_of(op, dweight, call.weight);
  expect_gradient_of(op, dbias, call.bias);
  expect_gradient_of(op, dinitial, call.initial_states);
  const Operands outputs{&dx, &dweight, &dbias, &dinitial, &scratch};
  expect_separate(outputs, {&upstream, &dfinal});
  const int device = call.check_outputs(outputs, upstream, dfinal, dx, dweight, dbias, dinitial);
  const std::int64_t channels = call.channels(), width = call.spec.width;
  if (channels == 0) return;

  const OpLauncher launcher(engine, stream, device);
  auto* partials = static_cast<float*>(sums ? workspace.data : nullptr);
  std::int64_t slabs = 0;
  if (call.batch() > 0) {
    ConvBackwardArgs args{call.arrange(dfinal, dinitial.present(), dx, upstream), view_of(upstream),
                          view_of(dinitial), partials};
    const Patches patches(call.spec);
    const std::int64_t workers = patches.workers();
    // Blocks should be many, but each has sums to finish, which costs more across channels.
    const std::int64_t blocks = launcher.device().multiprocessors * (patches.along_time ? 28 : 7);
    const std::int64_t wanted = std::min(divide_up(blocks, args.channel_blocks.value),
                                         most_slabs(call.batch(), channels, call.length()));
    args.block_runs = static_cast<unsigned>(divide_up(args.runs, wanted * workers) * workers);
    slabs = divide_up(args.runs, args.block_runs);
    call.launch(launcher, args);
  }

  PartialSummer summer;
  const std::int64_t spacing = (width + 1) * channels;
  summer.add(with_channels_last(view_of(dweight)), {1, 1, width, channels},
             {partials, slabs, spacing});
  summer.add(with_channels_last(view_of(dbias)), {1, 1, 1, channels},
             {slabs > 0 ? partials + width * channels : nullptr, slabs, spacing});
  summer.launch(launcher, plan_sums, call.spec);
}

}  // namespace fusejit
