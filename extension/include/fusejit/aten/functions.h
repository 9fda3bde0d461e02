/// ATen's free functions and operators.
#ifndef FUSEJIT_ATEN_FUNCTIONS_H
#define FUSEJIT_ATEN_FUNCTIONS_H

#include <fusejit/aten/tensor.h>

namespace fusejit::python {

/// Calls a factory that takes no memory format.
aten::Tensor make(const char* function, Arguments arguments, const aten::TensorOptions& options);

/// Calls empty, or a factory that copies a tensor, whose device it takes if `options` name none.
aten::Tensor make_formatted(const char* function, Arguments arguments,
                            const aten::TensorOptions& options,
                            std::optional<aten::MemoryFormat> format);

/// Gives `options`, and throws if they ask for gradients.
aten::TensorOptions refusing_gradients(const aten::TensorOptions& options);

/// What torch::tensor takes: a number, or lists of them.
struct Numbers {
  /// A narrower type would set the tensor's.
  template <class T>
  using IfWide = std::enable_if_t<std::is_signed_v<T> && sizeof(T) >= 4, int>;

  template <class T, IfWide<T> = 0>
  Numbers(T value) : object(Argument(aten::Scalar(value)).object) {}
  Numbers(std::initializer_list<Numbers> items) : Numbers(items.begin(), items.end()) {}
  template <class T, IfWide<T> = 0>
  Numbers(const std::vector<T>& values) : is_integral(std::is_integral_v<T>) {
    const std::vector<Numbers> items(values.begin(), values.end());
    object = Numbers(items.data(), items.data() + items.size()).object;
  }

  aten::TensorOptions complete(const aten::TensorOptions& options) const {
    return is_integral && !options.given_dtype() ? options.dtype(aten::kLong) : options;
  }

  Object object;
  bool is_integral = false;  ///< For an empty vector, whose items cannot say so.

 private:
  Numbers(const Numbers* begin, const Numbers* end);
};

}  // namespace fusejit::python

