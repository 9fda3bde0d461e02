// Each op takes the arguments of its schema in fusejit/library, and then any outputs that callers
// may give. It returns its outputs.
#include "fusejit/ops.hpp"

#include "native/call.hpp"
#include "ops/core/activation.hpp"

namespace fusejit::python {
namespace {

nb::object norm(Call& call, const Array& x, const MaybeArray& weight, float eps,
                float weight_offset, bool round_before_weight, MaybeArray& out) {
  call.output(out, x);
  call.launch([&](const Engine& engine, Stream stream) {
    rms_norm(engine, stream, *out, x, weight, {eps, weight_offset, round_before_weight});
  });
  return out->owner;
}

nb::object norm_backward(Call& call, const Array& dy, const Array& x, const MaybeArray& weight,
                         float eps, float weight_offset, bool weight_grad) {
  MaybeArray dx, dweight;
  call.output(dx, x);
  if (weight && weight_grad) call.output(dweight, *weight);
  const Workspace workspace = call.workspace(x, dweight ? rms_norm_backward_workspace(x) : 0);
  call.launch([&](const Engine& engine, Stream stream) {
    rms_norm_backward(engine, stream, *dx, dweight, dy, x, weight, workspace, {eps, weight_offset});
  });
  return nb::make_tuple(dx->owner, owner_of(dweight));
}

nb::object add_norm(Call& call, const Array& x, const Array& residual, const MaybeArray& weight,
                    float eps, float alpha, float weight_offset, bool round_before_weight,
                    bool round_sum, MaybeArray& out, MaybeArray& residual_out) {
  call.output(out, x);
  call.output(residual_out, residual);
  call.launch([&](const Engine& engine, Stream stream) {
    fused_add_rms_norm(engine, stream, *out, *residual_out, x, residual, weight,
                       {eps, alpha, weight_offset, round_before_weight, round_sum});
  });
  return nb::make_tuple(out->owner, residual_out->owner);
}

nb::object add_norm_backward(Call& call, const Array& dy, const MaybeArray& dresidual_out,
                             const Array& residual_out, const MaybeArray& weight, float eps,
                             float alpha, float weight_offset, bool residual_grad,
                             bool weight_grad) {
  MaybeArray dx, dresidual, dweight;
  call.output(dx, dy);
  if (residual_grad) call.output(dresidual, residual_out);
  if (weight && weight_grad) call.output(dweight, *weight);
  const Workspace workspace =
      call.workspace(dy, dweight ? fused_add_rms_norm_backward_workspace(dy) : 0);
  call.launch([&](const Engine& engine, Stream stream) {
    fused_add_rms_norm_backward(engine, stream, *dx, dresidual, dweight, dy, dresidual_out,
                                residual_out, weight, workspace, {eps, alpha, weight_offset});
  });
  return nb::make_tuple(dx->owner, owner_of(dresidual), owner_of(dweight));
}

nb::object norm_rope(Call& call, const Array& x, const Array& cos, const Array& sin,
                     const MaybeArray& weight, float eps, float weight_offset,
                     std::optional<DType> out_dtype, MaybeArray& out) {
  if (out && out_dtype && out->dtype != *out_dtype) return nb::not_implemented();
  call.output(out, x, x.shape, out_dtype.value_or(x.dtype));
  call.launch([&](const Engine& engine, Stream stream) {
    rms_norm_split_rope(engine, stream, *out, x, cos, sin, weight, {eps, weight_offset});
  });
  return out->owner;
}

nb::object gate(Call& call, const Array& a, const MaybeArray& b, std::string_view activation,
                MaybeArray& out) {
  const ActAndMulOptions options{parse_activation(activation)};
  Dims shape = a.shape;
  if (!b && !shape.empty()) shape[shape.size() - 1] /= 2;
  call.output(out, a, shape, a.dtype);
  call.launch([&](const Engine& engine, Stream stream) {
    b ? act_and_mul(engine, stream, *out, a, *b, options)
      : act_and_mul_packed(engine, stream, *out, a, options);
  });
  return out->owner;
}

nb::object gate_backward(Call& call, const Array& dy, const Array& a, const MaybeArray& b,
                         std::string_view activation) {
  const ActAndMulOptions options{parse_activation(activation)};
  MaybeArray da, db;
  call.output(da, a);
  if (b) call.output(db, *b);
  call.launch([&](const Engine& engine, Stream stream) {
    b ? act_and_mul_backward(engine, stream, *da, *db, dy, a, *b, options)
      : act_and_mul_packed_backward(engine, stream, *da, dy, a, options);
  });
  return nb::make_tuple(da->owner, owner_of(db));
}

}  // namespace

void bind_ops(nb::module_& module) {
  nb::module_ ops = module.def_submodule("ops");
  def_op(ops, "rms_norm", norm);
  def_op(ops, "rms_norm_backward", norm_backward);
  def_op(ops, "fused_add_rms_norm", add_norm);
  def_op(ops, "fused_add_rms_norm_backward", add_norm_backward);
  def_op(ops, "rms_norm_split_rope", norm_rope);
  def_op(ops, "act_and_mul", gate);
  def_op(ops, "act_and_mul_backward", gate_backward);
  bind_mamba_ops(ops);
  bind_linear_ops(module, ops);
}

}  // namespace fusejit::python
