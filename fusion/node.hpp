/// The values of a fused function. Each is a flat row, and the rows of a call do not meet.
#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>

#include "fusejit/expr.hpp"

namespace fusejit::fusion {

using NodePtr = std::shared_ptr<const Node>;
using Attributes = std::array<std::int64_t, 3>;

inline constexpr std::int64_t max_width = 1 << 30;

/// A graph that is traced has a quarter of these at most, which leaves room for its gradient.
inline constexpr int max_nodes = 4096;

/// What kernels compute in: bool, int64 or fp32.
enum class Kind : std::uint8_t { boolean, integer, real };

Kind kind_of(DType dtype);
DType widest(Kind kind);

/// A node in the reverse pass: its value, its gradient, and its operands.
struct Reverse {
  const Node& node;
  Expr y, dy, a, b, c;
  std::size_t operand;  ///< The one whose gradient is wanted.
};

/// A row of the table in primitives.cpp.
struct Primitive {
  /// A column map or a reduction sees its operand as `groups` equal parts, its first attribute.
  enum class Role : std::uint8_t {
    input,     ///< A tensor's row. With an operand, the row of a table that this picks.
    number,    ///< A float argument.
    constant,  ///< An integer, or a float's bits.
    columns,
    elementwise,  ///< Operands have the node's width, or 1.
    slice,
    repeat,
    transpose,
    cat,
    gather,
    reduction,
    product,  ///< Of a row and a matrix. That is an input, with its rows end to end.
  };

  enum class Typing : std::uint8_t {
    real,        ///< Takes and gives floats.
    arithmetic,  ///< Takes floats or integers, and gives the same.
    bits,        ///< Takes integers or bools, and gives the same.
    comparison,  ///< Takes floats or integers, and gives bools.
    other,
  };

  std::string_view name;
  Role role;
  int operands;  ///< -1 for any number.
  Typing typing;

  /// CUDA, with {0} for the first operand. A reduction has its accumulator's type.
  std::string_view code = {};
  Expr (*derivative)(const Reverse&) = nullptr;

  /// The same through the hardware's approximations, where a 16-bit rounding will hide them.
  std::string_view quick_code = {};
  std::string_view attributes = {};  ///< Their names.
  bool commutes = false;             ///< Its first two operands do.
  bool is_step = false;              ///< The last bit of an operand can change it by much.
};

/// Throws for an unknown name.
const Primitive& primitive(std::string_view name);

struct Node {
  bool is(std::string_view name) const { return primitive->name == name; }
  bool is(Primitive::Role role) const { return primitive->role == role; }
  Kind kind() const { return kind_of(dtype); }
  std::int64_t groups() const { return attributes[0]; }

  /// Of an input or a number: which argument it is.
  int place() const { return static_cast<int>(attributes[0]); }
  bool is_broadcast() const { return attributes[1] != 0; }  ///< Several rows read the same row.
  bool wraps() const { return attributes[2] != 0; }  ///< A table's negative rows are from its end.

  std::optional<double> constant() const;

  const Primitive* primitive;
  std::vector<NodePtr> operands = {};
  Attributes attributes = {};

  /// While tracing, the type that PyTorch would give. In a Graph, a type that holds it exactly.
  DType dtype = DType::fp32;
  std::int64_t width = 1;
  bool is_quick = false;

  /// It is from a Graph, whose gradient must compute it again to the same bits.
  mutable bool is_settled = false;

  int depth = 0;
  std::uint64_t hash = 0;  ///< Of its structure.
};

/// Checks a node, and fills in what follows from its operands. Every node is made here.
NodePtr make_node(Node node);

/// With a shape of one dimension.
Expr flat(const NodePtr& node);

/// Any elementwise primitive, with broadcasting and promotion.
Expr apply(std::string_view name, std::vector<Expr> operands, const Attributes& attributes = {});

/// A column map or a reduction, of flat rows.
Expr restructure(std::string_view name, const std::vector<Expr>& operands,
                 const Attributes& attributes);

/// The same value under another type of its kind, with no rounding.
Expr retyped(const Expr& x, DType dtype);

/// The type of an operation's result.
DType promoted(std::span<const Expr> operands);

/// The reduction `name` over a dimension. `ties` says that a maximum's gradient goes to the first.
Expr reduce(std::string_view name, const Expr& x, int dim, bool first_of_ties = false);

/// `index` picks the row, if the tensor is a table.
struct InputRow {
  int place;
  DType dtype;
  std::int64_t width;
  bool is_broadcast = false;
  std::optional<Expr> index = {};
  bool wraps = false;
};
Expr input(const InputRow& row);
Expr number(int place);

}  // namespace fusejit::fusion
