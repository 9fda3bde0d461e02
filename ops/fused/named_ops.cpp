// The generated built-in ops as manifests name them. Each stands for the graphs that its calls use.
#include "ops/fused/named_ops.hpp"

#include <climits>

#include "ops/fused/definitions.hpp"
#include "ops/fused/named_calls.hpp"

namespace fusejit::named {
namespace {

ConstTensor rows(DType dtype, std::int64_t width) { return {nullptr, dtype, {2, width}}; }
ConstTensor one_row(DType dtype, std::int64_t width) { return {nullptr, dtype, {width}}; }

/// Python's forward pass saves statistics for its backward pass, and C++'s computes them again.
/// Outputs after the first may go unused.
Graphs for_training(const Graphs& forward, const std::vector<bool>& wanted) {
  Graphs all;
  for (const std::string& text : forward) {
    const auto graph = fusion::Graph::parse(text);
    all.push_back(saving_statistics(graph).text());
    for (const bool uses_all : {true, false}) {
      std::vector given(graph.outputs.size(), uses_all);
      given[0] = true;
      for (const bool reads_statistics : {true, false}) {
        if (const auto backward = gradient(graph, wanted, given, reads_statistics).graph)
          all.push_back(backward->text());
      }
    }
  }
  return all;
}

template <class Item>
std::vector<Item> operator+(std::vector<Item> all, const std::vector<Item>& more) {
  all.insert(all.end(), more.begin(), more.end());
  return all;
}

const Variable dtype = first_dtype();
const std::vector<Variable> row_params{width("hidden", "the width of a row"), dtype};

Graphs layer_norm_graphs(const Spec& spec) {
  const auto maybe = [&](Name is_there, const ConstTensor& tensor) {
    return spec.flag(is_there) ? std::optional(tensor) : std::nullopt;
  };
  const int hidden = spec.size("hidden");
  return {definitions::layer_norm().graph(
      {rows(spec.dtype(), hidden), maybe("weight", one_row(spec.dtype("weight_dtype"), hidden)),
       maybe("bias", one_row(spec.dtype("bias_dtype"), hidden)),
       maybe("residual", rows(spec.dtype("residual_dtype"), hidden))},
      {0})};
}

Graphs layer_norm_backward_graphs(const Spec& spec) {
  std::vector wanted{spec.flag("x_grad")};
  if (spec.flag("weight")) wanted.push_back(spec.flag("weight_grad"));
  if (spec.flag("bias")) wanted.push_back(spec.flag("bias_grad"));
  if (spec.flag("residual")) wanted.push_back(spec.flag("residual_grad"));
  return for_training(layer_norm_graphs(spec), wanted);
}

const std::string layer_norm_inputs = R"(
    x: dtype[..., hidden]
    weight?: weight_dtype[hidden]
    bias?: bias_dtype[hidden]
    residual?: residual_dtype[..., hidden]
    eps: float)";

const auto layer_norm_params =
    row_params + std::vector<Variable>{{"weight", "true", "whether there is a weight"},
                                       {"weight_dtype", "dtype", "the weight's type"},
                                       {"bias", "weight", "whether there is a bias"},
                                       {"bias_dtype", "weight_dtype", "the bias's type"},
                                       {"residual", "false", "whether there is a residual"},
                                       {"residual_dtype", "dtype", "the residual's type"}};

/// The tables may be shared by several rows, or not.
Graphs rope_graphs(const Spec& spec, bool inverse) {
  Graphs all;
  for (const auto shaped : {one_row, rows}) {
    const ConstTensor table = shaped(spec.dtype("table_dtype"), spec.size("pairs"));
    all.push_back(definitions::rope().graph(
        {rows(spec.dtype(), spec.size("head_dim")), table, table},
        definitions::numbers_of(RopeOptions{spec.flag("interleaved"), inverse})));
  }
  return all;
}

void settle_rope(Spec& spec) {
  if (spec.size("pairs") > spec.size("head_dim") / 2)
    reject("pairs is {}; it must be at most half of head_dim", spec.size("pairs"));
}

const std::string rope_inputs = R"(
    x: dtype[*, head_dim]
    cos: table_dtype[*, pairs]
    sin: table_dtype[*, pairs]
    interleaved: bool)";

const std::vector<Variable> rope_params{
    width("head_dim", "the width of a row"),
    dtype,
    width("pairs", "the width of cos and sin"),
    {"table_dtype", "dtype", "the type of cos and sin"},
    {"interleaved", "false", "whether a pair is two neighbours"}};

Graphs softmax_graphs(const Spec& spec) {
  return {definitions::softmax().graph({rows(spec.dtype(), spec.size("hidden"))})};
}

Graphs cross_entropy_graphs(const Spec& spec) {
  const CrossEntropyOptions options{spec.size("ignore_index"), spec.real("label_smoothing"),
                                    spec.real("soft_cap"), spec.real("z_loss")};
  Graphs all;
  for (const bool counts : {false, true}) {
    all.push_back(definitions::cross_entropy().graph(
        {rows(spec.dtype(), spec.size("classes")), rows(spec.dtype("label_dtype"), 1)},
        definitions::numbers_of(options, counts)));
  }
  return all;
}

