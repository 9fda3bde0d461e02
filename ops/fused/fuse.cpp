// Traces a C++ function for each kind of call that it gets, and runs the op of that trace.
#include "fusejit/fuse.hpp"

#include <atomic>

#include "ops/fused/fused_op.hpp"

namespace fusejit {
namespace {

using fusion::Graph;

/// An op, and where in a call it finds each of its arguments.
struct Step {
  Step(const Graph& graph, std::vector<int> inputs, std::vector<int> numbers,
       std::vector<int> outputs)
      : op(&FusedOp::of(graph).op()),
        inputs(std::move(inputs)),
        numbers(std::move(numbers)),
        outputs(std::move(outputs)) {}

  const Op* op;
  std::vector<int> inputs, numbers, outputs;
};

/// All that a trace depends on.
class TraceKey {
 public:
  void add(std::int64_t value) { values_.at(size_++) = value; }
  bool operator==(const std::vector<std::int64_t>& other) const {
    return std::ranges::equal(used(), other);
  }
  std::span<const std::int64_t> used() const { return std::span(values_).first(size_); }

 private:
  std::array<std::int64_t, 4 * Signature::capacity> values_;
  std::size_t size_ = 0;
};

struct Trace {
  std::vector<std::int64_t> key;
  std::vector<Step> steps;  ///< A backward pass has a second for the gradients that are zero.
  std::size_t outputs;
  const Trace* next = nullptr;
};

/// A forward call has no gradients.
struct Arguments {
  Fused::Tensors inputs;
  Fused::Numbers numbers;
  List<Tensor> outputs = {};
  Fused::Gradients gradients = {};
  Fused::Tensors doutputs = {};
  std::span<const std::int64_t> weight_widths = {};
};

bool is_matrix(const ConstTensor& tensor) {
  const Dims &shape = tensor.shape, &strides = tensor.strides;
  const auto is_size = [](std::int64_t size) { return size > 0 && size <= fusion::max_width; };
  if (shape.size() != 2 || !std::ranges::all_of(shape, is_size)) return false;
  return strides.empty() || strides == Dims{shape[1], 1};
}

/// Whether some leading dimension of another input is not in this one.
bool is_broadcast(const Dims& shape, Fused::Tensors others, bool in_forward) {
  for (const auto& other : others) {
    const Dims& its = other ? other->shape : shape;
    if (its.size() > shape.size()) return true;
    for (std::size_t back = 2; !in_forward && back <= its.size(); ++back) {
      if (shape[shape.size() - back] == 1 && its[its.size() - back] != 1) return true;
    }
  }
  return false;
}

std::vector<int> picked(const std::vector<int>& from, const std::vector<int>& places) {
  std::vector<int> result;
  for (const int place : places) result.push_back(from.at(place));
  return result;
}

Call call_of(const Step& step, const Arguments& given) {
  Call call(*step.op);
  const auto inputs = static_cast<int>(given.inputs.size());
  for (const int i : step.inputs)
    call.add(i < inputs ? given.inputs[i] : given.doutputs[i - inputs]);
  for (const int i : step.numbers) call.add(static_cast<float>(given.numbers[i]));
  for (const int i : step.outputs)
    given.gradients.empty() ? call.add(given.outputs[i]) : call.add(given.gradients[i]);
  return call;
}

}  // namespace

struct Fused::State {
  State(std::vector<Parameter> parameters, Tracer tracer)
      : parameters(std::move(parameters)), tracer(std::move(tracer)) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    for (const Trace* at = newest; at != nullptr;) delete std::exchange(at, at->next);
  }

  /// Takes no lock. Two threads may both trace, and then get the same op.
  const Trace& trace_for(const Arguments& given) {
    const TraceKey key = key_of(given);
    for (const Trace* at = newest; at != nullptr; at = at->next) {
      if (key == at->key) return *at;
    }
    auto made = std::make_unique<Trace>(trace(given));
    made->key.assign(key.used().begin(), key.used().end());
    made->next = newest;
    while (!newest.compare_exchange_weak(made->next, made.get())) continue;
    return *made.release();
  }

  const std::vector<Step>& steps_for(const Arguments& given) {
    const Trace& its = trace_for(given);
    if (given.gradients.empty() && given.outputs.size() != its.outputs)
      reject("the fused function has {} output(s), but was given {}", its.outputs,
             given.outputs.size());
    return its.steps;
  }

