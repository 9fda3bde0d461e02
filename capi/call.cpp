// Holds an op's arguments between runs. Each use makes a Call of them, which does the checks.
#include "ops/core/call.hpp"

#include <algorithm>
#include <cstring>

#include "capi/handles.hpp"
#include "capi/tensor.hpp"
#include "support/overloaded.hpp"
#include "support/text.hpp"

using namespace fusejit;
using namespace fusejit::capi;

namespace {

/// A flag, a type and an activation are their numbers, as in a Spec.
using Option = std::variant<std::monostate, int, float, Communicator>;
using Tensors = std::span<const std::optional<Tensor>>;

Option option_from(const Variable& variable, std::string_view text) {
  const Overloaded convert{
      [](float number) -> Option { return number; },
      [](const std::string& name) -> Option {
        return Spec::bits_of(std::ranges::find(activation_names, name) - activation_names);
      },
      [](auto other) -> Option { return Spec::bits_of(other); }};
  return std::visit(convert, variant_of(variable.parse(text)));
}

}  // namespace

struct fusejit_call {
  fusejit_call(Engine engine, const fusejit_op& handle)
      : engine(std::move(engine)), handle(handle) {
    for (std::size_t i = 0; const fusejit_argument_info& each : handle.arguments) {
      const std::size_t place = handle.places[i++];
      if (*each.default_value != '\0' && variable(place).follows < 0)
        defaults[place] = option_from(variable(place), each.default_value);
      if (each.kind != FUSEJIT_ARGUMENT_TENSOR && each.is_required) needed |= set_of(place);
    }
  }

  const Variable& variable(std::size_t option) const { return its.variables[its.options[option]]; }

  /// Among the tensors or among the options.
  std::size_t place_of(const char* name, fusejit_argument_kind kind) const {
    required(name, "name");
    for (std::size_t i = 0; const fusejit_argument_info& each : handle.arguments) {
      if (*each.name == *name && std::strcmp(each.name, name) == 0 && each.kind == kind)
        return handle.places[i];
      ++i;
    }
    reject_argument(name);
  }

  [[noreturn]] void reject_argument(std::string_view name) const {
    constexpr std::array setters{"tensor", "int",        "float",       "bool",
                                 "dtype",  "activation", "communicator"};
    std::vector<std::string> names;
    for (const fusejit_argument_info& each : handle.arguments) {
      if (each.name == name)
        reject("{} is set by fusejit_call_set_{}", name, setters.at(each.kind));
      names.emplace_back(each.name);
    }
    for (const Signature::Tensor& each : its.tensors) {
      if (each.presence >= 0 && its.variables[each.presence].name == name)
        reject("{} follows from whether {} is set", name, each.name);
    }
    reject_unknown("argument", name, names);
  }

  /// Adds the inputs, the options, and as many outputs as `given` has.
  void fill(Call& call, Tensors given) const {
    within(handle.op.name, [&] {
      for (std::size_t place = 0; place < given.size(); ++place) {
        check_presence(place);
        call.add(given[place]);
      }
      for (std::size_t place = 0; place < options.size(); ++place) add_option(call, place);
    });
  }

  bool exists(std::size_t place) const {
    return handle.sources[place] < 0 || tensors[handle.sources[place]];
  }

  [[noreturn]] void reject_without_source(std::size_t place) const {
    reject("there is no {} without {}", its.tensors[place].name,
           its.tensors[handle.sources[place]].name);
  }

  void check_presence(std::size_t place) const {
    if (tensors[place] && !exists(place)) reject_without_source(place);
    if (!tensors[place] && exists(place) && !its.tensors[place].is_optional)
      reject("{} is not set", its.tensors[place].name);
  }

  void add_option(Call& call, std::size_t place) const {
    const bool is_set = options[place].index() != 0;
    if (!is_set && (needed & set_of(place)) != 0) reject("{} is not set", variable(place).name);
    if (!is_set && variable(place).type == Variable::Type::dtype) {
      for (std::size_t i = 0; const Signature::Tensor& each : its.tensors) {
        const std::optional<Tensor>& tensor = tensors[i++];
        if (tensor && !each.forms.empty() && each.forms[0].type == its.options[place])
          return call.add(tensor->dtype);
      }
    }
    std::visit(Overloaded{[&](std::monostate) { call.skip_option(); },
                          [&](const Communicator& group) { call.add(&group); },
                          [&](auto number) { call.add(number); }},
               is_set ? options[place] : defaults[place]);
  }

  Tensor output(std::size_t place) const {
    Call call(handle.op);
    fill(call, Tensors(tensors).first(its.inputs));
    call.check(Call::Kind::shapes);
    call.settled();
    return within(formatted("{}: {}", handle.op.name, its.tensors[place].name), [&] {
      if (place < its.inputs) reject("it is not an output");
      if (!exists(place)) reject_without_source(place);
      const Signature::Tensor& declared = its.tensors[place];
      if (declared.model >= 0) return *tensors[declared.model];
      const Signature::Form& form = call.form_of(declared);
      Tensor made;
      if (form.fixed || form.type >= 0) made.dtype = call.dtype_of(form);
      if (!form.broadcasts) made.shape = call.shape_of(form);
      if (handle.op.complete_output) handle.op.complete_output(call, place, made);
      return made;
    });
  }