/// Tracing checks the options and the labels' type.
void settle_cross_entropy(Spec& spec) { cross_entropy_graphs(spec); }

const std::string cross_entropy_inputs = R"(
    logits: dtype[..., classes]
    labels: label_dtype[..., 1]
    label_dtype: dtype
    ignore_index: int
    label_smoothing: float
    soft_cap: float
    z_loss: float)";

const std::vector<Variable> cross_entropy_params{
    width("classes", "the width of a row of logits"),
    dtype,
    {"label_dtype", "int64", "the labels' type"},
    {"ignore_index", "-100", "the label of a row that does not count", INT_MIN, INT_MAX},
    {"label_smoothing", "0", "0 is off; all other values share one kernel"},
    {"soft_cap", "0", "0 is off; all other values share one kernel"},
    {"z_loss", "0", "0 is off; all other values share one kernel"}};

Graphs quantize_fp8_graphs(const Spec& spec) {
  const int size = spec.size("group_size");
  const int groups = size < definitions::least_row_group ? spec.size("hidden") / size : 1;
  return {definitions::quantize_fp8().graph({rows(spec.dtype(), std::int64_t{groups} * size)},
                                            {static_cast<double>(groups)})};
}

void settle_quantize_fp8(Spec& spec) {
  if (spec.size("hidden") % spec.size("group_size") != 0)
    reject("groups of {} do not make a row of {}", spec.size("group_size"), spec.size("hidden"));
}

[[maybe_unused]] const std::array added{
    add("layer_norm", "out = (s - mean(s)) / sqrt(var(s) + eps) * weight + bias; s = x + residual",
        layer_norm_inputs + R"(
        -> out: like x; over x, residual
        -> sum: [..., hidden]; if residual; over x, residual)",
        layer_norm_params, layer_norm_graphs, layer_norm_calls),
    add("layer_norm_backward", "the gradients of layer_norm's tensors",
        "dy: like x\ndsum?: [..., hidden]" + layer_norm_inputs + R"(
        -> dx?: like x; if x_grad; over dy, dsum, x, residual
        -> dweight?: like weight; if weight_grad
        -> dbias?: like bias; if bias_grad
        -> dresidual?: like residual; if residual_grad; over dy, dsum, x, residual)",
        layer_norm_params +
            std::vector<Variable>{{"x_grad", "true", "whether dx is wanted"},
                                  {"weight_grad", "weight", "whether dweight is wanted"},
                                  {"bias_grad", "weight_grad", "whether dbias is wanted"},
                                  {"residual_grad", "x_grad", "whether dresidual is wanted"}},
        layer_norm_backward_graphs, layer_norm_backward_calls),
    add(
        "rope", "rotate the pairs at the start of each row",
        rope_inputs + "\n-> out: like x; over x", rope_params,
        [](const Spec& spec) { return rope_graphs(spec, false); }, rope_calls, settle_rope),
    add(
        "rope_backward", "the gradient of rope's x, which in C++ is the inverse rotation",
        "dy: like x" + rope_inputs + "\n-> dx: like x; over dy, x", rope_params,
        [](const Spec& spec) {
          return for_training(rope_graphs(spec, false), {true, false, false}) +
                 rope_graphs(spec, true);
        },
        rope_backward_calls, settle_rope),
    add("softmax", "out = exp(x) / sum(exp(x))", "x: dtype[..., hidden]\n-> out: like x; over x",
        row_params, softmax_graphs, softmax_calls),
    add(
        "softmax_backward", "the gradient of softmax's x",
        "dy: like x\nx: dtype[..., hidden]\n-> dx: like x; over dy, x", row_params,
        [](const Spec& spec) { return for_training(softmax_graphs(spec), {true}); },
        softmax_backward_calls),
    add("cross_entropy", "each row's loss, for any reduction",
        cross_entropy_inputs + "\n-> losses: fp32[..., 1]", cross_entropy_params,
        cross_entropy_graphs, cross_entropy_calls, settle_cross_entropy),
    add(
        "cross_entropy_backward", "the gradient of cross_entropy's logits",
        "dlosses: fp32[..., 1]" + cross_entropy_inputs + "\n-> dlogits: like logits; over logits",
        cross_entropy_params,
        [](const Spec& spec) { return for_training(cross_entropy_graphs(spec), {true, false}); },
        cross_entropy_backward_calls, settle_cross_entropy),
    add("quantize_fp8", "x as e4m3 values, and a scale for each group of columns",
        "x: dtype[..., hidden]\ngroup_size: int\n-> out: fp8_e4m3[..., hidden]\n-> scales: fp32[*]",
        row_params + std::vector<Variable>{{"group_size", "hidden", "the columns in a group", 1}},
        quantize_fp8_graphs, quantize_fp8_calls, settle_quantize_fp8)};

}  // namespace
}  // namespace fusejit::named
