#pragma once

#include <memory>

#include "native/module.hpp"
#include "runtime/specialization.hpp"

namespace fusejit::python {

/// A specialization of a user's kernel that follows the settings in force.
class BoundKernel {
 public:
  explicit BoundKernel(Program program) : program_(std::move(program)) {}

  const Program& program() const { return program_; }

  /// Shared, so that it survives a change of settings while the GIL is released.
  std::shared_ptr<Specialization> current() {
    if (const Engine* engine = &current_engine(); engine != engine_) [[unlikely]] {
      current_ = std::make_shared<Specialization>(*engine, program_);
      engine_ = engine;
    }
    return current_;
  }

 private:
  Program program_;
  const Engine* engine_ = nullptr;
  std::shared_ptr<Specialization> current_;
};

/// A negative `stream` stands for the arrays' current one, and `cooperative` for the default.
void launch(BoundKernel& kernel, const nb::tuple& given, const nb::tuple& extents,
            std::int64_t shared_bytes, std::int64_t stream, int device, bool dependent_launch,
            int cooperative, bool strided);

nb::dict to_python(const KernelInfo& info);

}  // namespace fusejit::python