  /// Gives `use` the inputs as graphs see them, where a weight is one row. Its shape is then lost,
  /// so `widths` has that of its rows.
  template <class Use>
  auto with_flat_weights(Arguments given, Use use) const {
    if (!has_weights) return use(given);
    std::array<std::optional<ConstTensor>, Signature::capacity> inputs;
    std::array<std::int64_t, Signature::capacity> widths{};
    check_counts(given);
    for (std::size_t i = 0; const Parameter parameter : parameters) {
      if (parameter >= Parameter::number) continue;
      auto& its = inputs[i] = given.inputs[i];
      if (parameter == Parameter::weight && its) {
        if (!is_matrix(*its)) reject("the fused function's tensor {} is no contiguous matrix", i);
        widths[i] = its->shape[1];
        its->shape = {its->shape[0] * its->shape[1]};
        its->strides = {};
      }
      ++i;
    }
    given.inputs = {inputs.data(), given.inputs.size()};
    given.weight_widths = widths;
    return use(given);
  }

  void run(const Engine& engine, Stream stream, const Arguments& given, Workspace workspace) {
    with_flat_weights(given, [&](const Arguments& flat) {
      for (const Step& step : steps_for(flat)) call_of(step, flat).run(engine, stream, workspace);
    });
  }

  std::size_t workspace(const Arguments& given) {
    return with_flat_weights(given, [&](const Arguments& flat) {
      std::size_t bytes = 0;
      for (const Step& step : steps_for(flat)) {
        Call call = call_of(step, flat);
        call.check(Call::Kind::shapes);
        if (step.op->workspace) bytes = std::max(bytes, step.op->workspace(call));
      }
      return bytes;
    });
  }

  std::string graph(const Arguments& given) {
    return with_flat_weights(given, [&](const Arguments& flat) {
      const std::vector<Step>& steps = trace_for(flat).steps;
      if (steps.empty()) reject("no gradient is asked for");
      return steps[0].op->graph;
    });
  }

  void check_counts(const Arguments& given) const {
    const auto tensors = static_cast<std::size_t>(
        std::ranges::count_if(parameters, [](Parameter it) { return it < Parameter::number; }));
    if (given.inputs.size() != tensors || given.numbers.size() != parameters.size() - tensors) {
      reject("the fused function takes {} tensor(s) and {} number(s), but was given {} and {}",
             tensors, parameters.size() - tensors, given.inputs.size(), given.numbers.size());
    }
    if (given.gradients.size() + given.doutputs.size() > 2 * Signature::capacity)
      reject("a fused function has at most {} tensors", Signature::capacity);
  }

  TraceKey key_of(const Arguments& given) const {
    check_counts(given);
    TraceKey key;
    for (std::size_t tensor = 0, number = 0; const Parameter parameter : parameters) {
      if (parameter >= Parameter::number) {
        if (const double value = given.numbers[number++]; parameter == Parameter::constant)
          key.add(std::bit_cast<std::int64_t>(value));
        continue;
      }
      const auto& its = given.inputs[tensor++];
      if (its ? its->shape.empty() : parameter != Parameter::optional_tensor)
        reject("the fused function's tensor {} is absent, or has no dimensions", tensor - 1);
      key.add(!its ? -1
                   : its->shape.back() * 512 + static_cast<int>(its->dtype) * 2 +
                         is_broadcast(its->shape, given.inputs, given.gradients.empty()));
      if (parameter == Parameter::weight) key.add(given.weight_widths[tensor - 1]);
    }
    for (const auto& each : given.gradients) key.add(each ? 1 : 0);
    for (const auto& each : given.doutputs) key.add(each ? 3 : 2);
    return key;
  }

  Trace trace(const Arguments& given) const {
    std::vector<Given> arguments;
    for (int tensor = 0, number = 0; const Parameter parameter : parameters) {
      if (parameter >= Parameter::number) {
        arguments.push_back({fusion::number(number), given.numbers[number]});
        ++number;
        continue;
      }
      arguments.emplace_back();
      if (const auto& its = given.inputs[tensor]) {
        const Expr row =
            fusion::input({tensor, its->dtype, its->shape.back(),
                           is_broadcast(its->shape, given.inputs, given.gradients.empty())});
        arguments.back().value =
            parameter == Parameter::weight ? reshape(row, {-1, given.weight_widths[tensor]}) : row;
      }
      ++tensor;
    }
    std::vector<fusion::Output> outputs;
    std::vector<int> places;
    for (const Expr& each : tracer(arguments.data())) {
      places.push_back(static_cast<int>(outputs.size()));
      outputs.push_back({each.node(), each.dtype()});
    }
    const Graph graph = Graph::traced(std::move(outputs));
    if (!given.gradients.empty()) return {{}, backward_steps(graph, given), places.size()};
    return {{}, {{graph, graph.input_places, graph.number_places, places}}, places.size()};
  }