  const Engine engine;
  const fusejit_op& handle;
  const Signature& its = handle.op.signature;
  std::vector<std::optional<Tensor>> tensors{its.tensors.size()};
  std::vector<Option> options{its.options.size()}, defaults{its.options.size()};
  Set needed = 0;                                     ///< The options that have no default.
  std::vector<Tensor> described{its.tensors.size()};  ///< Their shapes are lent to the caller.
};

namespace {

/// Gives `set` the argument's place, and names the op and the argument in its errors.
template <class Setter>
fusejit_status with_argument(fusejit_call* call, const char* name, fusejit_argument_kind kind,
                             Setter set) {
  return guarded([&] {
    within(required(call, "call").handle.op.name, [&] {
      const std::size_t place = call->place_of(name, kind);
      within(name, [&] { set(place); });
    });
  });
}

template <class Make>
fusejit_status set_option(fusejit_call* call, const char* name, fusejit_argument_kind kind,
                          Make make) {
  return with_argument(call, name, kind, [&](std::size_t place) {
    call->options[place] = make(call->variable(place));
  });
}

}  // namespace

fusejit_status fusejit_call_create(const fusejit_engine* engine, const fusejit_op* op,
                                   fusejit_call** call) {
  return create(
      call, [&] { return fusejit_call(required(engine, "engine").engine, required(op, "op")); });
}

void fusejit_call_destroy(fusejit_call* call) { delete call; }

fusejit_status fusejit_call_set_tensor(fusejit_call* call, const char* name,
                                       const fusejit_tensor* tensor) {
  return with_argument(call, name, FUSEJIT_ARGUMENT_TENSOR, [&](std::size_t place) {
    if (tensor != nullptr)
      call->tensors[place] = from_dlpack(tensor);
    else
      call->tensors[place].reset();
  });
}

fusejit_status fusejit_call_set_int(fusejit_call* call, const char* name, int64_t value) {
  return set_option(call, name, FUSEJIT_ARGUMENT_INT, [&](const Variable& option) {
    if (value < option.least || value > option.most)
      reject("it is {}; it must be {} to {}", value, option.least, option.most);
    return static_cast<int>(value);
  });
}

fusejit_status fusejit_call_set_float(fusejit_call* call, const char* name, float value) {
  return set_option(call, name, FUSEJIT_ARGUMENT_FLOAT, [&](const Variable&) { return value; });
}

fusejit_status fusejit_call_set_bool(fusejit_call* call, const char* name, bool value) {
  return set_option(call, name, FUSEJIT_ARGUMENT_BOOL,
                    [&](const Variable&) { return Spec::bits_of(value); });
}

fusejit_status fusejit_call_set_dtype(fusejit_call* call, const char* name, fusejit_dtype value) {
  return set_option(call, name, FUSEJIT_ARGUMENT_DTYPE,
                    [&](const Variable&) { return Spec::bits_of(from_dlpack(value)); });
}

fusejit_status fusejit_call_set_activation(fusejit_call* call, const char* name,
                                           const char* value) {
  return set_option(call, name, FUSEJIT_ARGUMENT_ACTIVATION, [&](const Variable& option) {
    return option_from(option, text_of(value, "value"));
  });
}

fusejit_status fusejit_call_set_communicator(fusejit_call* call, const char* name,
                                             const fusejit_communicator* value) {
  return set_option(call, name, FUSEJIT_ARGUMENT_COMMUNICATOR,
                    [&](const Variable&) { return required(value, "value").communicator; });
}

fusejit_status fusejit_call_describe_output(fusejit_call* call, const char* name,
                                            fusejit_tensor* output) {
  return guarded([&] {
    const std::size_t place = within(required(call, "call").handle.op.name,
                                     [&] { return call->place_of(name, FUSEJIT_ARGUMENT_TENSOR); });
    required(output, "output");
    Tensor& made = call->described[place] = call->output(place);
    made.strides = contiguous_strides(made.shape);
    const std::optional<Tensor>& first = call->tensors[0];
    const fusejit_tensor described{.data = nullptr,
                                   .device_type = FUSEJIT_DEVICE_CUDA,
                                   .device_id = first ? first->device : 0,
                                   .ndim = static_cast<std::int32_t>(made.shape.size()),
                                   .dtype = to_dlpack(made.dtype),
                                   .shape = made.shape.begin(),
                                   .strides = made.strides.begin(),
                                   .byte_offset = 0};
    std::memcpy(output, &described, sizeof described);  // Its real type may be DLTensor.
  });
}

fusejit_status fusejit_call_workspace_size(const fusejit_call* call, size_t* bytes) {
  return guarded([&] {
    // A workspace can depend on alignment. So a tensor with no memory gets an address, too far from
    // the others' for any to overlap, and the call is checked as the real one will be.
    std::array<std::optional<Tensor>, Signature::capacity> placed;
    for (std::uintptr_t i = 0; const auto& each : required(call, "call").tensors) {
      std::optional<Tensor>& copy = placed[i++] = each;
      if (copy && copy->data == nullptr) copy->data = reinterpret_cast<void*>(i << 58);
    }
    Call checked(call->handle.op);
    call->fill(checked, Tensors(placed).first(call->tensors.size()));
    checked.check();
    required(bytes, "bytes") = checked.workspace_bytes();
  });
}

fusejit_status fusejit_call_run(const fusejit_call* call, void* stream, void* workspace,
                                size_t workspace_bytes) {
  return guarded([&] {
    Call checked(required(call, "call").handle.op);
    call->fill(checked, call->tensors);
    checked.run(call->engine, static_cast<Stream>(stream), {workspace, workspace_bytes});
  });
}
