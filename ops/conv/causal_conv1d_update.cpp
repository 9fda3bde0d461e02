#include "ops/conv/conv.hpp"

namespace fusejit {
namespace {

constexpr const char* name = "causal_conv1d_update";

constexpr int most_threads = 256;

struct UpdateSpec : FilterSpec {
  UpdateSpec(const FilterSpec& filter, std::int64_t length)
      : FilterSpec(filter), state_length(static_cast<int>(length)) {
    if (length < width - 1 || length >= max_size) {
      reject("{}: the state's length is {}; with a width of {} it must be {} to {}", name, length,
             width, width - 1, max_size - 1);
    }
  }

  int state_length;
  bool plain = false;
  std::array<char, 3> padding = {};
};

Program plan(const UpdateSpec& spec, Arch /*arch*/) {
  return builtin_program(name, std::string("conv/") + name, name,
                         spec.params({"state_length", spec.state_length}),
                         {{"most_threads", most_threads}, {"plain", spec.plain}});
}

std::vector<Program> variants(const Params& params, Arch arch) {
  const UpdateSpec general(FilterSpec::from(name, params), get_size(name, params, "state_length"));
  UpdateSpec plain = general;
  plain.plain = true;
  return {plan(plain, arch), plan(general, arch)};
}

/// Whether the kernel can load the last elements of each line at once, up to eight of them.
bool loads_whole(const Operand& tensor) {
  const std::int64_t size = tensor.shape().back();
  const auto last = static_cast<unsigned>(std::min<std::int64_t>(size, 8));
  const int pack = std::has_single_bit(last) ? static_cast<int>(last) : 1;
  return size % pack == 0 && has_aligned_lines(tensor, tensor.shape().size() - 1, pack);
}

constexpr auto parameters = filter_parameters(
    {"state_length", OpParam::Type::integer, "width", "the last dimension of conv_state"});

constexpr std::array<std::string_view, 3> samples{
    "width=4 dtype=bf16 activation=silu",
    "width=8 dtype=fp32 state_length=100",
    "width=2 dtype=fp16 weight_dtype=fp32 state_length=1",
};

}  // namespace

extern constexpr Op causal_conv1d_update_op{
    name, "causal_conv1d of new samples, from a state that it updates", parameters, variants,
    samples};

[[gnu::flatten]] void causal_conv1d_update(const Engine& engine, Stream stream, const Tensor& out,
                                           const Tensor& conv_state,
                                           const CausalConv1dUpdateInputs& inputs,
                                           const CausalConv1dOptions& options) {
  const Operand x(name, "x", inputs.x), output(name, "out", out);
  const Operand state(name, "conv_state", conv_state);
  const Operand weight(name, "weight", inputs.weight), bias(name, "bias", inputs.bias);
  const Operand seen(name, "cache_seqlens", inputs.cache_seqlens, Operand::Indices{});
  const Operand indices(name, "conv_state_indices", inputs.conv_state_indices, Operand::Indices{});
  const Dims& shape = x.shape();
  expect_rank(name, "x", shape, 2, 3, "[batch, channels] or [batch, channels, length]");
  expect_rank(name, "conv_state", state.shape(), 3, 3, "[slots, channels, state length]");
  UpdateSpec spec(FilterSpec::of(name, x, weight, bias, options), state.shape()[2]);
  const std::int64_t batch = shape[0], channels = shape[1], slots = state.shape()[0];
  state.expect_like(x.dtype(), {slots, channels, spec.state_length});
  expect_slots(name, state, indices, batch);
  seen.expect_shape({batch});
  output.expect_like(x.dtype(), shape);
  output.expect_writable_over(x);
  state.expect_apart_from(x);
  expect_separate({&output, &state}, {&weight, &bias, &seen, &indices});
  const int device = Operand::common_device(x, state, weight, bias, seen, indices, output);
  if (x.empty()) return;

  const int length = shape.size() == 3 ? static_cast<int>(shape[2]) : 1;
  spec.plain = length == 1 && !seen.present() && loads_whole(state) && loads_whole(weight);
  // Small blocks spread a small batch over the GPU, and large ones are quicker to start.
  const int threads = batch * channels <= 1 << 14 ? 64 : most_threads;
  const std::int64_t channel_blocks = divide_up(channels, threads);
  const ConvUpdateArgs args{view_of(output),
                            view_of(x),
                            view_of(state),
                            view_of(weight),
                            view_of(bias),
                            view_of(seen),
                            view_of(indices),
                            static_cast<int>(channels),
                            length,
                            static_cast<int>(slots),
                            divisor(channel_blocks)};
  OpLauncher(engine, stream, device).launch(plan, spec, {batch * channel_blocks, threads}, args);
}

}  // namespace fusejit
