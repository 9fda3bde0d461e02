#include "ops/core/signature.hpp"

#include <algorithm>
#include <cmath>

#include "support/error.hpp"
#include "support/text.hpp"
#include "support/value.hpp"

namespace fusejit {
namespace {

using Type = Variable::Type;

/// In the order of Type.
constexpr std::string_view option_types[]{"int",   "float",      "bool",
                                          "dtype", "activation", "communicator"};

template <class Named>
int index_of(const std::vector<Named>& list, std::string_view name) {
  const auto found = std::ranges::find(list, name, &Named::name);
  return found == list.end() ? -1 : static_cast<int>(found - list.begin());
}

Signature::Names names_of(const auto& list) {
  for (Signature::Names names;; names.multiplier += 0x3C6E'F372) {
    for (auto i = static_cast<std::uint8_t>(list.size()); i-- > 0;)
      names.places[names.slot(names.hashes.at(i) = Name::hash_of(list[i].name))] = i;
    const auto is_found = [&](auto hash) {
      return names.hashes[names.places[names.slot(hash)]] == hash;
    };
    if (std::ranges::all_of(std::span(names.hashes).first(list.size()), is_found)) return names;
  }
}

/// Reads a signature's text into it.
class SignatureParser {
 public:
  explicit SignatureParser(Signature& signature) : its_(signature), rest_(signature.text) {
    while (!trim(rest_).empty()) read_line();
    for (const auto& [place, model] : models_) its_.tensors[place].model = its_.place_of(model);
  }

 private:
  bool take(std::string_view token) {
    rest_ = trim(rest_);
    const bool found = rest_.starts_with(token);
    if (found) rest_.remove_prefix(token.size());
    return found;
  }

  std::string_view word() {
    rest_ = trim(rest_);
    const std::string_view found(rest_.begin(), std::ranges::find_if_not(rest_, is_word_char));
    if (found.empty()) reject("the signature needs a word before '{}'", rest_);
    rest_.remove_prefix(found.size());
    return found;
  }

  int number() { return std::stoi(std::string(word())); }

  template <class Item>
  static void append(std::vector<Item>& list, Item item) {
    if (list.size() >= Signature::capacity)
      reject("a signature has at most {0} tensors and {0} variables", Signature::capacity);
    list.push_back(std::move(item));
  }

  int variable(std::string_view name, Type type) {
    if (index_of(its_.variables, name) < 0) append(its_.variables, {std::string(name)});
    const int found = index_of(its_.variables, name);
    its_.variables[static_cast<std::size_t>(found)].type = type;
    return found;
  }

  void read_line() {
    const bool is_output = take("->");
    Signature::Tensor read{std::string(word()), {}};
    read.is_optional = take("?");
    read.is_written = take("!") || is_output;
    if (!take(":")) reject("the signature needs a colon after '{}'", read.name);
    const std::string_view line = trim(rest_.substr(0, rest_.find('\n')));
    if (const auto* type = std::ranges::find(option_types, line); type != std::end(option_types)) {
      its_.options.push_back(variable(read.name, static_cast<Type>(type - option_types)));
      take(line);
      return;
    }
    const std::size_t known = its_.variables.size();
    if (take("like "))
      models_.emplace_back(its_.tensors.size(), word());
    else
      read_forms(read.forms);
    if (is_output && its_.variables.size() > known)
      reject("the type and sizes of {} must follow from the inputs", read.name);
    if (take("; same layout")) read.keeps_layout = true;
    if (take("; if ")) read.presence = variable(word(), Type::boolean);
    for (bool more = take("; over "); more; more = take(","))
      read.over |= set_of(its_.place_of(word()));
    append(its_.tensors, std::move(read));
    if (!is_output) its_.inputs = its_.tensors.size();
  }

  void read_forms(std::vector<Signature::Form>& forms) {
    Signature::Form form;
    if (!trim(rest_).starts_with('[')) {
      const std::string_view type = word();
      if (type.ends_with("dtype"))
        form.type = variable(type, Type::dtype);
      else
        form.fixed = parse_dtype(type);
    }
    form.broadcasts = take("[*");
    form.has_rows = form.broadcasts || take("[...");
    while (take("[") || take(",")) {
      if (trim(rest_).find_first_of("0123456789") == 0) {
        form.dimensions.push_back({.variable = -1, .plus = number()});
        continue;
      }
      Signature::Dimension dimension{variable(word(), Type::integer)};
      if (take("?")) form.with |= set_of(dimension.variable);
      if (take("*")) dimension.times = number();
      if (take("-")) dimension.plus = -number();
      if (take("/")) dimension.per = number();
      form.dimensions.push_back(dimension);
    }
    if (!take("]")) reject("the signature needs a ] before '{}'", rest_);
    if (form.with != 0) {
      Signature::Form& shorter = forms.emplace_back(form);
      std::swap(shorter.with, shorter.without);
      std::erase_if(shorter.dimensions,
                    [&](auto it) { return it.variable >= 0 && form.with & set_of(it.variable); });
    }
    if (take("if ")) form.with |= set_of(variable(word(), Type::boolean));
    forms.push_back(std::move(form));
    if (take("|")) read_forms(forms);
  }

  Signature& its_;
  std::string_view rest_;
  std::vector<std::pair<std::size_t, std::string_view>> models_;  ///< One may come after its copy.
};

}  // namespace

Signature::Signature(std::string source, std::vector<Variable> parameters)
    : text(std::move(source)), variables(std::move(parameters)), params(variables.size()) {
  const SignatureParser parser(*this);
  for (std::size_t i = 0; Tensor & tensor : tensors) {
    if (tensor.presence < 0) tensor.presence = index_of(variables, tensor.name);
    written |= Set{tensor.is_written} << i++;
  }
  for (Variable& variable : variables) variable.follows = index_of(variables, variable.fallback);
  tensor_names = names_of(tensors);
  variable_names = names_of(variables);
}

int Signature::place_of(std::string_view tensor) const {
  if (const int found = index_of(tensors, tensor); found >= 0) return found;
  reject("the signature has no tensor '{}'", tensor);
}

std::vector<std::string> Variable::choices() const {
  std::vector<std::string> names;
  for (std::size_t i = 0; type == Type::activation && i < std::size(activation_names); ++i) {
    if ((activations & set_of(i)) != 0) names.emplace_back(activation_names[i]);
  }
  return names;
}

Value Variable::parse(std::string_view text) const {
  text = trim(text);
  if (type == Type::boolean) return parse_bool(text);
  if (type == Type::dtype) return parse_dtype(text);
  if (type == Type::real) {
    if (const auto number = parse_number<float>(text)) return *number;
    reject("'{}' is not a number that fp32 can hold, such as 0.5 or 1e-5", text);
  }
  if (type == Type::activation) {
    // Messages show it in quotes, and get pasted back.
    if (text.size() > 1 && text.front() == '"' && text.back() == '"')
      text = text.substr(1, text.size() - 2);
    if (std::ranges::count(choices(), lower(text)) > 0) return lower(text);
    reject_unknown(name, lower(text), choices());
  }
  // Spreadsheets and some JSON writers turn 4096 into 4096.0.
  const auto number = parse_number<double>(text);
  if (!number || std::trunc(*number) != *number || std::abs(*number) > 0x1p53)
    reject("'{}' is not a whole number", text);
  return static_cast<std::int64_t>(*number);
}

}  // namespace fusejit
