/// What a fused function is written in. Arguments find these functions, so they need no prefix;
/// but a list in braces does not, so write fusion::cat({a, b}).
#pragma once

#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "fusejit/activation.hpp"
#include "fusejit/export.hpp"
#include "fusejit/tensor.hpp"

namespace fusejit {
namespace fusion {

struct Node;

/// A value that each row has. Its shape is that of one row, so it has no leading dimensions. Shapes
/// broadcast and types promote as in PyTorch, but arithmetic is in fp32 until a cast.
class FUSEJIT_API Expr {
 public:
  /// A weaker operand decides the result's type only if it is of a higher kind, such as a float
  /// among integers.
  enum class Strength : std::uint8_t { number, no_dimensions, tensor };

  /// A constant.
  template <class T>
    requires std::is_arithmetic_v<T>
  Expr(T value)
      : Expr(std::is_same_v<T, bool> ? DType::boolean
             : std::is_integral_v<T> ? DType::int64
                                     : DType::fp32,
             std::is_integral_v<T> ? static_cast<std::int64_t>(value) : 0,
             static_cast<double>(value)) {}

  /// For the library itself, as is node().
  Expr(std::shared_ptr<const Node> node, const Dims& shape, Strength strength = Strength::tensor);

  DType dtype() const;                          ///< The elements' type.
  const Dims& shape() const { return shape_; }  ///< A row's shape.
  std::int64_t width() const;                   ///< The product of the shape.
  Strength strength() const { return strength_; }
  const std::shared_ptr<const Node>& node() const { return node_; }

 private:
  Expr(DType dtype, std::int64_t integer, double real);

