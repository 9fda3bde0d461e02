/// The scalar expressions of one kernel, and the arithmetic on column numbers among them.
///
/// A kernel's threads take *packs* of adjacent columns. `t` counts the packs of a row, `i` the
/// elements of a pack, and `g` the groups that a row is cut into.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace fusejit::fusion {

inline constexpr int max_pack = 8;

struct Term {
  std::string code;  ///< With {0} for its first operand.
  std::vector<int> operands = {};
  std::string_view type = "int";

  /// The loop that it belongs to, or -1 if it is the same for a whole row or group.
  int loop = -1;
  int stage = 0;  ///< How many reductions, one after another, it must wait for.
  int load = -1;  ///< The one that it is an element of.

  // Of a column number, which is never negative.
  std::int64_t most = 0;
  bool uses_element = false;
  bool uses_others = false;  ///< Anything but `i`.
  bool uses_data = false;
  std::array<std::int64_t, max_pack> by_element = {};  ///< Its values, if it uses only `i`.
};

/// A column number: a sum of terms, each with a positive factor, and a constant.
struct Index {
  Index(std::int64_t constant = 0) : constant(constant) {}

  friend Index operator+(Index a, const Index& b);
  friend Index operator*(Index a, std::int64_t factor);
  auto operator<=>(const Index&) const = default;

  std::map<int, std::int64_t> factors;
  std::int64_t constant;
};

class Terms {
 public:
  const Term& operator[](int id) const { return terms_[static_cast<std::size_t>(id)]; }
  std::size_t size() const { return terms_.size(); }

  /// The number of an equal term, or of a new one. It inherits its operands' loop, stage and uses.
  int add(Term term);

  /// A term that takes the values from 0 to `most`.
  Index variable(Term term, std::int64_t most);

  int term_of(const Index& index);
  std::int64_t most(const Index& index) const;

  struct Division {
    Index quotient, remainder;
  };

  /// As simple as the ranges allow. That is what keeps a pack's elements adjacent through a slice.
  Division divide(const Index& index, std::int64_t divisor);

 private:
  std::vector<Term> terms_;
  std::map<std::tuple<std::string, std::vector<int>, int>, int> known_;
};

}  // namespace fusejit::fusion
