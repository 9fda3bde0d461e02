#include "ops/rows/norm.hpp"

namespace fusejit {
namespace {

/// The thread map is over pairs. Each is two elements of x, so one load a half is enough.
/// Blocks stay small for as long as several of them fit a multiprocessor's registers.
RowTiling tiling_of(const Spec& spec) {
  const int hidden = spec.size("hidden");
  const int threads = hidden << size_shift(spec.dtype()) <= 32 << 10 ? 256 : 512;
  return {hidden / 2,
          spec.dtype(),
          {.loads = 1, .threads = threads, .stretches = true},
          hidden / spec.size("heads") / 2};
}

const OpKernel kernel = row_kernel("rows/rms_norm_split_rope", tiling_of);

/// The kernel's `Table<T>`.
struct TableArgument {
  explicit TableArgument(const Operand& table) : row(table), head_stride(table.stride(1)) {}

  RowArgument row;
  std::int64_t head_stride;
};

[[gnu::flatten]] void run(const Call& call, const Launcher& launcher) {
  const auto [x, cos, sin, weight, out] = call.tensors<5>();
  const auto first_head = [&](const Operand& table) -> ConstTensor {  // With a row for each of x's.
    return {table.data(),
            table.dtype(),
            {x.shape()[0], x.shape()[1], table.shape()[3]},
            {table.stride(0), table.stride(2), table.stride(3)}};
  };
  const RowTiling tiling = tiling_of(call);
  const auto map = map_rows(out, x, Operand(first_head(cos)), Operand(first_head(sin)));
  launcher.launch(kernel, tiling.is_aligned(x, cos, sin, weight, out), tiling.geometry(map.rows),
                  RowArgument(out), RowArgument(x), TableArgument(cos), TableArgument(sin),
                  RowArgument(weight), map);
}

void check(Call& call) {
  const Dims &x = call.tensor(0).shape(), &cos = call.tensor(1).shape();
  if ((cos[0] == x[0] || cos[0] == 1) && 2 * cos[1] * cos[3] == x[2]) return;
  reject("cos has shape {}; for x of {} it must be [{} or 1, heads, {}, {} / heads / 2]",
         to_text(cos), to_text(x), x[0], x[1], x[2]);
}

void settle(Spec& spec) {
  settle_norm(spec);
  const std::int64_t hidden = spec.size("hidden"), heads = spec.size("heads");
  if (hidden > 0 && hidden % (2 * heads) != 0)
    reject("hidden is {}, which is not {} heads of an even size", hidden, heads);
  if (const DType out = spec.dtype("out_dtype"); out != spec.dtype() && out != DType::fp8_e4m3)
    reject("out is {}; it must be fp8_e4m3 or x's type, {}", name_of(out), name_of(spec.dtype()));
}

const Op& op = add_op({
    .name = "rms_norm_split_rope",
    .summary = "rms_norm over the row, then rotate the two halves of each head",
    .signature = {R"(
        x: dtype[batch, length, hidden]
        cos: table_dtype[batch_or_1, heads, length, half_head]
        sin: like cos
        weight?: weight_dtype[hidden]
        eps: float
        weight_offset: float
        out_dtype: dtype
        -> out: out_dtype[batch, length, hidden]; over x)",
                  norm_params({{"heads", "", "how many heads a row has"},
                               {"table_dtype", "dtype", "the type of cos and sin"},
                               {"out_dtype", "dtype", "dtype, or fp8_e4m3"}})},
    .settle = settle,
    .check = check,
    .kernels = {&kernel},
    .run = run,
    .takes_out = true,
    .samples =
        {"hidden=4096 heads=32 dtype=bf16 out_dtype=bf16,fp8_e4m3",
         "hidden=32768 heads=256 dtype=bf16",
         "hidden=18 heads=3 dtype=fp32 weight=false out_dtype=fp8_e4m3",
         "hidden=11520 heads=144 dtype=fp16 table_dtype=fp32 weight_dtype=fp32 weight_offset=1"},
});

}  // namespace

void rms_norm_split_rope(const Engine& engine, Stream stream, const Tensor& out,
                         const ConstTensor& x, const ConstTensor& cos, const ConstTensor& sin,
                         const std::optional<ConstTensor>& weight,
                         const RmsNormSplitRopeOptions& options) {
  Call(op, x, cos, sin, weight, options.eps, options.weight_offset, out.dtype, out)
      .run(engine, stream);
}

}  // namespace fusejit
