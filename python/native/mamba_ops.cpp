// The convolution and the scan, in the manner of ops.cpp. Where a shape is too wrong to allocate
// for, they decline, and fusejit/library says what is wrong.
#include "fusejit/conv.hpp"
#include "fusejit/scan.hpp"
#include "native/call.hpp"
#include "ops/core/activation.hpp"

namespace fusejit::python {
namespace {

/// A new gradient for an input that is present.
MaybeArray gradient_for(Call& call, const MaybeArray& input) {
  MaybeArray gradient;
  if (input) call.output(gradient, *input);
  return gradient;
}

nb::object conv(Call& call, const Array& x, const Array& weight, const MaybeArray& bias,
                const MaybeArray& seq_idx, const MaybeArray& initial_states,
                std::string_view activation, bool wants_final_states) {
  if (x.shape.size() != 3 || weight.shape.size() != 2 || weight.shape[1] == 0)
    return nb::not_implemented();
  const CausalConv1dOptions options{parse_activation(activation)};
  const Array out = call.sequence_like(x);
  MaybeArray final_states;
  if (wants_final_states)
    call.output(final_states, x, {x.shape[0], x.shape[1], weight.shape[1] - 1}, x.dtype);
  call.launch([&](const Engine& engine, Stream stream) {
    causal_conv1d(engine, stream, {out, final_states}, {x, weight, bias, seq_idx, initial_states},
                  options);
  });
  return nb::make_tuple(out.owner, owner_of(final_states));
}

nb::object conv_backward(Call& call, const Array& dy, const MaybeArray& dfinal_states,
                         const Array& x, const Array& weight, const MaybeArray& bias,
                         const MaybeArray& seq_idx, const MaybeArray& initial_states,
                         std::string_view activation) {
  const CausalConv1dOptions options{parse_activation(activation)};
  const CausalConv1dInputs inputs{x, weight, bias, seq_idx, initial_states};
  const Workspace workspace = call.workspace(x, causal_conv1d_backward_workspace(inputs));
  const Array dx = call.sequence_like(x);
  const MaybeArray dweight = gradient_for(call, weight), dbias = gradient_for(call, bias);
  const MaybeArray dinitial = gradient_for(call, initial_states);
  call.launch([&](const Engine& engine, Stream stream) {
    causal_conv1d_backward(engine, stream, {dx, dweight, dbias, dinitial}, dy, dfinal_states,
                           inputs, workspace, options);
  });
  return nb::make_tuple(dx.owner, owner_of(dweight), owner_of(dbias), owner_of(dinitial));
}

nb::object conv_update(Call& call, const Array& x, const Array& state, const Array& weight,
                       const MaybeArray& bias, const MaybeArray& cache_seqlens,
                       const MaybeArray& indices, std::string_view activation) {
  const CausalConv1dOptions options{parse_activation(activation)};
  const Array out = call.sequence_like(x);
  call.overwrites(state);
  call.launch([&](const Engine& engine, Stream stream) {
    causal_conv1d_update(engine, stream, out, state, {x, weight, bias, cache_seqlens, indices},
                         options);
  });
  return out.owner;
}

nb::object scan(Call& call, const Array& u, const Array& delta, const Array& A, const Array& B,
                const Array& C, const MaybeArray& D, const MaybeArray& z,
                const MaybeArray& delta_bias, const MaybeArray& initial_state, bool delta_softplus,
                bool a_is_log, bool /*unordered*/, bool wants_last_state, bool wants_checkpoints) {
  const SelectiveScanInputs inputs{u, delta, A, B, C, D, z, delta_bias, initial_state};
  const Dims checkpoints_shape = selective_scan_checkpoints(inputs);
  const Array out = call.sequence_like(u);
  MaybeArray last_state, checkpoints;
  if (wants_last_state)
    call.output(last_state, u, {u.shape[0], u.shape[1], A.shape[1]}, DType::fp32);
  if (wants_checkpoints) call.output(checkpoints, u, checkpoints_shape, DType::fp32);
  call.launch([&](const Engine& engine, Stream stream) {
    selective_scan(engine, stream, {out, last_state, checkpoints}, inputs,
                   {delta_softplus, a_is_log});
  });
  return nb::make_tuple(out.owner, owner_of(last_state), owner_of(checkpoints));
}

nb::object scan_backward(Call& call, const Array& dy, const MaybeArray& dlast_state,
                         const Array& checkpoints, const Array& u, const Array& delta,
                         const Array& A, const Array& B, const Array& C, const MaybeArray& D,
                         const MaybeArray& z, const MaybeArray& delta_bias,
                         const MaybeArray& initial_state, bool delta_softplus, bool a_is_log,
                         bool unordered) {
  const SelectiveScanInputs inputs{u, delta, A, B, C, D, z, delta_bias, initial_state};
  const SelectiveScanOptions options{delta_softplus, a_is_log, unordered};
  const Workspace workspace = call.workspace(u, selective_scan_backward_workspace(inputs, options));
  const Array du = call.sequence_like(u), ddelta = call.sequence_like(delta);
  const MaybeArray dz = z ? MaybeArray(call.sequence_like(*z)) : std::nullopt;
  const MaybeArray dA = gradient_for(call, A), dB = gradient_for(call, B);
  const MaybeArray dC = gradient_for(call, C), dD = gradient_for(call, D);
  const MaybeArray dbias = gradient_for(call, delta_bias);
  const MaybeArray dinitial = gradient_for(call, initial_state);
  call.launch([&](const Engine& engine, Stream stream) {
    selective_scan_backward(engine, stream, {du, ddelta, dA, dB, dC, dD, dz, dbias, dinitial}, dy,
                            dlast_state, inputs, checkpoints, workspace, options);
  });
  return nb::make_tuple(du.owner, ddelta.owner, owner_of(dA), owner_of(dB), owner_of(dC),
                        owner_of(dD), owner_of(dz), owner_of(dbias), owner_of(dinitial));
}

nb::object state_update(Call& call, const Array& state, const Array& x, const Array& dt,
                        const Array& A, const Array& B, const Array& C, const MaybeArray& D,
                        const MaybeArray& z, const MaybeArray& dt_bias, const MaybeArray& indices,
                        bool dt_softplus, bool a_is_log) {
  MaybeArray out;
  call.output(out, x);
  call.overwrites(state);
  call.launch([&](const Engine& engine, Stream stream) {
    selective_state_update(engine, stream, *out, state, {x, dt, A, B, C, D, z, dt_bias, indices},
                           {dt_softplus, a_is_log});
  });
  return out->owner;
}

}  // namespace

void bind_mamba_ops(nb::module_& ops) {
  def_op(ops, "causal_conv1d", conv);
  def_op(ops, "causal_conv1d_backward", conv_backward);
  def_op(ops, "causal_conv1d_update", conv_update);
  def_op(ops, "selective_scan", scan);
  def_op(ops, "selective_scan_backward", scan_backward);
  def_op(ops, "selective_state_update", state_update);
}

}  // namespace fusejit::python