// NOLINTBEGIN(bugprone-macro-parentheses)
// Each factory is in at, where it ignores requires_grad, and again in torch.
#define FUSEJIT_FACTORY_IN(space, chosen, name, parameters, ...)              \
  namespace space {                                                           \
  inline Tensor name(FUSEJIT_UNWRAP parameters, TensorOptions options = {}) { \
    return ::fusejit::python::make(#name, {__VA_ARGS__}, chosen);             \
  }                                                                           \
  }
#define FUSEJIT_FACTORY(...)                                                   \
  FUSEJIT_FACTORY_IN(fusejit::aten, options.requires_grad(false), __VA_ARGS__) \
  FUSEJIT_FACTORY_IN(torch, options, __VA_ARGS__)
// Only these heed a memory format, and in at they refuse requires_grad.
#define FUSEJIT_FORMATTED_IN(space, chosen, name, parameters, ...)                  \
  namespace space {                                                                 \
  inline Tensor name(FUSEJIT_UNWRAP parameters, TensorOptions options = {},         \
                     optional<MemoryFormat> format = nullopt) {                     \
    return ::fusejit::python::make_formatted(#name, {__VA_ARGS__}, chosen, format); \
  }                                                                                 \
  }
#define FUSEJIT_FORMATTED(...)                                                          \
  FUSEJIT_FORMATTED_IN(fusejit::aten, python::refusing_gradients(options), __VA_ARGS__) \
  FUSEJIT_FORMATTED_IN(torch, options, __VA_ARGS__)
// Python's torch takes a microsecond longer to read sizes that have no keyword.
#define FUSEJIT_FAMILY(KIND, name)                 \
  KIND(name, (IntArrayRef sizes), {"size", sizes}) \
  FUSEJIT_FORMATTED(name##_like, (const Tensor& other), other)
FUSEJIT_FAMILY(FUSEJIT_FORMATTED, empty)
FUSEJIT_FAMILY(FUSEJIT_FACTORY, zeros)
FUSEJIT_FAMILY(FUSEJIT_FACTORY, ones)
FUSEJIT_FAMILY(FUSEJIT_FACTORY, rand)
FUSEJIT_FAMILY(FUSEJIT_FACTORY, randn)
FUSEJIT_FACTORY(full, (IntArrayRef sizes, const Scalar& value), sizes, value)
FUSEJIT_FORMATTED(full_like, (const Tensor& other, const Scalar& value), other, value)
FUSEJIT_FACTORY(empty_strided, (IntArrayRef sizes, IntArrayRef strides), sizes, strides)
FUSEJIT_FACTORY(eye, (std::int64_t n), n)
FUSEJIT_FACTORY(arange, (const Scalar& end), end)
FUSEJIT_FACTORY(arange, (const Scalar& start, const Scalar& end), start, end)
FUSEJIT_FACTORY(arange, (const Scalar& start, const Scalar& end, const Scalar& step), start, end,
                step)
// Here `{}` could also be the names of dimensions, a generator, or a number of columns.
#define FUSEJIT_DELETED(name, ...)                                 \
  namespace fusejit::aten {                                        \
  Tensor name(__VA_ARGS__, EmptyBraces) = delete;                  \
  }                                                                \
  namespace torch {                                                \
  Tensor name(__VA_ARGS__, ::fusejit::aten::EmptyBraces) = delete; \
  }
FUSEJIT_DELETED(empty, IntArrayRef)
FUSEJIT_DELETED(zeros, IntArrayRef)
FUSEJIT_DELETED(ones, IntArrayRef)
FUSEJIT_DELETED(rand, IntArrayRef)
FUSEJIT_DELETED(randn, IntArrayRef)
FUSEJIT_DELETED(rand_like, const Tensor&)
FUSEJIT_DELETED(randn_like, const Tensor&)
FUSEJIT_DELETED(full, IntArrayRef, const Scalar&)
FUSEJIT_DELETED(eye, std::int64_t)
#undef FUSEJIT_DELETED
#undef FUSEJIT_FAMILY
#undef FUSEJIT_FORMATTED
#undef FUSEJIT_FORMATTED_IN
#undef FUSEJIT_FACTORY
#undef FUSEJIT_FACTORY_IN

namespace fusejit::aten {

#define FUSEJIT_OPERATION(Result, name, parameters, ...)                         \
  inline Result name(const Tensor& self, FUSEJIT_UNWRAP parameters) {            \
    return Tensor::Result##_of(python::call_method(#name, {self, __VA_ARGS__})); \
  }
#define FUSEJIT_UNARY(name) \
  inline Tensor name(const Tensor& self) { return self.name(); }
FUSEJIT_ALL_OPERATIONS
#undef FUSEJIT_UNARY
#undef FUSEJIT_OPERATION

#define FUSEJIT_DELETED(name, ...) Tensor name(const Tensor&, __VA_ARGS__) = delete;
FUSEJIT_UNCLEAR_BRACES(FUSEJIT_DELETED)
FUSEJIT_DELETED(addmm, const Tensor&, const Tensor&, EmptyBraces, const Scalar& = 1)
FUSEJIT_DELETED(baddbmm, const Tensor&, const Tensor&, EmptyBraces, const Scalar& = 1)
FUSEJIT_DELETED(norm, const optional<Scalar>&, EmptyBraces, bool = false)
FUSEJIT_DELETED(where, EmptyBraces, const Tensor&)
FUSEJIT_DELETED(where, const Tensor&, EmptyBraces)
#undef FUSEJIT_DELETED
Tensor pow(EmptyBraces, const Tensor&) = delete;
Tensor remainder(EmptyBraces, const Tensor&) = delete;

#define FUSEJIT_FUNCTION(name, parameters, ...) \
  inline Tensor name parameters { return Tensor(python::call(#name, {__VA_ARGS__})); }
#define FUSEJIT_SPATIAL(n)                                                                         \
  FUSEJIT_FUNCTION(conv##n##d,                                                                     \
                   (const Tensor& x, const Tensor& weight, const optional<Tensor>& bias = {},      \
                    IntArrayRef stride = 1, IntArrayRef padding = 0, IntArrayRef dilation = 1,     \
                    int64_t groups = 1),                                                           \
                   x, weight, bias, stride, padding, dilation, groups)                             \
  Tensor conv##n##d(const Tensor&, const Tensor&, const optional<Tensor>&, IntArrayRef,            \
                    EmptyBraces, IntArrayRef = 1, int64_t = 1) = delete;                           \
  FUSEJIT_FUNCTION(conv_transpose##n##d,                                                           \
                   (const Tensor& x, const Tensor& weight, const optional<Tensor>& bias = {},      \
                    IntArrayRef stride = 1, IntArrayRef padding = 0,                               \
                    IntArrayRef output_padding = 0, int64_t groups = 1, IntArrayRef dilation = 1), \
                   x, weight, bias, stride, padding, output_padding, groups, dilation)             \
  FUSEJIT_FUNCTION(max_pool##n##d,                                                                 \
                   (const Tensor& x, IntArrayRef kernel, IntArrayRef stride = {},                  \
                    IntArrayRef padding = 0, IntArrayRef dilation = 1, bool ceil_mode = false),    \
                   x, kernel, stride, padding, dilation, ceil_mode)                                \
  FUSEJIT_FUNCTION(avg_pool##n##d,                                                                 \
                   (const Tensor& x, IntArrayRef kernel, IntArrayRef stride = {},                  \
                    IntArrayRef padding = 0, bool ceil_mode = false, bool count_padding = true),   \
                   x, kernel, stride, padding, ceil_mode, count_padding)                           \
  FUSEJIT_FUNCTION(adaptive_avg_pool##n##d, (const Tensor& x, IntArrayRef sizes), x, sizes)
FUSEJIT_SPATIAL(1)
FUSEJIT_SPATIAL(2)
FUSEJIT_SPATIAL(3)
FUSEJIT_FUNCTION(convolution,
                 (const Tensor& x, const Tensor& weight, const optional<Tensor>& bias,
                  IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, bool transposed,
                  IntArrayRef output_padding, int64_t groups),
                 x, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
FUSEJIT_FUNCTION(linear, (const Tensor& x, const Tensor& weight, const optional<Tensor>& bias = {}),
                 x, weight, bias)
FUSEJIT_FUNCTION(layer_norm,
                 (const Tensor& x, IntArrayRef shape, const optional<Tensor>& weight = {},
                  const optional<Tensor>& bias = {}, double eps = 1e-5, bool cudnn = true),
                 x, shape, weight, bias, eps, cudnn)
FUSEJIT_FUNCTION(group_norm,
                 (const Tensor& x, int64_t groups, const optional<Tensor>& weight = {},
                  const optional<Tensor>& bias = {}, double eps = 1e-5, bool cudnn = true),
                 x, groups, weight, bias, eps, cudnn)
FUSEJIT_FUNCTION(batch_norm,
                 (const Tensor& x, const optional<Tensor>& weight, const optional<Tensor>& bias,
                  const optional<Tensor>& mean, const optional<Tensor>& variance, bool training,
                  double momentum, double eps, bool cudnn),
                 x, weight, bias, mean, variance, training, momentum, eps, cudnn)
FUSEJIT_FUNCTION(dropout, (const Tensor& x, double p, bool training), x, p, training)
FUSEJIT_FUNCTION(gelu, (const Tensor& x, string_view approximate = "none"), x,
                 {"approximate", approximate})
FUSEJIT_FUNCTION(silu, (const Tensor& x), x)
FUSEJIT_FUNCTION(mish, (const Tensor& x), x)
FUSEJIT_FUNCTION(selu, (const Tensor& x), x)
FUSEJIT_FUNCTION(hardswish, (const Tensor& x), x)
FUSEJIT_FUNCTION(hardsigmoid, (const Tensor& x), x)
FUSEJIT_FUNCTION(elu, (const Tensor& x, const Scalar& alpha = 1), x, alpha)
FUSEJIT_FUNCTION(hardtanh, (const Tensor& x, const Scalar& low = -1, const Scalar& high = 1), x,
                 low, high)
FUSEJIT_FUNCTION(relu_, (const Tensor& x), x)
FUSEJIT_FUNCTION(embedding, (const Tensor& weight, const Tensor& indices), weight, indices)
FUSEJIT_FUNCTION(norm,
                 (const Tensor& x, const optional<Scalar>& p, IntArrayRef dims,
                  bool keepdim = false),
                 x, p, dims, keepdim)
FUSEJIT_FUNCTION(instance_norm,
                 (const Tensor& x, const optional<Tensor>& weight, const optional<Tensor>& bias,
                  const optional<Tensor>& mean, const optional<Tensor>& variance, bool from_input,
                  double momentum, double eps, bool cudnn),
                 x, weight, bias, mean, variance, from_input, momentum, eps, cudnn)
FUSEJIT_FUNCTION(leaky_relu, (const Tensor& x, const Scalar& slope = 0.01), x, slope)
FUSEJIT_FUNCTION(softplus, (const Tensor& x, const Scalar& beta = 1, const Scalar& threshold = 20),
                 x, beta, threshold)
FUSEJIT_FUNCTION(cat, (TensorList tensors, int64_t dim = 0), tensors, dim)
FUSEJIT_FUNCTION(stack, (TensorList tensors, int64_t dim = 0), tensors, dim)
FUSEJIT_FUNCTION(einsum, (string_view equation, TensorList tensors), equation, tensors)
FUSEJIT_FUNCTION(where, (const Tensor& condition, const Tensor& a, const Tensor& b), condition, a,
                 b)
FUSEJIT_FUNCTION(constant_pad_nd, (const Tensor& x, IntArrayRef pad, const Scalar& value = 0), x,
                 pad, value)
#undef FUSEJIT_SPATIAL
#undef FUSEJIT_FUNCTION

#define FUSEJIT_OUT(name, parameters, ...)                            \
  inline Tensor& name##_out(Tensor& out, FUSEJIT_UNWRAP parameters) { \
    python::call(#name, {__VA_ARGS__, {"out", out}});                 \
    return out;                                                       \
  }
FUSEJIT_OUT(mm, (const Tensor& a, const Tensor& b), a, b)
FUSEJIT_OUT(bmm, (const Tensor& a, const Tensor& b), a, b)
FUSEJIT_OUT(matmul, (const Tensor& a, const Tensor& b), a, b)
FUSEJIT_OUT(addmm,
            (const Tensor& x, const Tensor& a, const Tensor& b, const Scalar& beta = 1,
             const Scalar& alpha = 1),
            x, a, b, {"beta", beta}, {"alpha", alpha})
#undef FUSEJIT_OUT
Tensor& addmm_out(Tensor&, const Tensor&, const Tensor&, const Tensor&, EmptyBraces,
                  const Scalar& = 1) = delete;

/// A contiguous tensor over memory that it does not own, on the device where that memory is.
Tensor from_blob(void* data, IntArrayRef sizes, TensorOptions options = {});
Tensor from_blob(void*, IntArrayRef, EmptyBraces) = delete;

#define FUSEJIT_OPERATOR(op, name, reversed)                                        \
  inline Tensor operator op(const Tensor& a, const Tensor& b) { return a.name(b); } \
  inline Tensor operator op(const Tensor& a, const Scalar& b) { return a.name(b); } \
  inline Tensor operator op(const Scalar& a, const Tensor& b) { return reversed; }
#define FUSEJIT_ARITHMETIC(op, assign, name, reversed)                                        \
  FUSEJIT_OPERATOR(op, name, reversed)                                                        \
  inline Tensor& operator assign(const Tensor & a, const Tensor & b) { return a.name##_(b); } \
  inline Tensor& operator assign(const Tensor & a, const Scalar & b) { return a.name##_(b); }
FUSEJIT_ARITHMETIC(+, +=, add, b.add(a))
FUSEJIT_ARITHMETIC(*, *=, mul, b.mul(a))
// As in torch, a number on the left is first rounded to the tensor's type.
FUSEJIT_ARITHMETIC(-, -=, sub, empty_like(b).fill_(a).sub_(b))
FUSEJIT_ARITHMETIC(/, /=, div, empty_like(b).fill_(a).div_(b))
FUSEJIT_OPERATOR(==, eq, b.eq(a))
FUSEJIT_OPERATOR(!=, ne, b.ne(a))
FUSEJIT_OPERATOR(<, lt, b.gt(a))
FUSEJIT_OPERATOR(<=, le, b.ge(a))
FUSEJIT_OPERATOR(>, gt, b.lt(a))
FUSEJIT_OPERATOR(>=, ge, b.le(a))
#undef FUSEJIT_ARITHMETIC
#undef FUSEJIT_OPERATOR
// NOLINTEND(bugprone-macro-parentheses)

inline Tensor operator-(const Tensor& a) { return a.neg(); }

struct Context {
  bool deterministicAlgorithms() const;
};

Context& globalContext();

/// Turns gradients off while it lives.
class NoGradGuard {
 public:
  NoGradGuard();
  NoGradGuard(const NoGradGuard&) = delete;
  NoGradGuard& operator=(const NoGradGuard&) = delete;
  ~NoGradGuard();

 private:
  bool was_enabled_;
};

}  // namespace fusejit::aten

namespace torch {

/// Integers become int64 and reals the default type. at::tensor has other rules, and is left out.
inline Tensor tensor(const ::fusejit::python::Numbers& numbers, TensorOptions options = {}) {
  return ::fusejit::python::make("tensor", {numbers.object}, numbers.complete(options));
}

namespace nn::functional {

/// For constant padding alone.
class PadFuncOptions {
 public:
  PadFuncOptions(std::vector<std::int64_t> pad) : pad_(std::move(pad)) {}
  const std::vector<std::int64_t>& pad() const { return pad_; }

 private:
  std::vector<std::int64_t> pad_;
};

inline Tensor pad(const Tensor& input, const PadFuncOptions& options) {
  return Tensor(::fusejit::python::call("pad", {input, IntArrayRef(options.pad())}));
}

}  // namespace nn::functional
}  // namespace torch

#endif
