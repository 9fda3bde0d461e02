// The part of a Call that checks its tensors' memory, and runs the op.
#include "ops/core/launcher.hpp"

namespace fusejit {

bool Call::is_idle() const {
  const auto outputs = std::span(tensors_).first(count_).subspan(op_->signature.inputs);
  return !op_->group && std::ranges::all_of(outputs, &Operand::empty);
}

void Call::check_memory(Workspace workspace) {
  const std::size_t bytes = workspace_bytes();
  const auto& declared = op_->signature.tensors;
  const auto room = reinterpret_cast<std::uintptr_t>(workspace_ = workspace.data);
  if (bytes > 0 && (workspace.bytes < bytes || room == 0 || room % 16 != 0)) {
    reject("the workspace is {} bytes at {}; it must be {} bytes, aligned to 16", workspace.bytes,
           static_cast<const void*>(workspace.data), bytes);
  }
  for (std::size_t i = 0, placed = 0; i < count_; ++i) {
    const Operand& tensor = tensors_[i];
    const std::string& name = declared[i].name;
    if (device_ == current_device) device_ = tensors_[placed = i].device();
    if (tensor.device() != device_ && tensor.device() != current_device) {
      reject("{} is on device {}, but {} is on device {}", declared[placed].name, device_, name,
             tensor.device());
    }
    if (bytes > 0 && tensor.spans(room, room + bytes))
      reject("the workspace overlaps {} in memory", name);
    if (!declared[i].is_written) continue;
    if (!tensor.contiguous() && !tensor.has_distinct_elements()) {
      reject("{} has shape {} and strides {}, so its elements overlap; an output's must not", name,
             to_text(tensor.shape()), to_text(tensor.tensor().strides));
    }
    for (std::size_t other = 0; other < count_; ++other) {
      if (other != i && tensor.overlaps(tensors_[other]) &&
          ((declared[i].over & set_of(other)) == 0 || !tensor.is_part_of(tensors_[other])))
        reject("{} overlaps {} in memory", name, declared[other].name);
    }
  }
}

[[gnu::flatten]] void Call::run(const Engine& engine, Stream stream, Workspace workspace) {
  check();
  std::pair place(&engine, current_device);
  within(op_->name, [&] {
    check_memory(workspace);
    place = op_->group ? op_->group(*this) : std::pair(&engine, device_);
  });
  if (is_idle())
    settled();  // A launch would have checked the parameters.
  else
    op_->run(*this, Launcher(*this, *place.first, stream, place.second));
}

const Function& Launcher::load(Variant variant, std::span<const Argument> arguments) const {
  const Spec spec = spec_.settled();
  return state_.add(scope_, family_of(variant), spec_.key(), arguments,
                    [&](Arch arch) { return spec.plan(variant, arch); });
}

}  // namespace fusejit
