// The route depends only on what all ranks share: the communicator's routes, and out's shape.
#include "ops/core/op.hpp"
#include "ops/linear/communicator.hpp"
#include "ops/linear/product.hpp"
#include "support/log.hpp"

namespace fusejit {
namespace {

constexpr const char* name = "linear_allreduce";
constexpr int capacity = CommunicatorState::capacity;

struct ExchangeSpec {
  /// Every kernel has to be loaded in advance, so there is only the width that suits most shapes.
  static bool is_wide(DType dtype) { return dtype == DType::fp32; }

  ProductTiling tiling() const { return ProductTiling::of(kind, dtype); }

  DType dtype;
  ProductKind kind;
};

Program plan(const ExchangeSpec& spec, Arch /*arch*/) {
  return builtin_program(name, std::string("linear/") + name, name, {{"dtype", spec.dtype}},
                         spec.tiling().constants());
}

template <bool after>
Program plan_guard(const DType& dtype, Arch /*arch*/) {
  return builtin_program(name, std::string("linear/") + name, after ? "after_nccl" : "before_nccl",
                         {{"dtype", dtype}}, {});
}

std::vector<Program> variants(const Params& params, Arch arch) {
  using enum ProductKind;
  const DType dtype = get_storage_type(name, params, "dtype");
  std::vector<Program> programs{plan_guard<false>(dtype, arch), plan_guard<true>(dtype, arch)};
  const bool wide = ExchangeSpec::is_wide(dtype);
  for (const ProductKind kind :
       {wide ? short_wide : short_narrow, wide ? tall_wide : tall_narrow, strided})
    programs.push_back(plan({dtype, kind}, arch));
  return programs;
}

constexpr std::array<OpParam, 1> parameters{{
    {"dtype", OpParam::Type::dtype, "", "the type of all tensors: fp32, fp16 or bf16"},
}};

constexpr std::array<std::string_view, 1> samples{"dtype=fp16,fp32"};

constexpr unsigned empty_tag = 3;

/// Never 0. Calls that differ have different tags, at the latest when their last rows go.
unsigned tag_of(const ProductCall& call, std::int64_t rows_left) {
  static_assert(capacity < 1 << 18);
  return static_cast<unsigned>(std::min<std::int64_t>(rows_left, 4095) << 20 |
                               call.out_features << 2 | static_cast<int>(call.x.dtype()));
}

/// The rows that `exchange` names. With one rank in it, this is a plain product.
void launch(const OpLauncher& launcher, const CommunicatorState& group, const ProductCall& call,
            const ExchangeArgs& exchange) {
  const ExchangeSpec spec{call.x.dtype(), call.kind(ExchangeSpec::is_wide(call.x.dtype()))};
  const ProductTiling tiling = spec.tiling();
  // Ranks that share a GPU must all be resident, whichever kernels they run.
  const int room = launcher.scope().multiprocessors();
  const int resident = group.ranks_on_gpu == 1 || exchange.ranks == 1
                           ? room * tiling.resident_blocks
                           : std::max(room / group.ranks_on_gpu, 1);
  const LinearArgs args = call.arguments(tiling.even_columns(call.out_features, resident));
  const std::int64_t tiles = divide_up(exchange.rows, tiling.rows) * args.row_tiles.value;
  launcher.launch(plan, spec, {divide_up(tiles, divide_up(tiles, resident)), tiling.threads()},
                  args, exchange);
}

void sum_over_peer_memory(const OpLauncher& launcher, const CommunicatorState& group,
                          const ProductCall& call) {
  ExchangeArgs exchange = group.exchange;
  for (; exchange.first_row < call.rows; exchange.first_row += exchange.rows) {
    const std::int64_t left = call.rows - exchange.first_row;
    exchange.rows = std::min(left, capacity / call.out_features);
    exchange.tag = tag_of(call, left);
    launch(launcher, group, call, exchange);
  }
}

/// An empty call takes its turn too, or the ranks could fall out of step unnoticed.
void meet_over_peer_memory(const OpLauncher& launcher, const CommunicatorState& group,
                           DType dtype) {
  ExchangeArgs exchange = group.exchange;
  exchange.tag = empty_tag;
  const ExchangeSpec spec{dtype, ProductKind::strided};
  launcher.launch(plan, spec, {1, spec.tiling().threads()}, LinearArgs{}, exchange);
}

void sum_by_nccl(const OpLauncher& launcher, const CommunicatorState& group,
                 const ProductCall& call) {
  const DType dtype = call.out.dtype();
  const NcclGuardArgs guard{
      group.exchange.state, group.exchange.report, const_cast<void*>(call.out.data()),
      static_cast<std::uint64_t>(call.rows * call.out_features),
      static_cast<std::uint64_t>(call.out_features << 2 | static_cast<int>(dtype))};
  const nccl::DataType type = dtype == DType::fp32   ? nccl::fp32
                              : dtype == DType::fp16 ? nccl::fp16
                                                     : nccl::bf16;
  const std::array<Nccl::Reduction, 2> reductions{
      {{guard.state->shape, std::size(guard.state->shape), nccl::uint64, nccl::maximum},
       {guard.out, guard.count, type, nccl::sum}}};
  launcher.launch(plan_guard<false>, dtype, {1, 1}, guard);
  within(name, [&] {
    group.nccl->all_reduce(launcher.stream(), std::span(reductions).first(guard.count > 0 ? 2 : 1));
  });
  launcher.launch(plan_guard<true>, dtype, {1, 256}, guard);
}

void check_against(const CommunicatorState& group, const ProductCall& call) {
  if (!call.out.contiguous()) reject("{}: out must be contiguous", name);
  if (std::ranges::count(group.dtypes, call.x.dtype()) == 0) {
    reject("{}: x is {}, which is not among the communicator's dtypes", name,
           name_of(call.x.dtype()));
  }
  if (call.device != current_device && call.device != group.device) {
    reject("{}: the data is on device {}, but the communicator is on device {}", name, call.device,
           group.device);
  }
  if (!group.nccl && call.out_features > capacity) {
    reject("{}: out_features is {}; over {} it needs NCCL ({})", name, call.out_features, capacity,
           group.no_nccl);
  }
  group.check();
}

}  // namespace

extern constexpr Op linear_allreduce_op{
    name, "the sum over ranks of x weight^T + bias", parameters, variants, samples, open_cublas};

std::size_t linear_allreduce_workspace(const LinearAllreduceInputs& inputs) {
  return count_rows(name, inputs.x.shape) > few_rows ? Cublas::workspace_bytes : 0;
}

void linear_allreduce(const Communicator& communicator, Stream stream, const Tensor& out,
                      const LinearAllreduceInputs& inputs, Workspace workspace,
                      const LinearAllreduceOptions& options) {
  const CommunicatorState& group = state_of(communicator);
  const LinearInputs local{inputs.x, inputs.weight, inputs.bias};
  const ProductCall call(name, out, local);
  check_against(group, call);
  call.expect_room(workspace, linear_allreduce_workspace(inputs));

  const OpLauncher launcher(group.engine, stream, group.device);
  lend_to_graph(launcher.scope(), stream, group.memory.shares);
  const bool is_small =
      call.out.empty() || (call.rows <= few_rows && call.rows * call.out_features <= capacity);
  if (!group.nccl || (is_small && group.no_peer_memory.empty())) {
    static constinit std::atomic_flag warned;
    if (call.rows > few_rows && !is_small && !warned.test_and_set())
      log::warn("{}: over {} rows will be slow without NCCL: {}", name, few_rows, group.no_nccl);
    call.out.empty() ? meet_over_peer_memory(launcher, group, out.dtype)
                     : sum_over_peer_memory(launcher, group, call);
    return;
  }
  // NCCL launches from a thread of its own, where that name means another stream.
  if (stream == CU_STREAM_PER_THREAD)
    reject("{}: this call needs NCCL, which cannot take the per-thread default stream", name);
  const bool has_product =
      call.out.empty() ||
      (call.rows > few_rows &&
       call.multiply_by_library(launcher, as_matrix_product(out, local, options.allow_tf32),
                                workspace.data));
  if (!has_product) {
    ExchangeArgs alone = group.exchange;
    alone.ranks = 1;
    alone.rows = call.rows;
    launch(launcher, group, call, alone);
  }
  sum_by_nccl(launcher, group, call);
}

}  // namespace fusejit
