#include "ops/rows/norm.hpp"

namespace fusejit {
namespace {

constexpr const char* name = "rms_norm_split_rope";

struct RopeSpec : NormSpec {
  RopeSpec(const NormSpec& norm, std::int64_t heads, DType table_dtype, DType out_dtype)
      : NormSpec(norm),
        heads(static_cast<int>(heads)),
        table_dtype(table_dtype),
        out_dtype(out_dtype) {
    if (out_dtype != dtype && out_dtype != DType::fp8_e4m3) {
      reject("{}: out is {}; it must be fp8_e4m3 or x's type, {}", name, name_of(out_dtype),
             name_of(dtype));
    }
  }

  int heads;
  DType table_dtype;
  DType out_dtype;
  std::array<char, 2> padding = {};
};

/// The thread map is over pairs, `half` to a head. Each is two elements of x, so one load a half is
/// enough. Blocks stay small for as long as several of them fit a multiprocessor's registers.
RowTiling tiling_of(const RopeSpec& spec, std::int64_t half) {
  const int threads = spec.hidden << size_shift(spec.dtype) <= 32 << 10 ? 256 : 512;
  return {spec.hidden / 2, spec.dtype, {.loads = 1, .threads = threads, .stretches = true}, half};
}

Program plan(const RopeSpec& spec, Arch /*arch*/) {
  return builtin_program(name, std::string("rows/") + name, name,
                         spec.params({{"heads", spec.heads},
                                      {"table_dtype", spec.table_dtype},
                                      {"out_dtype", spec.out_dtype}}),
                         tiling_of(spec, spec.hidden / spec.heads / 2).constants(spec.aligned));
}

std::vector<Program> variants(const Params& params, Arch arch) {
  const NormSpec norm = NormSpec::from(name, params);
  const std::int64_t heads = get_size(name, params, "heads");
  if (norm.hidden % (2 * heads) != 0)
    reject("{}: hidden is {}, which is not {} heads of an even size", name, norm.hidden, heads);
  return both_alignments(RopeSpec(norm, heads, get_storage_type(name, params, "table_dtype"),
                                  get<DType>(params, "out_dtype")),
                         plan, arch);
}

constexpr auto parameters = norm_parameters(
    OpParam{"heads", OpParam::Type::integer, "", "how many heads a row has"},
    OpParam{"table_dtype", OpParam::Type::dtype, "dtype", "the type of cos and sin"},
    OpParam{"out_dtype", OpParam::Type::dtype, "dtype", "dtype, or fp8_e4m3"});

constexpr std::array<std::string_view, 4> samples{
    "hidden=4096 heads=32 dtype=bf16 out_dtype=bf16,fp8_e4m3",
    "hidden=32768 heads=256 dtype=bf16",
    "hidden=18 heads=3 dtype=fp32 weight=false out_dtype=fp8_e4m3",
    "hidden=11520 heads=144 dtype=fp16 table_dtype=fp32 weight_dtype=fp32 weight_offset=1",
};

/// The kernel's `Table<T>`.
struct TableArgument {
  explicit TableArgument(const Operand& table) : row(table), head_stride(table.stride(1)) {}

  RowArgument row;
  std::int64_t head_stride;
};

/// The first head of a table, with a row for each of x's.
ConstTensor rows_of(const Operand& table, DType dtype, const Dims& x) {
  return {table.data(),
          dtype,
          {x[0], x[1], table.shape()[3]},
          {table.stride(0), table.stride(2), table.stride(3)}};
}

void check_table(const char* which, const Dims& table, const Dims& x) {
  const bool fits = table.size() == 4 && (table[0] == x[0] || table[0] == 1) && table[2] == x[1] &&
                    table[1] <= max_row_width && table[3] <= max_row_width &&
                    2 * table[1] * table[3] == x[2];
  if (!fits) {
    reject("{}: {} has shape {}; for x of {} it must be [{} or 1, heads, {}, {} / heads / 2]", name,
           which, to_text(table), to_text(x), x[0], x[1], x[2]);
  }
}

}  // namespace

extern constexpr Op rms_norm_split_rope_op{
    name, "rms_norm over the row, then rotate the two halves of each head", parameters, variants,
    samples};

[[gnu::flatten]] void rms_norm_split_rope(const Engine& engine, Stream stream, const Tensor& out,
                                          const ConstTensor& x, const ConstTensor& cos,
                                          const ConstTensor& sin,
                                          const std::optional<ConstTensor>& weight,
                                          const RmsNormSplitRopeOptions& options) {
  const Operand input(name, "x", x);
  const Operand cosines(name, "cos", cos);
  const Operand sines(name, "sin", sin);
  const Operand scale(name, "weight", weight);
  if (x.shape.size() != 3)
    reject("{}: x has shape {}; it must be [batch, length, width]", name, to_text(x.shape));
  check_table("cos", cos.shape, x.shape);
  RopeSpec spec({name, x.shape[2], x.dtype, dtype_of(weight), options.eps, options.weight_offset},
                cos.shape[1], cos.dtype, out.dtype);
  const Operand output(name, "out", out, Operand::MayBeFp8{});

  sines.expect_like(cos.dtype, cos.shape);
  scale.expect_shape({spec.hidden});
  output.expect_shape(x.shape);
  output.expect_writable_over(input);
  for (const Operand* operand : {&cosines, &sines, &scale}) output.expect_apart_from(*operand);
  const int device = Operand::common_device(input, cosines, sines, scale, output);
  if (input.empty()) return;

  const RowTiling tiling = tiling_of(spec, cos.shape[3]);
  spec.aligned = tiling.is_aligned(input, cosines, sines, scale, output);
  const auto map =
      map_rows(output, input, Operand(name, "cos", rows_of(cosines, cos.dtype, x.shape)),
               Operand(name, "sin", rows_of(sines, sin.dtype, x.shape)));
  OpLauncher(engine, stream, device)
      .launch(plan, spec, {tiling.blocks_for(map.rows), tiling.block()}, RowArgument(output),
              RowArgument(input), TableArgument(cosines), TableArgument(sines), RowArgument(scale),
              map);
}

}  // namespace fusejit
