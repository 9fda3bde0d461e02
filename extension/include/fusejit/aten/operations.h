/// The operations that are both a method, x.f(...), and a function, at::f(x, ...). Each row has the
/// result, the name, the parameters after the tensor, and what is passed to Python.
///
/// A name must have every overload of torch's that its arguments could convert to. Otherwise a call
/// would build, and mean something else. A test checks this against torch's schemas.
#ifndef FUSEJIT_ATEN_OPERATIONS_H
#define FUSEJIT_ATEN_OPERATIONS_H

// clang-format off
#define FUSEJIT_UNARY_OPERATIONS(X) \
  X(abs) X(ceil) X(cos) X(erf) X(exp) X(expm1) X(floor) X(log) X(log1p) X(log2) X(neg) \
  X(reciprocal) X(relu) X(round) X(rsqrt) X(sigmoid) X(sign) X(sin) X(sqrt) X(square) X(tan) X(tanh)

/// With a tensor or a scalar as the second operand.
#define FUSEJIT_BINARY_OPERATIONS(X) \
  X(mul) X(div) X(pow) X(remainder) X(clamp_min) X(clamp_max) X(eq) X(ne) X(lt) X(le) X(gt) X(ge)

#define FUSEJIT_REDUCTION(X, name) \
  X(Tensor, name, (IntArrayRef dims, bool keepdim = false, optional<ScalarType> dtype = nullopt), \
    dims, keepdim, {"dtype", dtype})

#define FUSEJIT_SPREAD(X, name) \
  X(Tensor, name, (bool unbiased), unbiased) \
  X(Tensor, name, (int dim), IntArrayRef(dim), true) \
  X(Tensor, name, (IntArrayRef dims, bool unbiased, bool keepdim = false), dims, unbiased, keepdim)

#define FUSEJIT_OPERATIONS(X) \
  X(Tensor, add, (const Tensor& other, const Scalar& alpha = 1), other, {"alpha", alpha}) \
  X(Tensor, add, (const Scalar& other, const Scalar& alpha = 1), other, {"alpha", alpha}) \
  X(Tensor, sub, (const Tensor& other, const Scalar& alpha = 1), other, {"alpha", alpha}) \
  X(Tensor, sub, (const Scalar& other, const Scalar& alpha = 1), other, {"alpha", alpha}) \
  X(Tensor, maximum, (const Tensor& other), other) \
  X(Tensor, minimum, (const Tensor& other), other) \
  X(Tensor, clamp, (const optional<Scalar>& min, const optional<Scalar>& max = nullopt), min, max) \
  X(Tensor, masked_fill, (const Tensor& mask, const Scalar& value), mask, value) \
  X(Tensor, matmul, (const Tensor& other), other) \
  X(Tensor, mm, (const Tensor& other), other) \
  X(Tensor, bmm, (const Tensor& other), other) \
  X(Tensor, mv, (const Tensor& other), other) \
  X(Tensor, dot, (const Tensor& other), other) \
  X(Tensor, addmm, (const Tensor& a, const Tensor& b, const Scalar& beta = 1, const Scalar& alpha = 1), \
    a, b, {"beta", beta}, {"alpha", alpha}) \
  X(Tensor, baddbmm, (const Tensor& a, const Tensor& b, const Scalar& beta = 1, const Scalar& alpha = 1), \
    a, b, {"beta", beta}, {"alpha", alpha}) \
  FUSEJIT_REDUCTION(X, sum) \
  FUSEJIT_REDUCTION(X, mean) \
  FUSEJIT_SPREAD(X, var) \
  FUSEJIT_SPREAD(X, std) \
  X(Tensor, sum, (ScalarType dtype), {"dtype", dtype}) \
  X(Tensor, amax, (IntArrayRef dims = {}, bool keepdim = false), dims, keepdim) \
  X(Tensor, amin, (IntArrayRef dims = {}, bool keepdim = false), dims, keepdim) \
  X(Tensor, logsumexp, (IntArrayRef dims, bool keepdim = false), dims, keepdim) \
  X(Tensor, argmax, (optional<int64_t> dim = nullopt, bool keepdim = false), dim, keepdim) \
  X(Tensor, argmin, (optional<int64_t> dim = nullopt, bool keepdim = false), dim, keepdim) \
  X(Tensor, max, (const Tensor& other), other) \
  X(Tensor, min, (const Tensor& other), other) \
  X(TensorPair, max, (int64_t dim, bool keepdim = false), dim, keepdim) \
  X(TensorPair, min, (int64_t dim, bool keepdim = false), dim, keepdim) \
  X(TensorPair, sort, (int64_t dim = -1, bool descending = false), dim, descending) \
  X(TensorPair, sort, (optional<bool> stable, int64_t dim = -1, bool descending = false), \
    {"stable", stable.value_or(false)}, {"dim", dim}, {"descending", descending}) \
  X(TensorPair, topk, (int64_t k, int64_t dim = -1, bool largest = true, bool sorted = true), \
    k, dim, largest, sorted) \
  X(Tensor, cumsum, (int64_t dim, optional<ScalarType> dtype = nullopt), dim, {"dtype", dtype}) \
  X(Tensor, cumprod, (int64_t dim, optional<ScalarType> dtype = nullopt), dim, {"dtype", dtype}) \
  X(Tensor, softmax, (int64_t dim, optional<ScalarType> dtype = nullopt), dim, {"dtype", dtype}) \
  X(Tensor, log_softmax, (int64_t dim, optional<ScalarType> dtype = nullopt), dim, {"dtype", dtype}) \
  X(Tensor, reshape, (IntArrayRef shape), shape) \
  X(Tensor, permute, (IntArrayRef dims), dims) \
  X(Tensor, flip, (IntArrayRef dims), dims) \
  X(Tensor, transpose, (int64_t a, int64_t b), a, b) \
  X(Tensor, flatten, (int64_t first = 0, int64_t last = -1), first, last) \
  X(Tensor, squeeze, (int64_t dim), dim) \
  X(Tensor, unsqueeze, (int64_t dim), dim) \
  X(Tensor, select, (int64_t dim, int64_t index), dim, index) \
  X(Tensor, narrow, (int64_t dim, int64_t start, int64_t length), dim, start, length) \
  X(Tensor, as_strided, (IntArrayRef sizes, IntArrayRef strides, optional<int64_t> offset = nullopt), \
    sizes, strides, offset) \
  X(Tensor, index_select, (int64_t dim, const Tensor& index), dim, index) \
  X(Tensor, gather, (int64_t dim, const Tensor& index), dim, index) \
  X(Tensor, scatter_add, (int64_t dim, const Tensor& index, const Tensor& source), dim, index, source) \
  X(Tensor, masked_select, (const Tensor& mask), mask) \
  X(Tensor, roll, (IntArrayRef shifts, IntArrayRef dims = {}), shifts, dims) \
  X(Tensor, outer, (const Tensor& other), other) \
  X(Tensor, diag, (int64_t diagonal = 0), diagonal) \
  X(Tensor, argsort, (int64_t dim = -1, bool descending = false), dim, descending) \
  X(Tensor, argsort, (bool stable, int64_t dim = -1, bool descending = false), \
    {"stable", stable}, {"dim", dim}, {"descending", descending}) \
  X(Tensor, tril, (int64_t diagonal = 0), diagonal) \
  X(Tensor, triu, (int64_t diagonal = 0), diagonal) \
  X(Tensor, clone, (optional<MemoryFormat> format = nullopt), {"memory_format", format}) \
  X(TensorVector, chunk, (int64_t chunks, int64_t dim = 0), chunks, dim) \
  X(TensorVector, split, (int64_t size, int64_t dim = 0), size, dim) \
  X(TensorVector, unbind, (int64_t dim = 0), dim)

