#include "ops/fused/named_calls.hpp"

#include "fusejit/fused_ops.hpp"
#include "ops/core/launcher.hpp"

namespace fusejit::named {
namespace {

std::optional<ConstTensor> if_read(const Operand& its) {
  return its.present() ? std::optional(its.tensor()) : std::nullopt;
}

Tensor written(const Operand& its) {
  const auto [data, dtype, shape, strides, device] = its.tensor();
  return {const_cast<void*>(data), dtype, shape, strides, device};
}

std::optional<Tensor> if_written(const Operand& its) {
  return its.present() ? std::optional(written(its)) : std::nullopt;
}

LayerNormInputs layer_norm_inputs(const Call& call) {
  return {call["x"].tensor(), if_read(call["weight"]), if_read(call["bias"]),
          if_read(call["residual"]), call.real("eps")};
}

void run_layer_norm(const Call& call, const Launcher& on) {
  layer_norm(on.engine(), on.stream(), written(call["out"]), layer_norm_inputs(call),
             if_written(call["sum"]));
}

void complete_sum(const Call& call, std::size_t /*place*/, Tensor& output) {
  output.dtype = call.dtype() == call.dtype("residual_dtype") ? call.dtype() : DType::fp32;
}

LayerNormGradients layer_norm_gradients(const Call& call) {
  return {if_written(call["dx"]), if_written(call["dweight"]), if_written(call["dbias"]),
          if_written(call["dresidual"])};
}

std::size_t layer_norm_workspace(const Call& call) {
  return layer_norm_backward_workspace(layer_norm_gradients(call), call["dy"].tensor(),
                                       layer_norm_inputs(call), if_read(call["dsum"]));
}

void run_layer_norm_backward(const Call& call, const Launcher& on) {
  layer_norm_backward(on.engine(), on.stream(), layer_norm_gradients(call), call["dy"].tensor(),
                      layer_norm_inputs(call), {call.workspace(), call.workspace_bytes()},
                      if_read(call["dsum"]));
}

template <bool is_backward>
void run_rope(const Call& call, const Launcher& on) {
  rope(on.engine(), on.stream(), written(is_backward ? call["dx"] : call["out"]),
       call.tensor(0).tensor(), call["cos"].tensor(), call["sin"].tensor(),
       {call.flag("interleaved"), is_backward});
}

void run_softmax(const Call& call, const Launcher& on) {
  softmax(on.engine(), on.stream(), written(call["out"]), call["x"].tensor());
}

void run_softmax_backward(const Call& call, const Launcher& on) {
  softmax_backward(on.engine(), on.stream(), written(call["dx"]), call["dy"].tensor(),
                   call["x"].tensor());
}

CrossEntropyOptions loss_options(const Call& call) {
  return {call.size("ignore_index"), call.real("label_smoothing"), call.real("soft_cap"),
          call.real("z_loss")};
}

void run_cross_entropy(const Call& call, const Launcher& on) {
  cross_entropy(on.engine(), on.stream(), written(call["losses"]), call["logits"].tensor(),
                call["labels"].tensor(), loss_options(call));
}

void run_cross_entropy_backward(const Call& call, const Launcher& on) {
  cross_entropy_backward(on.engine(), on.stream(), written(call["dlogits"]),
                         call["dlosses"].tensor(), call["logits"].tensor(), call["labels"].tensor(),
                         loss_options(call));
}

Dims scales_shape(const Call& call) {
  Dims shape = call["x"].shape();
  shape[shape.size() - 1] /= call.settled().size("group_size");
  return shape;
}

void run_quantize_fp8(const Call& call, const Launcher& on) {
  const Operand& scales = call["scales"];
  if (const Dims wanted = scales_shape(call); scales.shape() != wanted) {
    reject("{}: scales has shape {}; it must be {}", call.op().name, to_text(scales.shape()),
           to_text(wanted));
  }
  quantize_fp8(on.engine(), on.stream(), written(call["out"]), written(scales), call["x"].tensor());
}

void complete_scales(const Call& call, std::size_t place, Tensor& output) {
  if (&call.tensor(place) == &call["scales"]) output.shape = scales_shape(call);
}

}  // namespace

constinit const Calls layer_norm_calls{run_layer_norm, nullptr, complete_sum};
constinit const Calls layer_norm_backward_calls{run_layer_norm_backward, layer_norm_workspace};
constinit const Calls rope_calls{run_rope<false>};
constinit const Calls rope_backward_calls{run_rope<true>};
constinit const Calls softmax_calls{run_softmax};
constinit const Calls softmax_backward_calls{run_softmax_backward};
constinit const Calls cross_entropy_calls{run_cross_entropy};
constinit const Calls cross_entropy_backward_calls{run_cross_entropy_backward};
constinit const Calls quantize_fp8_calls{run_quantize_fp8, nullptr, complete_scales};

}  // namespace fusejit::named
