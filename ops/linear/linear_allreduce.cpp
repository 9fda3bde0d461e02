// The route depends only on what all ranks share: the communicator's routes, and out's shape.
#include "ops/linear/communicator.hpp"
#include "ops/linear/product.hpp"
#include "support/log.hpp"

namespace fusejit {
namespace {

constexpr const char* name = "linear_allreduce";
constexpr int capacity = CommunicatorState::capacity;

/// Every kernel has to be loaded in advance, so a variant stands for a narrow and a wide kind. It
/// is the one that suits most shapes: wide for fp32, and otherwise narrow.
int variant_of(ProductKind kind) { return static_cast<int>(kind) / 2; }

Program plan(const Spec& spec, int variant, Arch /*arch*/) {
  const auto kind = static_cast<ProductKind>(2 * variant + (spec.dtype() == DType::fp32 ? 1 : 0));
  const auto tiling = ProductTiling::of(std::min(kind, ProductKind::strided), spec.dtype());
  return spec.program("linear/linear_allreduce", name, tiling.constants());
}

Program plan_guard(const Spec& spec, int after, Arch /*arch*/) {
  return spec.program("linear/linear_allreduce", after != 0 ? "after_nccl" : "before_nccl");
}

const OpKernel kernel{plan, 3}, guard_kernel{plan_guard, 2};

constexpr unsigned empty_tag = 3;

/// Never 0. Calls that differ have different tags, at the latest when their last rows go.
unsigned tag_of(const ProductCall& call, std::int64_t rows_left) {
  static_assert(capacity < 1 << 18);
  return static_cast<unsigned>(std::min<std::int64_t>(rows_left, 4095) << 20 |
                               call.out_features << 2 | static_cast<int>(call.x.dtype()));
}

/// The rows that `exchange` names. With one rank in it, this is a plain product.
void launch(const Launcher& launcher, const CommunicatorState& group, const ProductCall& call,
            const ExchangeArgs& exchange) {
  const ProductKind kind = call.kind(call.x.dtype() == DType::fp32);
  const ProductTiling tiling = ProductTiling::of(kind, call.x.dtype());
  // Ranks that share a GPU must all be resident, whichever kernels they run.
  const int room = launcher.scope().multiprocessors();
  const int resident = group.ranks_on_gpu == 1 || exchange.ranks == 1
                           ? room * tiling.resident_blocks
                           : std::max(room / group.ranks_on_gpu, 1);
  const LinearArgs args = call.arguments(tiling.even_columns(call.out_features, resident));
  const std::int64_t tiles = divide_up(exchange.rows, tiling.rows) * args.row_tiles.value;
  launcher.launch(kernel, variant_of(kind),
                  {divide_up(tiles, divide_up(tiles, resident)), tiling.threads()}, args, exchange);
}

void sum_over_peer_memory(const Launcher& launcher, const CommunicatorState& group,
                          const ProductCall& call) {
  ExchangeArgs exchange = group.exchange;
  if (call.out.empty()) {  // It takes its turn too, or the ranks could fall out of step unnoticed.
    exchange.tag = empty_tag;
    const int threads = ProductTiling::of(ProductKind::strided, call.x.dtype()).threads();
    launcher.launch(kernel, variant_of(ProductKind::strided), {1, threads}, LinearArgs{}, exchange);
    return;
  }
  for (; exchange.first_row < call.rows; exchange.first_row += exchange.rows) {
    const std::int64_t left = call.rows - exchange.first_row;
    exchange.rows = std::min(left, capacity / call.out_features);
    exchange.tag = tag_of(call, left);
    launch(launcher, group, call, exchange);
  }
}

void sum_by_nccl(const Launcher& launcher, const CommunicatorState& group,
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
  launcher.launch(guard_kernel, false, {1, 1}, guard);
  within(name, [&] {
    group.nccl->all_reduce(launcher.stream(), std::span(reductions).first(guard.count > 0 ? 2 : 1));
  });
  launcher.launch(guard_kernel, true, {1, 256}, guard);
}

std::pair<const Engine*, int> check_group(const Call& call) {
  const CommunicatorState& group = state_of(call.communicator());
  if (!call["out"].contiguous()) reject("out must be contiguous");
  if (std::ranges::count(group.dtypes, call.dtype()) == 0)
    reject("x is {}, which is not among the communicator's dtypes", name_of(call.dtype()));
  if (call.device() != current_device && call.device() != group.device)
    reject("the data is on device {}, but the communicator is on device {}", call.device(),
           group.device);
  if (const int width = call.size("out_features"); !group.nccl && width > capacity)
    reject("out_features is {}; over {} it needs NCCL ({})", width, capacity, group.no_nccl);
  return {&group.engine, group.device};
}

[[gnu::flatten]] void run(const Call& call, const Launcher& launcher) {
  const CommunicatorState& group = state_of(call.communicator());
  const ProductCall its{call};
  group.check();
  lend_to_graph(launcher.scope(), launcher.stream(), group.shares);
  const bool is_small =
      its.out.empty() || (its.rows <= few_rows && its.rows * its.out_features <= capacity);
  if (!group.nccl || (is_small && group.no_peer_memory.empty())) {
    static constinit std::atomic_flag warned;
    if (its.rows > few_rows && !is_small && !warned.test_and_set())
      log::warn("{}: over {} rows will be slow without NCCL: {}", name, few_rows, group.no_nccl);
    return sum_over_peer_memory(launcher, group, its);
  }
  // NCCL launches from a thread of its own, where that name means another stream.
  if (launcher.stream() == CU_STREAM_PER_THREAD)
    reject("{}: this call needs NCCL, which cannot take the per-thread default stream", name);
  const bool has_product =
      its.out.empty() ||
      (its.rows > few_rows && its.multiply_by_library(launcher, its.whole_product()));
  if (!has_product) {
    ExchangeArgs alone = group.exchange;
    alone.ranks = 1;
    alone.rows = its.rows;
    launch(launcher, group, its, alone);
  }
  sum_by_nccl(launcher, group, its);
}

std::size_t workspace(const Call& call) {
  return call.rows() > few_rows ? Cublas::workspace_bytes : 0;
}

bool wants_copy(const Call& call, const Operand& input) {
  return is_unreadable_factor(call, input) || (&input == &call["bias"] && !input.contiguous());
}

const Op& op = add_op({
    .name = name,
    .summary = "the sum over ranks of x weight^T + bias",
    .signature = {product_inputs + R"(
        communicator: communicator
        allow_tf32: bool
        -> out: dtype[..., out_features])",
                  {product_dtype}},
    .kernels = {&kernel, &guard_kernel},
    .run = run,
    .workspace = workspace,
    .wants_copy = wants_copy,
    .prepare = open_cublas,
    .group = check_group,
    .samples = {"dtype=fp16,fp32"},
});

}  // namespace

std::size_t linear_allreduce_workspace(const LinearAllreduceInputs& inputs) {
  return workspace(Call::of_shapes(op, ConstTensor{.shape = inputs.x.shape}));
}

void linear_allreduce(const Communicator& communicator, Stream stream, const Tensor& out,
                      const LinearAllreduceInputs& inputs, Workspace workspace,
                      const LinearAllreduceOptions& options) {
  Call(op, inputs.x, inputs.weight, inputs.bias, &communicator, options.allow_tf32, out)
      .run(state_of(communicator).engine, stream, workspace);
}

}  // namespace fusejit