  std::shared_ptr<const Node> node_;
  Dims shape_;
  Strength strength_;
};

/// Rounds to the type. fp8_e4m3 saturates at 448; the other types overflow to infinity.
FUSEJIT_API Expr cast(const Expr& x, DType dtype);
FUSEJIT_API Expr detach(const Expr& x);        ///< The same value, with no gradient.
FUSEJIT_API Expr columns(std::int64_t width);  ///< 0, 1, 2 and so on.

/// Elementwise arithmetic, comparisons and logic. Dividing integers gives fp32.
FUSEJIT_API Expr operator+(const Expr& a, const Expr& b);
FUSEJIT_API Expr operator-(const Expr& a, const Expr& b);
FUSEJIT_API Expr operator*(const Expr& a, const Expr& b);
FUSEJIT_API Expr operator/(const Expr& a, const Expr& b);
FUSEJIT_API Expr operator-(const Expr& x);
FUSEJIT_API Expr operator<(const Expr& a, const Expr& b);
FUSEJIT_API Expr operator<=(const Expr& a, const Expr& b);
FUSEJIT_API Expr operator>(const Expr& a, const Expr& b);
FUSEJIT_API Expr operator>=(const Expr& a, const Expr& b);
FUSEJIT_API Expr operator==(const Expr& a, const Expr& b);
FUSEJIT_API Expr operator!=(const Expr& a, const Expr& b);
FUSEJIT_API Expr operator&(const Expr& a, const Expr& b);
FUSEJIT_API Expr operator|(const Expr& a, const Expr& b);
FUSEJIT_API Expr operator^(const Expr& a, const Expr& b);
FUSEJIT_API Expr operator!(const Expr& x);

// clang-format off
#define FUSEJIT_UNARY_FUNCTIONS(ROW) \
  ROW(abs) ROW(sign) ROW(square) ROW(sqrt) ROW(rsqrt) ROW(exp) ROW(expm1) ROW(log) ROW(log1p) \
  ROW(sin) ROW(cos) ROW(tanh) ROW(erf) ROW(erfc) ROW(sigmoid) ROW(floor) ROW(ceil) ROW(round) \
  ROW(trunc) ROW(tan) ROW(asin) ROW(acos) ROW(atan) ROW(sinh) ROW(cosh) ROW(asinh) ROW(acosh) \
  ROW(atanh)
// clang-format on
#define FUSEJIT_DECLARE(name) FUSEJIT_API Expr name(const Expr& x);

/// Elementwise functions, each as PyTorch's of that name.
FUSEJIT_UNARY_FUNCTIONS(FUSEJIT_DECLARE)
#undef FUSEJIT_DECLARE

/// Applies an activation to each element.
FUSEJIT_API Expr activate(const Expr& x, Activation activation);
#define FUSEJIT_DEFINE(name, value, slope) \
  inline Expr name(const Expr& x) { return activate(x, Activation::name); }

/// activate(), by the name of each activation.
FUSEJIT_ACTIVATIONS(FUSEJIT_DEFINE)
#undef FUSEJIT_DEFINE

/// Elementwise, as in PyTorch. A remainder has the sign of b.
FUSEJIT_API Expr pow(const Expr& base, const Expr& exponent);
FUSEJIT_API Expr maximum(const Expr& a, const Expr& b);
FUSEJIT_API Expr minimum(const Expr& a, const Expr& b);
FUSEJIT_API Expr remainder(const Expr& a, const Expr& b);
FUSEJIT_API Expr floor_divide(const Expr& a, const Expr& b);
FUSEJIT_API Expr clamp(const Expr& x, const std::optional<Expr>& least,
                       const std::optional<Expr>& most);
FUSEJIT_API Expr where(const Expr& condition, const Expr& a, const Expr& b);

/// Rearrange the columns of a row. A negative `dim` counts from the end, and one size of a reshape
/// may be -1.
FUSEJIT_API Expr reshape(const Expr& x, Dims shape);
FUSEJIT_API Expr expand(const Expr& x, const Dims& shape);
FUSEJIT_API Expr transpose(const Expr& x, int dim, int other);
FUSEJIT_API Expr slice(const Expr& x, std::int64_t begin, std::int64_t end, std::int64_t step = 1,
                       int dim = -1);
FUSEJIT_API Expr cat(const std::vector<Expr>& parts, int dim = -1);

/// The columns that `indices` name. One that is out of range fails a device-side assertion.
FUSEJIT_API Expr gather(const Expr& x, const Expr& indices, int dim = -1);

/// Reduce over one dimension, which stays with size 1. argmax gives the first of equals.
FUSEJIT_API Expr sum(const Expr& x, int dim = -1);
FUSEJIT_API Expr mean(const Expr& x, int dim = -1);
FUSEJIT_API Expr amax(const Expr& x, int dim = -1);
FUSEJIT_API Expr amin(const Expr& x, int dim = -1);
FUSEJIT_API Expr argmax(const Expr& x, int dim = -1);
FUSEJIT_API Expr var(const Expr& x, double correction = 0, int dim = -1);
FUSEJIT_API Expr norm(const Expr& x, double p = 2, int dim = -1);
FUSEJIT_API Expr logsumexp(const Expr& x, int dim = -1);

/// x weight^T, for a call of at most 16 rows. `weight` is a Weight. As in PyTorch, x is rounded to
/// its type first. It has no gradient.
FUSEJIT_API Expr linear(const Expr& x, const Expr& weight);

/// The softmax over one dimension, and its logarithm.
FUSEJIT_API Expr softmax(const Expr& x, int dim = -1);
FUSEJIT_API Expr log_softmax(const Expr& x, int dim = -1);
FUSEJIT_API Expr rms_norm(const Expr& x, const Expr& eps);    ///< The norm, with no weight.
FUSEJIT_API Expr layer_norm(const Expr& x, const Expr& eps);  ///< The norm, with no weight or bias.

/// The loss of each row. It is 0 where the label is `ignore_index`.
FUSEJIT_API Expr cross_entropy(const Expr& logits, const Expr& label,
                               std::int64_t ignore_index = -100,
                               const std::optional<Expr>& label_smoothing = {});

}  // namespace fusion

/// So that `fusejit::Expr` names it too.
using fusion::Expr;

}  // namespace fusejit
