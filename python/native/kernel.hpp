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

nb::dict to_python(const KernelInfo& info);

}  // namespace fusejit::python
