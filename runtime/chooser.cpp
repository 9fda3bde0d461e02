#include "runtime/chooser.hpp"

#include <algorithm>

#include "jit/implicit_headers.hpp"
#include "jit/toolkit_headers.hpp"
#include "support/error.hpp"
#include "support/process.hpp"

namespace fusejit {

const Toolchain& Chooser::toolchain() {
  const ForkBarrier barrier;
  const std::scoped_lock lock(mutex_);
  if (!toolchain_) toolchain_ = find_toolchain_for_driver(config_.nvrtc);
  return *toolchain_;
}

const Toolchain* Chooser::toolchain_if_any() {
  try {
    return &toolchain();
  } catch (const Error&) {
    return nullptr;
  }
}

bool Chooser::have_changed(const std::vector<ToolkitHeader>& headers) {
  const Toolchain* tools = headers.empty() ? nullptr : toolchain_if_any();
  return tools != nullptr && fusejit::have_changed(headers, *tools);
}

bool Chooser::trusts(const Entry& entry) const {
  return !entry.is_unverified ||
         (config_.remote_run_unsigned_code && config_.remote_secret.empty());
}

bool Chooser::is_outdated(const Binary& build, const Program& program, bool is_shipped) {
  if (program.builtin) return false;
  if (build.toolkit_headers) {
    return have_changed(*build.toolkit_headers) &&
           (!is_shipped || build.compiler == toolchain().id);
  }
  // It is from 0.1.0, which noted no headers and gave none unasked.
  return !is_shipped &&
         (!toolkit_includes_of(program).empty() || !ImplicitHeaders(program).text().empty()) &&
         toolchain_if_any() != nullptr;
}

std::optional<Entry> Chooser::choose(std::vector<Entry> builds, const Program& program,
                                     DriverLimit limit, bool is_shipped) {
  std::erase_if(builds, [&](const Entry& entry) {
    return !limit.admits(entry.binary.compiler) || !trusts(entry) ||
           is_outdated(entry.binary, program, is_shipped);
  });
  if (builds.empty()) return std::nullopt;
  if (builds.size() == 1 && !config_.exact_compiler) return std::move(builds[0]);

  std::optional<CompilerId> local;
  try {
    local = toolchain().id_for(program.builtin);
  } catch (const Error&) {
    if (config_.exact_compiler) throw;
  }
  const auto best = std::ranges::max_element(builds, {}, [&](const Entry& entry) {
    const CompilerId& compiler = entry.binary.compiler;
    return std::tuple(compiler == local, compiler.major, compiler.minor);
  });
  if (config_.exact_compiler && best->binary.compiler != local) return std::nullopt;
  return std::move(*best);
}

}  // namespace fusejit
