// Reductions over a dimension, and the norms and losses that they make.
#include <cmath>

#include "fusion/node.hpp"
#include "support/error.hpp"

namespace fusejit::fusion {
namespace {

bool is_real(const Expr& x) { return kind_of(x.dtype()) == Kind::real; }

Expr real(const Expr& x, std::string_view op) {
  if (!is_real(x)) reject("{} needs floats, not {}", op, name_of(x.dtype()));
  return x;
}

std::int64_t size_along(const Expr& x, int dim) {
  return x.width() / slice(x, 0, 1, 1, dim).width();
}

/// x less its mean. The mean's gradient cancels in a sum of squares of these, and without it the
/// backward pass has one barrier fewer.
Expr deviations(const Expr& x, int dim) { return x - detach(mean(x, dim)); }

/// The two sums of a softmax.
struct Exponentials {
  Exponentials(const Expr& x, int dim)
      : shift(detach(amax(x, dim))), total(reduce("sum_exp", x, dim)) {}

  Expr shift, total;
};

}  // namespace

Expr sum(const Expr& x, int dim) {
  return reduce("sum", is_real(x) ? x : cast(x, DType::int64), dim);
}
Expr mean(const Expr& x, int dim) { return sum(real(x, "mean"), dim) / size_along(x, dim); }

Expr linear(const Expr& x, const Expr& weight) {
  const Dims& sizes = weight.shape();
  if (sizes.size() != 2) reject("linear's weight must have two dimensions");
  if (x.width() != sizes[1] || x.dtype() != weight.dtype()) {
    reject("linear's x is {} of width {}, but its weight's rows are {} of width {}",
           name_of(x.dtype()), x.width(), name_of(weight.dtype()), sizes[1]);
  }
  const NodePtr rounded = cast(x, x.dtype()).node();
  return flat(make_node({&primitive("product"), {rounded, weight.node()}, {}, x.dtype()}));
}

Expr amax(const Expr& x, int dim) {
  return retyped(reduce("amax", is_real(x) ? x : cast(x, DType::int64), dim), x.dtype());
}

Expr amin(const Expr& x, int dim) {
  return is_real(x) ? -amax(-x, dim) : cast(amax(cast(x, DType::int64) ^ -1, dim) ^ -1, x.dtype());
}

Expr argmax(const Expr& x, int dim) {
  const Expr last = transpose(x, dim, -1);
  const std::int64_t size = size_along(x, dim);
  const Expr is_nan = last != last;  // NOLINT(misc-redundant-expression)
  const Expr is_greatest = (last == amax(last)) | is_nan;
  return transpose(amin(where(is_greatest, columns(size), size)), dim, -1);
}

Expr var(const Expr& x, double correction, int dim) {
  const double count = std::max(static_cast<double>(size_along(x, dim)) - correction, 0.0);
  return sum(square(deviations(real(x, "var"), dim)), dim) / count;
}

Expr norm(const Expr& x, double p, int dim) {
  real(x, "norm");
  if (std::isinf(p)) return p > 0 ? amax(abs(x), dim) : amin(abs(x), dim);
  if (p == 0) return sum(retyped(x != 0, x.dtype()), dim);
  if (p == 1) return sum(abs(x), dim);
  // PyTorch's gradient at zero is zero.
  Expr terms = p == 2 ? square(x) : pow(abs(p < 1 ? where(x == 0, 1.0f, x) : x), p);
  if (p < 1) terms = where(x == 0, p > 0 ? 0.0f : INFINITY, terms);
  const Expr total = sum(terms, dim);
  return where(total == 0, 0.0f, pow(where(total == 0, 1.0f, total), 1 / p));
}

Expr logsumexp(const Expr& x, int dim) {
  const auto [shift, total] = Exponentials(is_real(x) ? x : cast(x, DType::fp32), dim);
  return shift + log(where(shift == INFINITY, 1.0f, total));
}

Expr softmax(const Expr& x, int dim) {
  const auto [shift, total] = Exponentials(real(x, "softmax"), dim);
  return exp(x - shift) * (1 / total);
}

Expr log_softmax(const Expr& x, int dim) {
  const auto [shift, total] = Exponentials(real(x, "log_softmax"), dim);
  return x - shift - log(total);
}

Expr rms_norm(const Expr& x, const Expr& eps) { return x * rsqrt(mean(square(x)) + eps); }
Expr layer_norm(const Expr& x, const Expr& eps) { return (x - mean(x)) * rsqrt(var(x) + eps); }

Expr cross_entropy(const Expr& logits, const Expr& label, std::int64_t ignore_index,
                   const std::optional<Expr>& label_smoothing) {
  const auto [shift, total] = Exponentials(real(logits, "cross_entropy"), -1);
  const Expr is_ignored = label == ignore_index;
  Expr expected = gather(logits, where(is_ignored, 0, label)) - shift;
  if (const auto& smoothing = label_smoothing)
    expected = (1 - *smoothing) * expected + *smoothing * (mean(logits) - shift);
  return where(is_ignored, 0.0f, log(total) - expected);
}

}  // namespace fusejit::fusion
