// Operations on a row's dimensions, in terms of the primitives on flat rows.
#include <algorithm>

#include "fusion/node.hpp"
#include "support/error.hpp"

namespace fusejit::fusion {
namespace {

/// A reduction of this few values is written out, which leaves its kernel free of barriers.
constexpr std::int64_t few_adjacent = 8, few_spaced = 16;

/// A row as [outer, size, inner], around one of its dimensions.
struct Around {
  Around(const Expr& x, int given) : shape(x.shape().empty() ? Dims{1} : x.shape()) {
    const auto rank = static_cast<int>(shape.size());
    if (given < -rank || given >= rank) reject("a row of {} dimensions has no {}", rank, given);
    dim = static_cast<std::size_t>((given + rank) % rank);
    size = shape[dim];
    for (std::size_t i = 0; i < dim; ++i) outer *= shape[i];
    inner = x.width() / outer / size;
  }

  /// `row` with this shape, but for that dimension's size.
  Expr shaped(const Expr& row) const {
    Dims sizes = shape;
    sizes[dim] = row.width() / outer / inner;
    return {row.node(), sizes};
  }

  Dims shape;
  std::size_t dim;
  std::int64_t outer = 1, size, inner;
};

}  // namespace

Expr restructure(std::string_view name, const std::vector<Expr>& operands,
                 const Attributes& attributes) {
  Node node{&primitive(name), {}, attributes, operands.at(0).dtype()};
  for (const Expr& each : operands) node.operands.push_back(each.node());
  return flat(make_node(std::move(node)));
}

Expr reshape(const Expr& x, Dims shape) {
  std::int64_t rest = x.width();
  std::int64_t* open = nullptr;
  // NOLINTNEXTLINE(modernize-loop-convert): a Shape's iterators are const.
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == -1 && open == nullptr)
      open = &shape[dim];
    else
      rest = shape[dim] > 0 && rest % shape[dim] == 0 ? rest / shape[dim] : 0;
  }
  if (open != nullptr ? rest == 0 : rest != 1)
    reject("reshape: the sizes do not make a row of {}", x.width());
  if (open != nullptr) *open = rest;
  return {x.node(), shape, x.strength()};
}

Expr expand(const Expr& x, const Dims& shape) {
  if (x.shape().size() > shape.size()) reject("expand: the shape has too few dimensions");
  const std::size_t added = shape.size() - x.shape().size();
  Expr row = x;
  std::int64_t outer = 1, times = 1;
  const auto repeat = [&] {
    if (times != 1) row = restructure("repeat", {row}, {outer, times});
    outer *= std::exchange(times, 1);
  };
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    const std::int64_t size = dim < added ? 1 : x.shape()[dim - added];
    if ((size != 1 && size != shape[dim]) || shape[dim] < 1 || shape[dim] > max_width / times)
      reject("expand: a size of {} cannot become {}", size, shape[dim]);
    if (size != 1) repeat();
    (size == 1 ? times : outer) *= shape[dim];
  }
  repeat();
  return {row.node(), shape};
}

Expr transpose(const Expr& x, int dim, int other) {
  const std::size_t a = Around(x, dim).dim, b = Around(x, other).dim;
  Expr row = x;
  const auto swap_with_next = [&](std::size_t at) {
    const Around its(row, static_cast<int>(at));
    Dims shape = its.shape;
    std::swap(shape[at], shape[at + 1]);
    row = reshape(restructure("transpose", {row}, {its.outer, its.size, shape[at]}), shape);
  };
  for (std::size_t at = std::min(a, b); at < std::max(a, b); ++at) swap_with_next(at);
  for (std::size_t at = std::max(a, b); at > std::min(a, b) + 1; --at) swap_with_next(at - 2);
  return row;
}

Expr slice(const Expr& x, std::int64_t begin, std::int64_t end, std::int64_t step, int dim) {
  const Around its(x, dim);
  if (begin < 0 || begin >= end || end > its.size || step < 1)
    reject("slice: {} to {} by {} is not within a size of {}", begin, end, step, its.size);
  const std::int64_t count = (end - begin - 1) / step + 1;
  if (step == 1 || count == 1)
    return its.shaped(restructure("slice", {x}, {its.outer, begin * its.inner, count * its.inner}));
  // It is one column of a [count, step] stretch, if there is room for that.
  if (count * step > its.size) {
    const std::int64_t last = begin + (count - 1) * step;
    return cat({slice(x, begin, last, step, dim), slice(x, last, last + 1, 1, dim)}, dim);
  }
  const std::int64_t first = std::min(begin, its.size - count * step);
  return its.shaped(restructure("slice", {slice(x, first, first + count * step, 1, dim)},
                                {its.outer * count, (begin - first) * its.inner, its.inner}));
}

Expr cat(const std::vector<Expr>& parts, int dim) {
  if (parts.empty()) reject("cat needs at least one part");
  const Around first(parts[0], dim);
  const DType dtype = promoted(parts);
  std::vector<Expr> rows;
  for (const Expr& part : parts) {
    if (first.shaped(part).shape() != Around(part, dim).shape)
      reject("cat: the parts may differ only in the size of that dimension");
    rows.push_back(retyped(part, dtype));
  }
  return first.shaped(restructure("cat", rows, {first.outer}));
}

Expr gather(const Expr& x, const Expr& indices, int dim) {
  const Around its(x, dim);
  if (its.shaped(indices).shape() != Around(indices, dim).shape)
    reject("gather: the indices may differ from x only in the size of that dimension");
  if (its.inner > 1)
    return transpose(gather(transpose(x, dim, -1), transpose(indices, dim, -1)), dim, -1);
  return its.shaped(restructure("gather", {x, indices}, {its.outer}));
}

Expr reduce(std::string_view name, const Expr& x, int dim, bool first_of_ties) {
  const Around its(x, dim);
  const std::int64_t few = its.inner > 1 ? few_spaced : its.outer > 1 ? few_adjacent : 1;
  if (name == "sum" && its.size <= few) {
    Expr total = slice(x, 0, 1, 1, dim);
    for (std::int64_t i = 1; i < its.size; ++i) total = total + slice(x, i, i + 1, 1, dim);
    return total;
  }
  const Expr in_order = restructure("transpose", {x}, {its.outer, its.size, its.inner});
  return its.shaped(restructure(name, {in_order}, {its.outer * its.inner, first_of_ties}));
}

}  // namespace fusejit::fusion
