// rms_norm_backward and fused_add_rms_norm_backward, whose kernels are generated.
#include "ops/fused/generated.hpp"
#include "ops/rows/norm.hpp"

namespace fusejit {
namespace {

/// The flags of a form of fused_add_rms_norm_backward.
constexpr int with_dsum = 1, with_dresidual = 2;

/// It computes r again, behind the same barrier as mean(g x), so the forward pass saves nothing.
template <bool adds>
ScheduledGraph define(const Spec& spec, int form) {
  const Signature& its = spec.op().signature;
  const auto read = [&](std::string_view name, DType dtype, bool is_broadcast = false) {
    return cast(fusion::input({its.place_of(name), dtype, spec.size("hidden"), is_broadcast}),
                DType::fp32);
  };
  const DType sum_dtype = adds ? spec.dtype("residual_dtype") : spec.dtype();
  const Expr dy = read("dy", spec.dtype()), x = read(adds ? "residual_out" : "x", sum_dtype);
  const Expr r = rsqrt(mean(x * x) + spec.real("eps")), n = x * r;
  Expr g = dy;
  if (spec.flag("weight"))
    g = g * (read("weight", spec.dtype("weight_dtype"), true) + spec.real("weight_offset"));
  Expr dx = r * (g - n * (mean(g * x) * r));
  if ((form & with_dsum) != 0) dx = dx + read("dresidual_out", sum_dtype);

  std::vector<fusion::Output> outputs{{dx.node(), spec.dtype()}};
  std::vector places{its.place_of("dx")};
  if ((form & with_dresidual) != 0) {
    outputs.push_back({(dx * spec.real("alpha")).node(), sum_dtype});
    places.push_back(its.place_of("dresidual"));
  }
  if (spec.flag("weight_grad")) {
    outputs.push_back({(dy * n).node(), spec.dtype("weight_dtype"), fusion::Output::Role::sum});
    places.push_back(its.place_of("dweight"));
  }
  const fusion::Graph graph(std::move(outputs));
  ScheduledGraph scheduled(graph, graph.input_places, places);
  scheduled.sums_in_order = true;
  return scheduled;
}

template <bool adds>
const ScheduledGraph& definition(const Spec& spec, int form) {
  static auto& known = *new ConcurrentTable<ScheduledGraph>;
  const ScheduledGraph* found = known.find(form, spec.key());
  return found ? *found : known.insert(form, spec.key(), define<adds>(spec.settled(), form));
}

/// A row that is too wide to hold takes one kernel for its sums, and one for the gradients.
const GeneratedKernels plain_kernels(definition<false>, 1, 2),
    fused_kernels(definition<true>, 4, 2);

/// A row of partial sums for each block, and two sums for each row that is too wide. It follows
/// from x alone, and lets a GPU have as many blocks as it can hold.
std::size_t partial_bytes(const Call& call) {
  const std::int64_t hidden = call.size("hidden"), rows = call.rows();
  if (rows == 0 || hidden == 0) return 0;
  const std::int64_t most = hidden <= 8192 ? std::min<std::int64_t>(hidden, 512) << 14
                                           : std::max(hidden << 10, 16 * rows);
  return std::min(rows * (4 * hidden + 20) + 32, most);
}

std::size_t workspace(const Call& call) {
  return call.flag("weight_grad") ? partial_bytes(call) : 0;
}

void run_plain(const Call& call, const Launcher& launcher) {
  plain_kernels.launch(call, launcher, 0, workspace(call));
}

void run_fused(const Call& call, const Launcher& launcher) {
  const int form = (call["dresidual_out"].present() ? with_dsum : 0) |
                   (call["dresidual"].present() ? with_dresidual : 0);
  fused_kernels.launch(call, launcher, form, workspace(call));
}

const Variable weight_grad{"weight_grad", "weight", "whether dweight is wanted"};

const Op& plain = add_op({
    .name = "rms_norm_backward",
    .summary = "the gradients of rms_norm's x and weight",
    .signature = {R"(
        dy: like x
        x: dtype[..., hidden]
        weight?: weight_dtype[hidden]
        eps: float
        weight_offset: float
        weight_grad: bool
        -> dx: like x; over dy, x
        -> dweight?: like weight; if weight_grad)",
                  norm_params({weight_grad})},
    .settle = [](Spec& spec) { settle_norm(spec, {"weight_grad"}); },
    .kernels = plain_kernels.all(),
    .run = run_plain,
    .workspace = workspace,
    .samples = {"hidden=128,4096,18944 dtype=bf16",
                "hidden=111,1048576 dtype=fp16 weight_dtype=fp32 weight_offset=1",
                "hidden=1,4098 dtype=fp32 weight_grad=false", "hidden=768 dtype=bf16 weight=false"},
});

const Op& fused = add_op({
    .name = "fused_add_rms_norm_backward",
    .summary = "the gradients of fused_add_rms_norm's x, residual and weight",
    .signature = {R"(
        dy: dtype[..., hidden]
        dresidual_out?: residual_dtype[..., hidden]
        residual_out: residual_dtype[..., hidden]
        weight?: weight_dtype[hidden]
        eps: float
        alpha: float
        weight_offset: float
        residual_grad: bool
        weight_grad: bool
        -> dx: like dy; over dy, dresidual_out, residual_out
        -> dresidual?: like residual_out; if residual_grad; over dy, dresidual_out, residual_out
        -> dweight?: like weight; if weight_grad)",
                  add_norm_params({weight_grad})},
    .settle = [](Spec& spec) { settle_add_norm(spec, {"weight_grad"}); },
    .kernels = fused_kernels.all(),
    .run = run_fused,
    .workspace = workspace,
    .samples = {"hidden=4096,16384 dtype=bf16",
                "hidden=8192 dtype=fp16 residual_dtype=fp32 weight_dtype=fp32 alpha=0.5"},
});

}  // namespace

std::size_t rms_norm_backward_workspace(const ConstTensor& x) {
  return partial_bytes(Call::of_shapes(plain, std::nullopt, x));
}

std::size_t fused_add_rms_norm_backward_workspace(const ConstTensor& dy) {
  return partial_bytes(Call::of_shapes(fused, dy));
}

void rms_norm_backward(const Engine& engine, Stream stream, const Tensor& dx,
                       const std::optional<Tensor>& dweight, const ConstTensor& dy,
                       const ConstTensor& x, const std::optional<ConstTensor>& weight,
                       Workspace workspace, const RmsNormOptions& options) {
  Call(plain, dy, x, weight, options.eps, options.weight_offset, dx, dweight)
      .run(engine, stream, workspace);
}

void fused_add_rms_norm_backward(const Engine& engine, Stream stream, const Tensor& dx,
                                 const std::optional<Tensor>& dresidual,
                                 const std::optional<Tensor>& dweight, const ConstTensor& dy,
                                 const std::optional<ConstTensor>& dresidual_out,
                                 const ConstTensor& residual_out,
                                 const std::optional<ConstTensor>& weight, Workspace workspace,
                                 const FusedAddRmsNormOptions& options) {
  Call(fused, dy, dresidual_out, residual_out, weight, options.eps, options.alpha,
       options.weight_offset, dx, dresidual, dweight)
      .run(engine, stream, workspace);
}

}  // namespace fusejit
