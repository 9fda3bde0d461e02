// Binds every op in the registry. Each takes its inputs, its options and then any outputs that the
// caller gives.
#include <memory_resource>

#include "native/foreign.hpp"
#include "support/text.hpp"

namespace fusejit::python {
namespace {

using Type = Variable::Type;

template <class Scalar>
bool add_scalar(Call& call, nb::handle object) {
  // A symbolic number must reach the dispatcher as it is.
  const bool is_number = PyFloat_Check(object.ptr()) || PyLong_Check(object.ptr());
  Scalar value{};
  if (!nb::try_cast(object, value, /*convert=*/is_number)) return false;
  call.add(value);
  return true;
}

/// False if the object is not simply a value of the option's type.
bool add_option(Call& call, const Variable& option, nb::handle object, const auto& library) {
  if (option.type == Type::real) return add_scalar<float>(call, object);
  if (option.type == Type::boolean) return add_scalar<bool>(call, object);
  if (option.type == Type::activation) {
    std::string_view name;
    if (!nb::try_cast(object, name)) return false;
    const auto* found = std::ranges::find(activation_names, name);
    if (found == std::end(activation_names))
      within(call.op().name, [&] { reject_unknown(option.name, name, option.choices()); });
    call.add(found - activation_names);
    return true;
  }
  if (option.type != Type::dtype) return add_scalar<int>(call, object);
  const std::optional<DType> dtype = library.dtype_of(object);
  dtype ? call.add(*dtype) : call.skip_option();
  return dtype || object.is_none();
}

/// One call of an op: it reads the arguments, makes the outputs and launches on the stream of the
/// arrays' library.
template <class Arrays>
class OpCall {
 public:
  OpCall(const Op& op, Arrays library, const nb::tuple& given)
      : call_(op), its_(op.signature), library_(std::move(library)), given_(given) {}

  nb::object run() {
    for (std::size_t i = 0; i < its_.inputs; ++i) {
      if (const nb::handle object = next(); !read(i, object))
        return library_.decline(object, its_.tensors[i].name);
      add(i);
    }
    std::optional<Communicator> communicator;
    for (const int variable : its_.options) {
      const Variable& option = its_.variables[variable];
      const auto object = library_.as_option(next());
      if (option.type == Type::communicator && PyLong_Check(object.ptr())) {
        call_.add(
            &std::as_const(communicator.emplace(communicator_of(nb::cast<std::int64_t>(object)))));
      } else if (!add_option(call_, option, object, library_)) {
        return library_.decline(object, option.name);
      }
    }
    for (std::size_t i = its_.inputs; used_ < given_.size(); ++i) {
      if (const nb::handle object = next(); !read(i, object))
        return library_.decline(object, its_.tensors[i].name);
    }
    call_.check();
    if (call_.op().wants_copy) copy_slow_inputs();
    for (std::size_t i = its_.inputs; i < its_.tensors.size(); ++i) {
      if (!arrays_[i].owner && call_.is_wanted(its_.tensors[i]))
        arrays_[i] = allocate(its_.tensors[i]);
      add(i);
    }
    library_.launch(call_, arrays_[0]);
    for (Set left = overwritten_; left != 0; left &= left - 1)
      library_.mark_changed(arrays_[std::countr_zero(left)].owner);
    const auto outputs = std::span(arrays_).subspan(its_.inputs);
    if (outputs.size() == 1) return outputs[0].owner;
    nb::object tuple = nb::steal(PyTuple_New(std::ssize(outputs)));
    for (Py_ssize_t i = 0; const Array& each : outputs)
      PyTuple_SetItem(tuple.ptr(), i++, Py_NewRef(each.owner ? each.owner.ptr() : Py_None));
    return tuple;
  }

 private:
  nb::handle next() {
    if (used_ == given_.size()) throw nb::type_error("the op needs more arguments");
    return PyTuple_GetItem(given_.ptr(), static_cast<Py_ssize_t>(used_++));
  }

