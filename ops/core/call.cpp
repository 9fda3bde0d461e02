// The part of a Call that is on the hot path: it recalls shapes, checks memory and runs the op.
#include <utility>

#include "ops/core/launcher.hpp"
#include "support/parallel.hpp"

namespace fusejit {
namespace {

/// The calls that passed: each one's key, and then its findings. When full, it forgets them all.
struct Memo {
  struct Slot {
    std::uint16_t at, key_bytes;
  };
  std::size_t used;
  std::array<Slot, 256> slots;  ///< By the key's hash. The newest has it.
  std::array<std::byte, 16 << 10> room;
};

}  // namespace

/// All that check_shapes() sets and a real call reads.
void Call::for_each_finding(auto visit) {
  const auto visit_all = [&](auto&... findings) { (visit(findings), ...); };
  visit_all(values_, rows_, rows_origin_, assigned_, absent_, device_);
  for (Operand& tensor : std::span(tensors_).first(count_))
    std::apply(visit_all, tensor.findings());
}

/// A model repeats a few types, shapes and options, so each thread remembers those that passed.
void Call::recall_or_check() {
  static constinit thread_local Memo memo{};
  std::array<std::uint64_t, 2 + Signature::capacity * (2 + 2 * Dims::capacity)> key;
  std::uint64_t size = 0, hash = 0;
  const auto add = [&](std::uint64_t word) { hash = mix(hash, key[size++] = word); };
  add(reinterpret_cast<std::uintptr_t>(op_));
  add(count_ << 32 | assigned_);
  for (Set left = assigned_; left != 0; left &= left - 1) add(values_[std::countr_zero(left)]);
  for (const Operand& tensor : std::span(tensors_).first(count_)) tensor.describe(add);

  Memo::Slot& slot = memo.slots[spread(hash) % memo.slots.size()];
  const std::size_t bytes = size * sizeof key[0];
  const std::byte* from = &memo.room[slot.at];
  if (slot.key_bytes == bytes && std::memcmp(from, key.data(), bytes) == 0) [[likely]] {
    from += bytes;
    for_each_finding(
        [&](auto& it) { std::memcpy(&it, std::exchange(from, from + sizeof it), sizeof it); });
    checked_ = count_;
    if (op_->check) within(op_->name, [&] { op_->check(*this); });  // It may look at addresses.
    return;
  }
  check_shapes();
  if (memo.used + bytes + sizeof *this > memo.room.size()) memo.slots = {}, memo.used = 0;
  slot = {static_cast<std::uint16_t>(memo.used), static_cast<std::uint16_t>(bytes)};
  std::byte* to =
      std::ranges::copy(std::as_bytes(std::span(key).first(size)), &memo.room[slot.at]).out;
  for_each_finding(
      [&](auto& it) { std::memcpy(std::exchange(to, to + sizeof it), &it, sizeof it); });
  memo.used = to - memo.room.data();
}

[[gnu::flatten]] void Call::check(Kind kind) {
  kind_ = kind;
  if (checked_ == 0 && kind == Kind::real)
    recall_or_check();
  else if (checked_ < count_)
    check_shapes();
}

bool Call::is_idle() const {
  for (std::size_t i = op_->signature.inputs; i < count_; ++i) {
    if (!tensors_[i].empty()) [[likely]]
      return false;
  }
  return !op_->group;
}

void Call::check_memory(Workspace workspace) {
  const std::size_t bytes =
      op_->may_lack_workspace && workspace.data == nullptr ? 0 : workspace_bytes();
  const auto& declared = op_->signature.tensors;
  const auto room = reinterpret_cast<std::uintptr_t>(workspace_ = workspace.data);
  if (bytes > 0 && (workspace.bytes < bytes || room == 0 || room % 16 != 0)) {
    reject("the workspace is {} bytes at {}; it must be {} bytes, aligned to 16", workspace.bytes,
           static_cast<const void*>(workspace.data), bytes);
  }
  for (std::size_t i = 0; bytes > 0 && i < count_; ++i) {
    if (tensors_[i].spans(room, room + bytes))
      reject("the workspace overlaps {} in memory", declared[i].name);
  }
  for (Set left = op_->signature.written; left != 0; left &= left - 1) {
    const std::size_t i = std::countr_zero(left);
    const Operand& tensor = tensors_[i];
    for (std::size_t j = 0; j < count_ && i < count_; ++j) {
      const Operand& other = tensors_[j];
      if (j == i || !tensor.spans(other)) continue;
      const bool is_in_place = (declared[i].over & set_of(j)) != 0 && tensor.is_part_of(other);
      if (!is_in_place && tensor.overlaps(other))
        reject("{} overlaps {} in memory", declared[i].name, declared[j].name);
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
  const auto add = [&](Variant its, std::optional<std::span<const Argument>> given) -> auto& {
    return state_.add(scope_, family_of(its), spec_.key(), given,
                      [&](Arch arch) { return spec.plan(its, arch); });
  };
  if (!spec.op().loads_together) return add(variant, arguments);

  const std::vector<Variant> all = spec.variants(device().arch);
  in_parallel(all.size(), worker_count(0), [&](std::size_t i) { add(all[i], std::nullopt); });
  const Function& loaded = *state_.find(scope_, family_of(variant), spec_.key());
  loaded.check(arguments);
  return loaded;
}

}  // namespace fusejit
