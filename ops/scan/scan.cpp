#include "ops/scan/scan.hpp"

namespace fusejit {
namespace {

constexpr std::int64_t max_state_size = 256;

bool is_constant(const Operand& b_or_c) { return b_or_c.shape().size() == 2; }

/// The groups of a B or C that varies, and 0 for a constant one.
std::int64_t groups_of(const char* op, const char* name, const Dims& shape,
                       const ScanSizes& sizes) {
  const std::int64_t batch = sizes.batch, state = sizes.state, length = sizes.length;
  if (shape == Dims(sizes.channels, state)) return 0;
  if (shape == Dims(batch, state, length)) return 1;
  if (shape.size() != 4 || shape != Dims(batch, shape[1], state, length)) {
    reject(
        "{0}: {1} has shape {2}; it must be [{3}, {4}, {5}], [{3}, groups, {4}, {5}] or [{6}, {4}]",
        op, name, to_text(shape), batch, state, length, sizes.channels);
  }
  expect_groups_divide(op, shape[1], sizes.channels, "channels");
  return shape[1];
}

}  // namespace

std::uint16_t checked_state_size(const char* op, std::int64_t size) {
  if (size < 1 || size > max_state_size)
    reject("{}: the state size is {}; it must be 1 to {}", op, size, max_state_size);
  return static_cast<std::uint16_t>(size);
}

void expect_groups_divide(const char* op, std::int64_t groups, std::int64_t count,
                          const char* what) {
  if (groups < 1 || count % groups != 0)
    reject("{}: {} {} cannot be divided into {} groups", op, count, what, groups);
}

ScanSpec ScanSpec::from(const char* op, const Params& params) {
  ScanSpec spec{checked_state_size(op, get_size(op, params, "state_size")),
                get_storage_type(op, params, "dtype"),
                get_storage_type(op, params, "bc_dtype"),
                get<bool>(params, "z"),
                get<bool>(params, "delta_softplus"),
                get<bool>(params, "constant_b"),
                get<bool>(params, "constant_c")};
  if (spec.constant_b && spec.constant_c) spec.bc_dtype = spec.dtype;
  return spec;
}

Params ScanSpec::params() const {
  return {{"state_size", int{state_size}}, {"dtype", dtype},
          {"bc_dtype", bc_dtype},          {"z", z},
          {"delta_softplus", softplus},    {"constant_b", constant_b},
          {"constant_c", constant_c}};
}

ScanSizes::ScanSizes(const char* op, const SelectiveScanInputs& inputs) {
  const Dims &u = inputs.u.shape, &a = inputs.A.shape;
  expect_rank(op, "u", u, 3, 3, "[batch, channels, length]");
  batch = u[0];
  channels = u[1];
  length = u[2];
  if (a.size() != 2 || a[0] != channels)
    reject("{}: A has shape {}; it must be [{}, state]", op, to_text(a), channels);
  state = checked_state_size(op, a[1]);
  const std::int64_t b = groups_of(op, "B", inputs.B.shape, *this);
  const std::int64_t c = groups_of(op, "C", inputs.C.shape, *this);
  if (b != c && b != 0 && c != 0) reject("{}: B has {} groups, but C has {}", op, b, c);
  groups = std::max({groups, b, c});
}

ScanCall::ScanCall(const char* op, const SelectiveScanInputs& inputs,
                   const SelectiveScanOptions& options)
    : op(op),
      u(op, "u", inputs.u),
      delta(op, "delta", inputs.delta),
      A(op, "A", inputs.A),
      B(op, "B", inputs.B),
      C(op, "C", inputs.C),
      D(op, "D", inputs.D),
      z(op, "z", inputs.z),
      delta_bias(op, "delta_bias", inputs.delta_bias),
      initial_state(op, "initial_state", inputs.initial_state),
      sizes(op, inputs),
      spec{static_cast<std::uint16_t>(sizes.state),
           u.dtype(),
           (!is_constant(B)   ? B
            : !is_constant(C) ? C
                              : u)
               .dtype(),
           z.present(),
           options.delta_softplus,
           is_constant(B),
           is_constant(C)},
      a_is_log(options.a_is_log) {
  for (const Operand* operand : {&delta, &z}) operand->expect_like(u.dtype(), u.shape());
  for (const Operand* operand : {&D, &delta_bias}) operand->expect_shape({sizes.channels});
  if (!spec.constant_c) C.expect_like(spec.bc_dtype, C.shape());
  initial_state.expect_shape(sizes.states());
}

void ScanCall::expect_checkpoints(const Operand& checkpoints) const {
  checkpoints.expect_like(DType::fp32, sizes.checkpoints());
  if (!checkpoints.contiguous()) reject("{}: the checkpoints must be contiguous", op);
}

View ScanCall::grouped_view(const Operand& tensor) {
  const View view = view_of(tensor);
  return tensor.present() && tensor.shape().size() == 3 ? with_dimension(view, 1) : view;
}

ScanArgs ScanCall::arguments(const Operand& checkpoints, int width) const {
  return {view_of(u),
          view_of(delta),
          view_of(z),
          view_of(A),
          grouped_view(B),
          grouped_view(C),
          view_of(D),
          view_of(delta_bias),
          static_cast<float*>(view_of(checkpoints).data),
          static_cast<int>(sizes.channels),
          static_cast<int>(sizes.length),
          static_cast<int>(sizes.chunks()),
          static_cast<int>(sizes.channels / sizes.groups),
          static_cast<unsigned>(sizes.groups),
          static_cast<unsigned>(sizes.group_blocks(width)),
          a_is_log};
}

}  // namespace fusejit