/// Calls in which `{}` suits several of torch's overloads, or one that we lack. They are deleted.
#define FUSEJIT_UNCLEAR_BRACES(X) \
  X(sum, EmptyBraces, bool = false, optional<ScalarType> = nullopt) \
  X(mean, EmptyBraces, bool = false, optional<ScalarType> = nullopt) \
  X(var, EmptyBraces, bool, bool = false) \
  X(std, EmptyBraces, bool, bool = false) \
  X(logsumexp, EmptyBraces, bool = false) \
  X(clamp, EmptyBraces, EmptyBraces = {}) \
  X(masked_fill, const Tensor&, EmptyBraces)

/// Those with no argument but the tensor.
#define FUSEJIT_PLAIN_OPERATIONS(X) \
  X(sum) X(mean) X(var) X(std) X(prod) X(max) X(min) X(all) X(any) X(norm) X(squeeze) X(t) X(detach) \
  X(isnan) X(isinf) X(logical_not) X(nonzero)

/// Every row, through the FUSEJIT_UNARY and FUSEJIT_OPERATION that are defined where it is used.
#define FUSEJIT_ALL_OPERATIONS \
  FUSEJIT_UNARY_OPERATIONS(FUSEJIT_UNARY) \
  FUSEJIT_PLAIN_OPERATIONS(FUSEJIT_UNARY) \
  FUSEJIT_BINARY_OPERATIONS(FUSEJIT_WITH_OPERAND) \
  FUSEJIT_OPERATIONS(FUSEJIT_OPERATION)
#define FUSEJIT_WITH_OPERAND(name) \
  FUSEJIT_OPERATION(Tensor, name, (const Tensor& other), other) \
  FUSEJIT_OPERATION(Tensor, name, (const Scalar& other), other)
// clang-format on

#define FUSEJIT_UNWRAP(...) __VA_ARGS__

#endif