  static std::vector<Step> backward_steps(const Graph& graph, const Arguments& given) {
    if (graph.has_products()) reject("a function with products has no backward pass");
    if (given.gradients.size() != given.inputs.size() ||
        given.doutputs.size() != graph.outputs.size()) {
      reject(
          "the backward pass needs a place for the gradient of each of {} input(s) and {} "
          "output(s)",
          given.inputs.size(), graph.outputs.size());
    }
    std::vector<bool> wanted, present;
    std::vector<int> inputs = graph.input_places, written, others;
    for (const int place : graph.input_places) wanted.push_back(given.gradients[place].has_value());
    for (const auto& each : given.doutputs) {
      inputs.push_back(static_cast<int>(given.inputs.size() + present.size()));
      present.push_back(each.has_value());
    }
    std::vector<Step> steps;
    if (const auto [backward, of] = fusion::gradient(graph, wanted, present, false); backward) {
      written = picked(graph.input_places, of);
      steps.emplace_back(*backward, picked(inputs, backward->input_places),
                         picked(graph.number_places, backward->number_places), written);
    }
    std::vector<fusion::Output> zeros;
    for (int place = 0; place < std::ssize(given.gradients); ++place) {
      const auto& its = given.inputs[place];
      if (!given.gradients[place] || std::ranges::count(written, place) > 0) continue;
      if (!its || its->dtype > DType::bf16)
        reject("the fused function's tensor {} has no gradient", place);
      zeros.push_back({fusion::expand(0.0f, {its->shape.back()}).node(), its->dtype,
                       fusion::Output::Role::sum});
      others.push_back(place);
    }
    if (!zeros.empty())
      steps.emplace_back(Graph(zeros), std::vector<int>(), std::vector<int>(), others);
    return steps;
  }

  const std::vector<Parameter> parameters;
  const Tracer tracer;
  const bool has_weights = std::ranges::count(parameters, Parameter::weight) > 0;
  std::atomic<const Trace*> newest = nullptr;
};

namespace {

/// Checks what the op cannot, since it would sum to any shape.
Arguments for_backward(Fused::Gradients gradients, Fused::Tensors doutputs, Fused::Tensors inputs,
                       Fused::Numbers numbers) {
  if (gradients.empty()) reject("the backward pass needs a place for the gradient of each input");
  for (std::size_t i = 0; i < std::min(gradients.size(), inputs.size()); ++i) {
    const auto& input = inputs[i];
    if (const auto& its = gradients[i]; its && input && its->shape != input->shape)
      reject("gradient {} has shape {}; it must be {}, as its input is", i, to_text(its->shape),
             to_text(input->shape));
  }
  return {inputs, numbers, {}, gradients, doutputs};
}

}  // namespace

Fused::Fused(std::vector<Parameter> parameters, Tracer tracer) {
  if (parameters.size() > Signature::capacity)
    reject("a fused function has at most {} parameters", Signature::capacity);
  state_ = std::make_shared<State>(std::move(parameters), std::move(tracer));
}

void Fused::operator()(const Engine& engine, Stream stream, List<Tensor> outputs, Tensors inputs,
                       Numbers numbers, Workspace workspace) const {
  state_->run(engine, stream, {inputs, numbers, outputs}, workspace);
}

std::size_t Fused::workspace(List<Tensor> outputs, Tensors inputs, Numbers numbers) const {
  return state_->workspace({inputs, numbers, outputs});
}

void Fused::backward(const Engine& engine, Stream stream, Gradients gradients, Tensors doutputs,
                     Tensors inputs, Numbers numbers, Workspace workspace) const {
  state_->run(engine, stream, for_backward(gradients, doutputs, inputs, numbers), workspace);
}

std::size_t Fused::backward_workspace(Gradients gradients, Tensors doutputs, Tensors inputs,
                                      Numbers numbers) const {
  return state_->workspace(for_backward(gradients, doutputs, inputs, numbers));
}

std::string Fused::graph(Tensors inputs, Numbers numbers) const {
  return state_->graph({inputs, numbers});
}

std::string Fused::backward_graph(Gradients gradients, Tensors doutputs, Tensors inputs,
                                  Numbers numbers) const {
  return state_->graph(for_backward(gradients, doutputs, inputs, numbers));
}

std::string Fused::source(std::string_view arch, Tensors inputs, Numbers numbers) const {
  std::string text;
  for (const Program& each :
       FusedOp::of(Graph::parse(graph(inputs, numbers))).programs(Arch::parse(arch)))
    text += each.files->front().text;
  return text;
}

}  // namespace fusejit
