// The layers that patch() fuses in the families of deploy/families.json, for manifests to name.
// Each must give the graph that tracing transformers' code gives.
#include "fusejit/fuse.hpp"
#include "fusion/graph.hpp"
#include "ops/fused/named_ops.hpp"

namespace fusejit::named::patched {
namespace {

using Wanted = std::vector<std::vector<bool>>;

Expr input(int place, DType dtype, std::int64_t width, bool is_broadcast = false) {
  return fusion::input({place, dtype, width, is_broadcast});
}

Expr wide(const Expr& x) { return cast(x, DType::fp32); }

/// For training, also a backward pass for each choice of inputs that need a gradient.
Graphs graphs_of(const Spec& spec, const Expr& y, const Wanted& choices) {
  const auto graph = fusion::Graph::traced({{y.node(), y.dtype()}});
  Graphs all{graph.text()};
  if (!spec.flag("training")) return all;
  all.push_back(saving_statistics(graph).text());
  for (const auto& wanted : choices)
    all.push_back(gradient(graph, wanted, {true}, true).graph.value().text());
  return all;
}

Graphs rms_norm_graphs(const Spec& spec) {
  const int hidden = spec.size("hidden");
  const bool is_gated = spec.flag("gate");
  Expr x = wide(input(0, spec.dtype(), hidden));
  if (is_gated) x = x * silu(wide(input(1, spec.dtype("gate_dtype"), hidden)));
  const Expr unit = x * rsqrt(mean(square(x)) + spec.real("eps"));
  if (!spec.flag("weight")) return graphs_of(spec, cast(unit, spec.dtype()), {{true}});
  const Expr weight = input(is_gated ? 2 : 1, spec.dtype("weight_dtype"), hidden, true);
  const Expr y = spec.flag("offset") ? cast(unit * (1.0 + wide(weight)), spec.dtype())
                                     : weight * cast(unit, spec.dtype());
  return graphs_of(spec, y,
                   is_gated ? Wanted{{true, true, true}, {true, true, false}, {false, false, true}}
                            : Wanted{{true, true}, {true, false}, {false, true}});
}

Graphs layer_norm_graphs(const Spec& spec) {
  const auto of = [&](int place) {
    return input(place, spec.dtype(), spec.size("hidden"), place > 0);
  };
  return graphs_of(spec, layer_norm(of(0), spec.real("eps")) * of(1) + of(2),
                   {{true, true, true}, {true, false, false}, {false, true, true}});
}

Graphs gate_graphs(const Spec& spec) {
  const std::int64_t width = spec.size("width");
  if (!spec.flag("packed")) {
    const Expr gate = input(0, spec.dtype(), width), up = input(1, spec.dtype(), width);
    return graphs_of(spec, activate(gate, spec.activation()) * up, {{true, true}});
  }
  const Expr both = input(0, spec.dtype(), 2 * width);
  const Expr gate = activate(slice(both, 0, width), spec.activation());
  return graphs_of(spec, gate * slice(both, width, 2 * width), {{true}});
}

Graphs rope_graphs(const Spec& spec) {
  const std::int64_t width = spec.size("head_dim");
  const auto of = [&](int place) { return input(place, spec.dtype(), width, place > 0); };
  const Expr x = of(0), turned = fusion::cat({-slice(x, width / 2, width), slice(x, 0, width / 2)});
  return graphs_of(spec, x * of(1) + turned * of(2), {{true, false, false}});
}

const Variable training{"training", "false", "whether to add the backward passes"};
const Variable eps{"eps", "", "added before the root"};

[[maybe_unused]] const std::array added{
    add("patched_rms_norm", "transformers' RMS norms, as patch() fuses them",
        R"(x: dtype[..., hidden]
           gate?: gate_dtype[..., hidden]
           weight?: weight_dtype[hidden]
           eps: float
           -> out: [..., hidden])",
        {width("hidden", "the width of a row"),
         first_dtype(),
         eps,
         {"weight", "true", "whether there is a weight"},
         {"weight_dtype", "dtype", "the weight's type"},
         {"offset", "false", "whether it scales by 1 + weight before rounding, as Gemma's does"},
         {"gate", "false", "whether x is first multiplied by silu(gate), as in Mamba-2's"},
         {"gate_dtype", "weight_dtype", "the gate's type"},
         training},
        rms_norm_graphs),
    add("patched_layer_norm", "nn.LayerNorm, as patch() fuses it",
        "x: dtype[..., hidden]\neps: float\n-> out: like x",
        {width("hidden", "the width of a row"), first_dtype(), eps, training}, layer_norm_graphs),
    add("patched_gate", "activation(gate) * up, as patch() fuses it",
        "gate: dtype[..., width]\nactivation: activation\n-> out: like gate",
        {width("width", "the width of the result"),
         first_dtype(),
         {"activation", "silu", "applied to the gate"},
         {"packed", "false", "whether gate and up are the halves of one tensor"},
         training},
        gate_graphs),
    add("patched_rope", "Llama's apply_rotary_pos_emb, as patch() fuses it",
        "x: dtype[..., head_dim]\n-> out: like x",
        {{"head_dim", "", "the width of a row", 2, static_cast<int>(fusion::max_width)},
         first_dtype(),
         training},
        rope_graphs)};

}  // namespace
}  // namespace fusejit::named::patched
