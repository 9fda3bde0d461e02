/// Any function of rows as one kernel, and its gradient as another.
#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "fusejit/engine.hpp"
#include "fusejit/expr.hpp"

namespace fusejit {

/// A float parameter of a fused function. Its value is not baked in.
struct Number : Expr {
  explicit Number(const Expr& value) : Expr(value) {}
};

/// A contiguous tensor of [outputs, inputs], for `linear`. All rows share it.
struct Weight : Expr {
  explicit Weight(const Expr& value) : Expr(value) {}
};

/// `{a, b}` or a container, for the length of a call.
template <class T>
struct List : std::span<const T> {
  using std::span<const T>::span;
  List(const std::initializer_list<T>& items) : std::span<const T>(items.begin(), items.size()) {}
};

/// A fused function. Any thread may call it, and copies share what they have traced.
///
/// A tensor's last dimension is its row, and its leading dimensions broadcast as in PyTorch. An
/// output has all of those and then its Expr's width, and may overlap nothing. But it may be an
/// input of its type and shape, if each thread reads only the columns of that which it writes.
class FUSEJIT_API Fused {
 public:
  /// The function's tensors, and then its other parameters, each in order.
  using Tensors = List<std::optional<ConstTensor>>;
  using Numbers = List<double>;
  using Gradients = List<std::optional<Tensor>>;

  /// Launches the function. The first call with these types and widths traces it, and fetches or
  /// compiles its kernel.
  void operator()(const Engine& engine, Stream stream, List<Tensor> outputs, Tensors inputs,
                  Numbers numbers = {}, Workspace workspace = {}) const;

  /// The bytes of workspace: 0 unless it has products, or reduces over groups of several sizes.
  std::size_t workspace(List<Tensor> outputs, Tensors inputs, Numbers numbers = {}) const;

  /// Writes each of `gradients` that is there, which has its input's shape and type. An output that
  /// went unused has no gradient in `doutputs`.
  void backward(const Engine& engine, Stream stream, Gradients gradients, Tensors doutputs,
                Tensors inputs, Numbers numbers = {}, Workspace workspace = {}) const;
  std::size_t backward_workspace(Gradients gradients, Tensors doutputs, Tensors inputs,
                                 Numbers numbers = {}) const;

  /// Each pass's graph, which Manifest::add_graph takes, and the CUDA for an architecture. These
  /// read only the tensors' types and shapes.
  std::string graph(Tensors inputs, Numbers numbers = {}) const;
  std::string backward_graph(Gradients gradients, Tensors doutputs, Tensors inputs,
                             Numbers numbers = {}) const;
  std::string source(std::string_view arch, Tensors inputs, Numbers numbers = {}) const;

 private:
  template <class Function>
  friend Fused fuse(Function function);
  struct State;

  enum class Parameter : std::uint8_t { tensor, optional_tensor, weight, number, constant };

  /// What a trace gives a parameter.
  struct Given {
    std::optional<Expr> value;
    double constant = 0;
  };
  using Tracer = std::function<std::vector<Expr>(const Given*)>;

  Fused(std::vector<Parameter> parameters, Tracer tracer);

  template <class T>
  static constexpr Parameter parameter_of =
      std::is_same_v<T, Expr>                  ? Parameter::tensor
      : std::is_same_v<T, std::optional<Expr>> ? Parameter::optional_tensor
      : std::is_same_v<T, Weight>              ? Parameter::weight
      : std::is_same_v<T, Number>              ? Parameter::number
                                               : Parameter::constant;

  template <class T>
  static T argument(const Given& given) {
    if constexpr (parameter_of<T> == Parameter::constant) {
      static_assert(
          std::is_integral_v<T>,
          "a parameter is an Expr, an optional one, a Weight, a Number, an integer or a bool");
      return static_cast<T>(given.constant);
    } else if constexpr (parameter_of<T> == Parameter::optional_tensor) {
      return given.value;
    } else {
      return T(given.value.value());  // NOLINT(bugprone-unchecked-optional-access)
    }
  }

  static std::vector<Expr> as_list(const Expr& output) { return {output}; }
  static std::vector<Expr> as_list(std::vector<Expr> outputs) { return outputs; }
  template <class... Exprs>
  static std::vector<Expr> as_list(const std::tuple<Exprs...>& outputs) {
    return std::apply([](const auto&... each) { return std::vector<Expr>{each...}; }, outputs);
  }

  template <class Result, class... Parameters>
  static Fused of(std::function<Result(Parameters...)> function) {
    return {{parameter_of<std::decay_t<Parameters>>...}, [function](const Given* given) {
              return [&]<std::size_t... i>(std::index_sequence<i...>) {
                return as_list(function(argument<std::decay_t<Parameters>>(given[i])...));
              }(std::index_sequence_for<Parameters...>());
            }};
  }

  std::shared_ptr<State> state_;
};

/// Makes a function of rows one kernel, and its gradient another.
///
/// `function` takes an Expr or a Weight for each tensor, a Number for each float, and any integers
/// or bools, which are baked in. It returns an Expr, or a tuple or vector of them. It is called
/// once for each set of types, widths and integers, so what it captures must not change.
template <class Function>
Fused fuse(Function function) {
  return Fused::of(std::function{std::move(function)});
}

}  // namespace fusejit