  bool read(std::size_t index, nb::handle object) {
    const Signature::Tensor& declared = its_.tensors.at(index);
    if (object.is_none()) return declared.is_optional || index >= its_.inputs;
    if (!library_.read(object, declared.name, arrays_[index])) return false;
    if (declared.is_written) {
      library_.check_writable(arrays_[index], declared.name);
      overwritten_ |= set_of(index);
    }
    return true;
  }

  void add(std::size_t index) {
    arrays_[index].owner ? call_.add(arrays_[index]) : call_.add(std::nullopt);
  }

  Array allocate(const Signature::Tensor& output) {
    if (output.model >= 0) return library_.empty_like(arrays_[output.model], output.keeps_layout);
    const Signature::Form& form = call_.form_of(output);
    return library_.empty(arrays_[0], call_.shape_of(form), call_.dtype_of(form));
  }

  void copy_slow_inputs() {
    for (std::size_t i = 0; i < its_.inputs; ++i) {
      if (!arrays_[i].owner || !call_.op().wants_copy(call_, call_.tensor(i))) continue;
      const int model = its_.tensors[i].model;
      call_.replace(i,
                    arrays_[i] = library_.copy(arrays_[i], model >= 0 ? &arrays_[model] : nullptr));
    }
  }

  Call call_;
  const Signature& its_;
  Arrays library_;
  const nb::tuple& given_;
  std::size_t used_ = 0;
  Set overwritten_ = 0;
  std::array<std::byte, Signature::capacity * sizeof(Array)> room_;
  std::pmr::monotonic_buffer_resource stack_{room_.data(), room_.size()};
  std::pmr::vector<Array> arrays_{its_.tensors.size(), &stack_};
};

bool has_foreign_array(const Signature& its, const nb::tuple& given, const Torch& torch) {
  for (std::size_t i = 0; const nb::handle object : given) {
    const bool is_option = i >= its.inputs && i < its.inputs + its.options.size();
    if (!is_option && !torch.is_tensor(object) && has_dlpack(object)) return true;
    ++i;
  }
  return false;
}

/// NotImplemented if the call needs torch.
nb::object call_op(const Op& op, Caller caller, const nb::tuple& given) {
  if (const Torch* torch = Torch::get()) [[likely]] {
    nb::object result = caller != Caller::dispatcher && torch->is_watched()
                            ? nb::object(nb::not_implemented())
                            : OpCall(op, TorchArrays{*torch, caller}, given).run();
    if (!result.is(Py_NotImplemented) || !has_foreign_array(op.signature, given, *torch))
      return result;
  }
  return OpCall(op, ForeignArrays(op.name), given).run();
}

/// Fills in and checks a call whose tensors are (dtype, shape). It refers to those that this gives.
std::vector<ConstTensor> add_examples(Call& call, const nb::tuple& given, bool is_on_gpu) {
  const Signature& its = call.op().signature;
  const std::string& name = call.op().name;
  const Torch& torch = *Torch::get();
  std::vector<ConstTensor> tensors(given.size());
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (i >= its.inputs && i < its.inputs + its.options.size()) {
      const Variable& option = its.variables[its.options[i - its.inputs]];
      if (!add_option(call, option, given[i], torch))
        reject("{}: {} cannot be {}", name, option.name, nb::repr(given[i]).c_str());
    } else if (given[i].is_none()) {
      call.add(std::nullopt);
    } else {
      const std::optional<DType> dtype = torch.dtype_of(given[i][0]);
      if (!dtype) {
        const Signature::Tensor& tensor =
            its.tensors.at(i < its.inputs ? i : i - its.options.size());
        const auto fixed = tensor.forms.empty() ? std::nullopt : tensor.forms[0].fixed;
        reject("{}: {} is {}; it must be {}", name, tensor.name,
               nb::str(nb::object(given[i][0])).c_str(),
               fixed ? name_of(*fixed) : "fp32, fp16 or bf16");
      }
      tensors[i].dtype = *dtype;
      for (const nb::handle size : given[i][1])
        tensors[i].shape.push_back(nb::cast<std::int64_t>(size));
      call.add(tensors[i]);
    }
  }
  call.check(is_on_gpu ? Call::Kind::shapes : Call::Kind::cpu_shapes);
  return tensors;
}

/// The op and its parameters, as a manifest takes them.
std::string describe_call(std::string_view name, const nb::tuple& given) {
  Call call(find_op(name));
  const auto tensors = add_examples(call, given, true);
  return formatted("{} {}", name, to_text(call.settled().params()));
}

/// Says how to make each output from the inputs' sizes. So symbolic sizes can be checked by an
/// example, and still give symbolic outputs. The stub file has the result's form.
nb::list plan_outputs(std::string_view name, const nb::tuple& given, bool is_on_gpu) {
  Call call(find_op(name));
  const Signature& its = call.op().signature;
  const Torch& torch = *Torch::get();
  const auto tensors = add_examples(call, given, is_on_gpu);
  call.settled();

  nb::list outputs;
  for (const Signature::Tensor& output : std::span(its.tensors).subspan(its.inputs)) {
    if (!call.is_wanted(output)) {
      outputs.append(nb::none());
    } else if (output.model >= 0) {
      outputs.append(nb::make_tuple(torch.dtype(tensors[output.model].dtype), output.model, 0,
                                    nb::list(), output.keeps_layout));
    } else {
      const Signature::Form& form = call.form_of(output);
      nb::list sizes;
      for (const Signature::Dimension& each : form.dimensions) {
        const Call::Origin from = call.origin(each.variable);
        sizes.append(nb::make_tuple(from.tensor, -from.axis, each.plus, each.per * from.times));
      }
      const Call::Origin rows = form.has_rows ? call.rows_origin() : Call::Origin{0, 0xFF, 0};
      outputs.append(
          nb::make_tuple(torch.dtype(call.dtype_of(form)), rows.tensor, rows.axis, sizes, false));
    }
  }
  return outputs;
}

/// What library/_op.py makes its operators from.
nb::tuple describe(std::string_view name) {
  constexpr std::array torch_types{"int", "float", "bool", "ScalarType?", "str", "int"};
  const Op& op = find_op(name);
  const Signature& its = op.signature;
  nb::dict inputs, outputs;
  for (const Signature::Tensor& each : std::span(its.tensors).first(its.inputs))
    inputs[each.name.c_str()] = each.is_written    ? "Tensor(a!)"
                                : each.is_optional ? "Tensor?"
                                                   : "Tensor";
  for (const int option : its.options)
    inputs[its.variables[option].name.c_str()] =
        torch_types.at(static_cast<std::size_t>(its.variables[option].type));
  for (const Signature::Tensor& each : std::span(its.tensors).subspan(its.inputs))
    outputs[each.name.c_str()] = each.presence < 0 ? "" : its.variables[each.presence].name;
  return nb::make_tuple(inputs, outputs, op.gradient, op.takes_out, static_cast<bool>(op.group));
}

}  // namespace

void bind_ops(nb::module_& module) {
  nb::dict ops, activations;
  for (const Op* op : all_ops()) {
    ops[op->name.c_str()] = nb::cpp_function([op](std::uint8_t caller, const nb::tuple& given) {
      return call_op(*op, static_cast<Caller>(caller), given);
    });
  }
#define FUSEJIT_FORMULAS(name, value, slope) activations[#name] = nb::make_tuple(value, slope);
  FUSEJIT_ACTIVATIONS(FUSEJIT_FORMULAS)
  module.attr("ops") = ops;
  module.attr("activations") = activations;
  module.def(
      "usual_dtype_name",
      [](nb::handle object) {
        const std::optional<DType> dtype = dtype_named(object);
        return dtype ? nb::str(usual_name(*dtype)) : nb::object(nb::none());
      },
      nb::arg().none());
  module.def("describe_op", describe);
  module.def("describe_call", describe_call);
  module.def("plan_outputs", plan_outputs);
}

}  // namespace fusejit::python
