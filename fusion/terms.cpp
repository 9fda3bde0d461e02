#include "fusion/terms.hpp"

#include <algorithm>
#include <numeric>

#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit::fusion {
namespace {

constexpr std::size_t max_terms = 20'000;

/// index = quotient * divisor + remainder, where the remainder may still be large.
Terms::Division separate(const Index& index, std::int64_t divisor) {
  Terms::Division parts{index.constant / divisor, index.constant % divisor};
  for (const auto& [term, factor] : index.factors) {
    if (factor % divisor == 0)
      parts.quotient.factors[term] = factor / divisor;
    else
      parts.remainder.factors[term] = factor;
  }
  return parts;
}

}  // namespace

Index operator+(Index a, const Index& b) {
  for (const auto& [term, factor] : b.factors) a.factors[term] += factor;
  a.constant += b.constant;
  return a;
}

Index operator*(Index a, std::int64_t factor) {
  for (auto& each : a.factors) each.second *= factor;
  a.constant *= factor;
  return a;
}

int Terms::add(Term term) {
  for (const int id : term.operands) {
    const Term& operand = (*this)[id];
    term.loop = std::max(term.loop, operand.loop);
    term.stage = std::max(term.stage, operand.stage);
    term.uses_element |= operand.uses_element;
    term.uses_others |= operand.uses_others;
    term.uses_data |= operand.uses_data;
  }
  const auto [found, is_new] =
      known_.try_emplace({term.code, term.operands, term.loop}, static_cast<int>(size()));
  if (is_new) terms_.push_back(std::move(term));
  if (size() > max_terms)
    reject("the kernel would have over {} expressions; split the function in two", max_terms);
  return found->second;
}

Index Terms::variable(Term term, std::int64_t most) {
  Index index;
  term.most = most;
  if (most > 0) index.factors[add(std::move(term))] = 1;
  return index;
}

int Terms::term_of(const Index& index) {
  if (index.constant == 0 && index.factors.size() == 1 && index.factors.begin()->second == 1)
    return index.factors.begin()->first;
  Term sum;
  sum.by_element.fill(index.constant);
  std::vector<std::string> parts;
  for (const auto& [term, factor] : index.factors) {
    parts.push_back((factor == 1 ? "" : formatted("{} * ", factor)) +
                    formatted("{{{}}}", parts.size()));
    sum.operands.push_back(term);
    for (std::size_t i = 0; i < max_pack; ++i)
      sum.by_element[i] += factor * (*this)[term].by_element[i];
  }
  if (index.constant != 0 || parts.empty()) parts.push_back(std::to_string(index.constant));
  sum.code = join(parts, " + ");
  return add(std::move(sum));
}

std::int64_t Terms::most(const Index& index) const {
  std::int64_t total = index.constant;
  for (const auto& [term, factor] : index.factors) total += factor * (*this)[term].most;
  return total;
}

Terms::Division Terms::divide(const Index& index, std::int64_t divisor) {
  const auto [whole, rest] = separate(index, divisor);
  if (most(rest) < divisor) return {whole, rest};

  // (8 t + i) / 128 is t / 16, since i is below 8.
  std::vector<std::int64_t> factors;
  for (const auto& each : rest.factors) factors.push_back(each.second);
  std::ranges::sort(factors, std::greater());
  for (std::int64_t common = divisor; const std::int64_t factor : factors) {
    common = std::gcd(common, factor);
    const auto [high, low] = separate(rest, common);
    if (common == 1 || most(low) >= common) continue;
    const auto [quotient, remainder] = divide(high, divisor / common);
    return {whole + quotient, remainder * common + low};
  }

  const int dividend = term_of(rest);
  Term quotient{formatted("{{0}} / {}", divisor), {dividend}};
  Term remainder{formatted("{{0}} % {}", divisor), {dividend}};
  for (std::size_t i = 0; i < max_pack; ++i) {
    quotient.by_element[i] = (*this)[dividend].by_element[i] / divisor;
    remainder.by_element[i] = (*this)[dividend].by_element[i] % divisor;
  }
  return {whole + variable(quotient, most(rest) / divisor), variable(remainder, divisor - 1)};
}

}  // namespace fusejit::fusion
