// Binds every op in the registry. Each takes its inputs, its options and then any outputs that the
// caller gives.
#include <memory_resource>

#include "native/array.hpp"
#include "support/text.hpp"

namespace fusejit::python {
namespace {

using Type = Variable::Type;

/// Who makes a call, and so what it declines. library/_dispatch.py has the same numbers.
enum class Caller : std::uint8_t {
  user,        ///< Declines whatever torch has to see: gradients, tracing and tensor subclasses.
  autograd,    ///< The same but for gradients, which it attaches afterwards.
  dispatcher,  ///< Has seen all of those.
};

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
bool add_option(Call& call, const Variable& option, nb::handle object) {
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
  const std::optional<DType> dtype = Torch::get()->dtype_of(object);
  dtype ? call.add(*dtype) : call.skip_option();
  return dtype || object.is_none();
}

/// One call of an op: it reads the arguments, makes the outputs and launches on torch's stream. It
/// always declines what the C++ op has no words for, such as CPU tensors.
class TorchCall {
 public:
  TorchCall(const Op& op, const Torch& torch, Caller caller, const nb::tuple& given)
      : call_(op), its_(op.signature), torch_(torch), caller_(caller), given_(given) {}

  nb::object run() {
    if (caller_ != Caller::dispatcher && torch_.is_watched()) return nb::not_implemented();
    for (std::size_t i = 0; i < its_.inputs; ++i) {
      if (!read(i, next())) return nb::not_implemented();
      add(i);
    }
    std::optional<Communicator> communicator;
    for (const int variable : its_.options) {
      const Variable& option = its_.variables[variable];
      const nb::handle object = next();
      if (option.type == Type::communicator && PyLong_Check(object.ptr())) {
        call_.add(
            &std::as_const(communicator.emplace(communicator_of(nb::cast<std::int64_t>(object)))));
      } else if (!add_option(call_, option, object)) {
        return nb::not_implemented();
      }
    }
    for (std::size_t i = its_.inputs; used_ < given_.size(); ++i) {
      if (!read(i, next())) return nb::not_implemented();
    }
    call_.check();
    if (call_.op().wants_copy) copy_slow_inputs();
    for (std::size_t i = its_.inputs; i < its_.tensors.size(); ++i) {
      if (!arrays_[i].owner && call_.is_wanted(its_.tensors[i]))
        arrays_[i] = allocate(its_.tensors[i]);
      add(i);
    }
    launch_on_torch(torch_, call_, arrays_[0]);
    for (Set left = overwritten_; left != 0; left &= left - 1)
      torch_.mark_changed(arrays_[std::countr_zero(left)].owner);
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
    if (declared.is_written) overwritten_ |= set_of(index);
    Array& array = arrays_[index];
    return (caller_ == Caller::dispatcher ? torch_.is_tensor(object)
                                          : torch_.is_plain_tensor(object)) &&
           (caller_ != Caller::user || !torch_.needs_gradient(object)) &&
           torch_.read(object, array) && array.on_gpu && array.typed && array.shaped;
  }

  void add(std::size_t index) {
    arrays_[index].owner ? call_.add(arrays_[index]) : call_.add(std::nullopt);
  }

  Array allocate(const Signature::Tensor& output) const {
    if (output.model >= 0) return torch_.empty_like(arrays_[output.model], output.keeps_layout);
    const Signature::Form& form = call_.form_of(output);
    return torch_.empty(arrays_[0], call_.shape_of(form), call_.dtype_of(form));
  }

  void copy_slow_inputs() {
    for (std::size_t i = 0; i < its_.inputs; ++i) {
      if (!arrays_[i].owner || !call_.op().wants_copy(call_, call_.tensor(i))) continue;
      const int model = its_.tensors[i].model;
      Array copy =
          model >= 0 ? torch_.empty_like(arrays_[model], true) : torch_.empty_like(arrays_[i]);
      copy.owner.attr("copy_")(arrays_[i].owner.attr("detach")());
      call_.replace(i, arrays_[i] = std::move(copy));
    }
  }

  Call call_;
  const Signature& its_;
  const Torch& torch_;
  Caller caller_;
  const nb::tuple& given_;
  std::size_t used_ = 0;
  Set overwritten_ = 0;
  std::array<std::byte, Signature::capacity * sizeof(Array)> room_;
  std::pmr::monotonic_buffer_resource stack_{room_.data(), room_.size()};
  std::pmr::vector<Array> arrays_{its_.tensors.size(), &stack_};
};

/// Fills in and checks a call whose tensors are (dtype, shape). It refers to those that this gives.
std::vector<ConstTensor> add_examples(Call& call, const nb::tuple& given, bool is_on_gpu) {
  const Signature& its = call.op().signature;
  const std::string& name = call.op().name;
  const Torch& torch = *Torch::get();
  std::vector<ConstTensor> tensors(given.size());
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (i >= its.inputs && i < its.inputs + its.options.size()) {
      const Variable& option = its.variables[its.options[i - its.inputs]];
      if (!add_option(call, option, given[i]))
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

void launch_on_torch(const Torch& torch, Call& call, const Array& like) {
  if (call.op().workspace) call.check();
  const std::size_t bytes = call.workspace_bytes();
  // Torch reuses this memory only in stream order.
  std::optional<Array> room;
  if (bytes > 0) room = torch.empty(like, {bytes}, DType::uint8);
  const Engine& engine = current_engine();
  Stream stream = torch.current_stream(like.device);
  without_gil([&] { call.run(engine, stream, {room ? room->data : nullptr, bytes}); });
}

void bind_ops(nb::module_& module) {
  nb::dict ops, activations;
  for (const Op* op : all_ops()) {
    ops[op->name.c_str()] = nb::cpp_function([op](std::uint8_t caller, const nb::tuple& given) {
      const Torch* torch = Torch::get();
      if (torch == nullptr) return nb::object(nb::not_implemented());
      return TorchCall(*op, *torch, static_cast<Caller>(caller), given).run();
    });
  }
#define FUSEJIT_FORMULAS(name, value, slope) activations[#name] = nb::make_tuple(value, slope);
  FUSEJIT_ACTIVATIONS(FUSEJIT_FORMULAS)
  module.attr("ops") = ops;
  module.attr("activations") = activations;
  module.def("describe_op", describe);
  module.def("describe_call", describe_call);
  module.def("plan_outputs", plan_outputs);
}

}  // namespace fusejit::python
