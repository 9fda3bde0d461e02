#include "ops/conv/conv.hpp"

namespace fusejit {
namespace {

constexpr int most_threads = 256;

Program plan(const Spec& spec, int plain, Arch /*arch*/) {
  return spec.program("conv/causal_conv1d_update", "causal_conv1d_update",
                      {{"most_threads", most_threads}, {"plain", plain != 0}});
}

const OpKernel kernel{plan, 2};

/// Whether the kernel can load the last elements of each line at once, up to eight of them.
bool loads_whole(const Operand& tensor) {
  const std::int64_t size = tensor.shape().back();
  const auto last = static_cast<unsigned>(std::min<std::int64_t>(size, 8));
  const int pack = std::has_single_bit(last) ? static_cast<int>(last) : 1;
  return size % pack == 0 && tensor.has_aligned_lines(tensor.shape().size() - 1, pack);
}

[[gnu::flatten]] void run(const Call& call, const Launcher& launcher) {
  const auto [x, state, weight, bias, seen, indices, out] = call.tensors<7>();
  const std::int64_t batch = x.shape()[0];
  const int channels = call.size("channels"), length = call.size("length");
  const bool plain = length == 1 && !seen.present() && loads_whole(state) && loads_whole(weight);
  // Small blocks spread a small batch over the GPU, and large ones are quicker to start.
  const int threads = batch * channels <= 1 << 14 ? 64 : most_threads;
  const int channel_blocks = divide_up(channels, threads);
  launcher.launch(kernel, plain, {batch * channel_blocks, threads},
                  ConvUpdateArgs{view_of(out), view_of(x), view_of(state), view_of(weight),
                                 view_of(bias), view_of(seen), view_of(indices), channels, length,
                                 call.size("slots"), divisor(channel_blocks)});
}

void settle(Spec& spec) {
  const int length = spec.size("state_length"), width = spec.size("width");
  if (length < width - 1)
    reject("the state's length is {}; with a width of {} it must be at least {}", length, width,
           width - 1);
}

const Op& op = add_op({
    .name = "causal_conv1d_update",
    .summary = "causal_conv1d of new samples, from a state that it updates",
    .signature = {R"(
        x: dtype[batch, channels, length?]
        conv_state!: dtype[slots, channels, state_length]
        weight: weight_dtype[channels, width]
        bias?: weight_dtype[channels]
        cache_seqlens?: int32[batch]
        conv_state_indices?: int32[batch]
        activation: activation
        -> out: like x; same layout; over x)",
                  filter_params({"state_length", "width", "the last dimension of conv_state", 0,
                                 max_size - 1})},
    .settle = settle,
    .check = [](Call& call) { expect_slots(call, "conv_state_indices"); },
    .kernels = {&kernel},
    .run = run,
    .samples = {"width=4 dtype=bf16 activation=silu", "width=8 dtype=fp32 state_length=100",
                "width=2 dtype=fp16 weight_dtype=fp32 state_length=1"},
});

}  // namespace

void causal_conv1d_update(const Engine& engine, Stream stream, const Tensor& out,
                          const Tensor& conv_state, const CausalConv1dUpdateInputs& inputs,
                          const CausalConv1dOptions& options) {
  Call(op, inputs.x, conv_state, inputs.weight, inputs.bias, inputs.cache_seqlens,
       inputs.conv_state_indices, options.activation, out)
      .run(engine, stream);
}

}  // namespace fusejit
