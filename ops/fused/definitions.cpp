#include "ops/fused/definitions.hpp"

#include "fusion/node.hpp"
#include "support/error.hpp"

namespace fusejit {
namespace {

using Maybe = std::optional<Expr>;

std::vector<Expr> layer_norm_of(const Expr& x, const Maybe& weight, const Maybe& bias,
                                const Maybe& residual, const Number& eps) {
  const Expr sum = residual ? x + *residual : x;
  const Expr out = cast(layer_norm(sum, eps) * weight.value_or(1) + bias.value_or(0), x.dtype());
  return residual ? std::vector{out, sum} : std::vector{out};
}

Expr rope_of(const Expr& x, const Expr& cos, const Expr& sin, bool interleaved, bool inverse) {
  const std::int64_t pairs = cos.width();
  if (2 * pairs > x.width() || sin.width() != pairs)
    reject("cos and sin must both have a column for each pair, of at most {}", x.width() / 2);
  const Expr part = slice(x, 0, 2 * pairs);
  const Expr p = interleaved ? slice(part, 0, 2 * pairs, 2) : slice(part, 0, pairs);
  const Expr q = interleaved ? slice(part, 1, 2 * pairs, 2) : slice(part, pairs, 2 * pairs);
  const Expr s = inverse ? -sin : sin;
  const Dims shape = interleaved ? Dims{pairs, 1} : Dims{pairs};
  Expr out = reshape(
      fusion::cat({reshape(p * cos - q * s, shape), reshape(q * cos + p * s, shape)}), {-1});
  if (2 * pairs < x.width()) out = fusion::cat({out, slice(x, 2 * pairs, x.width())});
  return cast(out, x.dtype());
}

std::vector<Expr> cross_entropy_of(const Expr& logits, const Expr& given, int ignore_index,
                                   bool counts, bool smooths, const Number& smoothing, bool caps,
                                   const Number& cap, bool has_z, const Number& z_loss,
                                   const Number& inverse_cap) {
  if (fusion::kind_of(given.dtype()) != fusion::Kind::integer)
    reject("labels are {}; they must be integers", name_of(given.dtype()));
  const Expr label = cast(given, DType::int64), is_counted = label != ignore_index;
  Expr x = cast(logits, DType::fp32);
  if (caps) x = cap * tanh(x * inverse_cap);
  Expr loss = cross_entropy(x, label, ignore_index, smooths ? Maybe(smoothing) : Maybe());
  if (has_z) loss = loss + where(is_counted, z_loss * square(logsumexp(x)), 0.0f);
  return counts ? std::vector{loss, is_counted} : std::vector{loss};
}

std::vector<Expr> quantize_fp8_of(const Expr& x, std::int64_t groups) {
  const Expr values = reshape(cast(detach(x), DType::fp32), {groups, -1});
  const Expr scale = clamp(amax(abs(values)), 1e-10f, {}) / 448;
  return {cast(clamp(values / scale, -448, 448), DType::fp8_e4m3), scale};
}

/// Made at its first use, and never destroyed.
template <auto function>
const Fused& fused() {
  static const Fused& its = *new Fused(fuse(function));
  return its;
}

Expr softmax_of(const Expr& x) { return softmax(x); }

double flag(double value) { return value != 0 ? 1 : 0; }

}  // namespace

const Fused& definitions::layer_norm() { return fused<layer_norm_of>(); }
const Fused& definitions::rope() { return fused<rope_of>(); }
const Fused& definitions::softmax() { return fused<softmax_of>(); }
const Fused& definitions::cross_entropy() { return fused<cross_entropy_of>(); }
const Fused& definitions::quantize_fp8() { return fused<quantize_fp8_of>(); }

std::array<double, 2> definitions::numbers_of(const RopeOptions& options) {
  return {options.interleaved ? 1.0 : 0.0, options.inverse ? 1.0 : 0.0};
}

std::array<double, 9> definitions::numbers_of(const CrossEntropyOptions& options, bool counts) {
  const auto [ignore_index, smoothing, cap, z_loss] = options;
  const bool is_fraction = smoothing >= 0 && smoothing <= 1;
  if (!is_fraction) reject("label_smoothing is {}; it must be 0 to 1", smoothing);
  return {static_cast<double>(ignore_index),
          counts ? 1.0 : 0.0,
          flag(smoothing),
          smoothing,
          flag(cap),
          cap,
          flag(z_loss),
          z_loss,
          cap != 0 ? 1.0 / cap : 0};
}

}  // namespace fusejit
