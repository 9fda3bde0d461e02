#include "jit/compiler.hpp"

#include <algorithm>
#include <clocale>
#include <mutex>

#include "jit/implicit_headers.hpp"
#include "jit/nvrtc.hpp"
#include "jit/reflection.hpp"
#include "jit/toolkit_headers.hpp"
#include "support/process.hpp"
#include "support/text.hpp"
#include "templates/embedded.hpp"

namespace fusejit {
namespace {

std::string virtual_path(std::string_view name) { return formatted("{}{}", virtual_folder, name); }

/// NVRTC 12.4 moves the calling thread to the C locale for good, where Python reads files as ASCII.
class ScopedCLocale {
 public:
  ScopedCLocale() = default;
  ~ScopedCLocale() { uselocale(before_); }
  ScopedCLocale(const ScopedCLocale&) = delete;
  ScopedCLocale& operator=(const ScopedCLocale&) = delete;

 private:
  // The C locale is a constant of the C library's, which need not be freed.
  locale_t before_ = uselocale(newlocale(LC_ALL_MASK, "C", nullptr));
};

/// An nvrtcProgram that holds all of a Program's text.
class Compilation {
 public:
  /// `first` goes ahead of it.
  Compilation(const Nvrtc& nvrtc, const Program& program, std::string_view first = "")
      : nvrtc_(nvrtc), first_(first) {
    const std::string preamble = std::string(first) + program.preamble();
    std::vector<std::string> names{virtual_path(preamble_name)};
    std::vector<const char*> texts{preamble.c_str()};
    const bool rewritten = !program.builtin && program.untracked.empty();
    for (const SourceFile& header : std::span(*program.files).subspan(1)) {
      names.push_back(rewritten ? virtual_path(header.name) : header.name);
      texts.push_back(header.text.c_str());
    }
    for (const EmbeddedFile& header : embedded_standard_headers()) {
      if (program.builtin || std::ranges::count(names, header.name) > 0) continue;
      names.emplace_back(header.name);
      texts.push_back(header.text.data());
    }
    const SourceFile& source = program.files->front();
    nvrtc.check(nvrtc.create(&handle_, source.text.c_str(), virtual_path(source.name).c_str(),
                             static_cast<int>(names.size()), texts.data(), pointers(names).data()));
  }
  ~Compilation() { nvrtc_.destroy(&handle_); }
  Compilation(const Compilation&) = delete;
  Compilation& operator=(const Compilation&) = delete;

  nvrtcResult run(const std::vector<std::string>& names, const std::vector<std::string>& flags) {
    for (const std::string& name : names) nvrtc_.check(nvrtc_.add_name(handle_, name.c_str()));
    return nvrtc_.compile(handle_, static_cast<int>(flags.size()), pointers(flags).data());
  }

  std::string lowered(const std::string& name) const {
    const char* symbol = nullptr;
    nvrtc_.check(nvrtc_.lowered_name(handle_, name.c_str(), &symbol));
    return symbol;
  }

  std::string_view first() const { return first_; }
  std::string log() const { return trim_null(output(nvrtc_.log_size, nvrtc_.log)); }
  std::string ptx() const { return trim_null(output(nvrtc_.ptx_size, nvrtc_.ptx)); }
  std::string cubin() const { return output(nvrtc_.cubin_size, nvrtc_.cubin); }

 private:
  static std::vector<const char*> pointers(const std::vector<std::string>& strings) {
    std::vector<const char*> out(strings.size());
    std::ranges::transform(strings, out.begin(), &std::string::c_str);
    return out;
  }

  static std::string trim_null(const std::string& text) { return text.substr(0, text.find('\0')); }

  std::string output(decltype(Nvrtc::log_size) get_size, decltype(Nvrtc::log) get) const {
    std::size_t size = 0;
    nvrtc_.check(get_size(handle_, &size));
    std::string bytes(size, '\0');
    if (size > 0) nvrtc_.check(get(handle_, bytes.data()));
    return bytes;
  }

  const ScopedCLocale locale_;
  const Nvrtc& nvrtc_;
  std::string_view first_;
  nvrtcProgram handle_ = nullptr;
};

std::vector<std::string> flags_for(const Toolchain& toolchain, const Program& program, Arch arch) {
  std::vector<std::string> flags{"--gpu-architecture=" + program.target(arch).name(),
                                 "--pre-include=" + virtual_path(preamble_name)};
  // NVRTC's own cache calls cuInit, after which no forked child can use CUDA.
  if (std::pair(toolchain.id.major, toolchain.id.minor) >= std::pair(12, 9)) {
    flags.emplace_back("--no-cache");
  }
  for (const std::string& folder : program.untracked_dirs) flags.push_back("-I" + folder);
  if (!program.builtin) {
    flags.emplace_back("-default-device");  // So that a plain constexpr helper can be called.
    for (const fs::path& folder : toolchain.include_dirs) flags.push_back("-I" + folder.string());
  }
  flags.insert(flags.end(), program.flags.begin(), program.flags.end());
  return flags;
}

/// The log without ptxas's report, and with the files named as in `names`.
std::string tidy_log(const std::string& log, const std::vector<SourceFile>& names) {
  std::vector<std::string> lines = split(log, "\n");
  std::erase_if(lines, [](const std::string& line) {
    return line.starts_with("ptxas info") || contains(line, "bytes stack frame,");
  });
  // A mistake in the source also keeps the entry point from being found. That is only noise.
  const auto is_about_entry = [](const std::string& line) {
    return line.starts_with("__nv_name_map");
  };
  if (std::ranges::any_of(lines, [&](const std::string& line) {
        return contains(line, "error: ") && !is_about_entry(line);
      })) {
    bool skipping = false;
    std::erase_if(lines, [&](const std::string& line) {
      return skipping = is_about_entry(line) || (skipping && line.starts_with(' '));
    });
  }
  std::string text = join(lines, "\n");
  for (const SourceFile& file : names) {
    if (file.origin.empty()) continue;
    for (const char after : {'(', '"'}) {
      text = replace_all(text, virtual_path(file.name) + after, file.origin + after);
    }
  }
  text = replace_all(replace_all(text, virtual_path("missing:"), ""), "(up)/", "../");
  return replace_all(replace_all(text, virtual_folder, ""), ": Not a directory", "");
}

std::string hint_for(const std::string& log, const Toolchain& toolchain, const Program& program) {
  if (contains(log, "cannot determine which instance")) {
    for (const auto& [name, value] : program.params) {
      if (std::holds_alternative<std::string>(variant_of(value)) && contains(program.entry, "<"))
        return formatted("\n{} is a string constant; for a type, give a dtype instead.", name);
    }
    return "\nName a template's instance in the entry point, as in \"scale<T, N>\".";
  }
  if (contains(log, "cannot open source file \"" + virtual_path("missing:"))) {
    return "\nIf it is your header or a library's, add its folder to include_dirs.";
  }
  if (contains(log, virtual_path(preamble_name)) && contains(log, "(declared implicitly)")) {
    return "\nA parameter has a name that CUDA already uses; rename it.";
  }
  if (contains(log, "cannot open source file") && !toolchain.has_all_headers) {
    return "\nSome toolkit headers are not installed. If this is one, " +
           toolchain.how_to_get_headers();
  }
  return "";
}

/// Runs a compilation that must give a cubin, with ptxas's report in its log.
void run_or_fail(Compilation& compilation, const Toolchain& toolchain, const Program& program,
                 Arch arch, const std::vector<std::string>& names) {
  const Nvrtc& nvrtc = Nvrtc::open(toolchain);
  std::vector<std::string> flags = flags_for(toolchain, program, arch);
  flags.emplace_back("--ptxas-options=-v");
  const nvrtcResult result = compilation.run(names, flags);
  // The first compile creates most of NVRTC's static objects.
  static constinit std::once_flag first;
  std::call_once(first, ExitBarrier::precede_destructors);

  if (result != NVRTC_SUCCESS) {
    std::string log = compilation.log();
    if (!contains(log, "error")) {  // Asked for its report, ptxas keeps its errors to itself.
      Compilation again(nvrtc, program, compilation.first());
      again.run(names, flags_for(toolchain, program, arch));
      log = again.log();
    }
    fail(ErrorKind::compile, "cannot compile {} for {} ({}):\n{}{}", program.describe(),
         program.target(arch).name(), nvrtc.error_string(result), tidy_log(log, *program.files),
         hint_for(log, toolchain, program));
  }
  if (compilation.cubin().empty()) {
    fail(ErrorKind::compile, "NVRTC produced no cubin for {}; check its flags", program.describe());
  }
}

Binary compile_after(std::string_view first, const Toolchain& toolchain, const Program& program,
                     Arch arch) {
  std::vector<std::string> names{program.entry};
  if (!program.builtin) names.push_back("fusejit_signature<decltype(&" + program.entry + ")>");
  Compilation compilation(Nvrtc::open(toolchain), program, first);
  run_or_fail(compilation, toolchain, program, arch, names);

  const std::string log = compilation.log(), ptx = compilation.ptx();
  Binary binary;
  binary.cubin = compilation.cubin();
  binary.symbol = compilation.lowered(names[0]);
  if (!program.builtin) binary.signature = read_signature(compilation.lowered(names[1]));
  binary.resources = read_resources(log, binary.symbol);
  binary.parameter_sizes = read_parameter_sizes(ptx, binary.symbol);
  binary.waits = waits_for_previous_grid(ptx, binary.symbol);
  binary.syncs_grid = syncs_grid(ptx, binary.symbol);
  binary.compiler = toolchain.id_for(program.builtin);
  binary.log = tidy_log(log, {});  // Stored and shared, so it names no path of this machine's user.
  return binary;
}

Binary compile_users(const Toolchain& toolchain, const Program& program, Arch arch) {
  for (ImplicitHeaders implicit(program);;) {
    try {
      return compile_after(implicit.text(), toolchain, program, arch);
    } catch (const Error& error) {
      if (!implicit.learn_from(error.what())) throw;
    }
  }
}

bool supports(const Toolchain& toolchain, Arch arch) {
  return std::ranges::count(Nvrtc::open(toolchain).architectures(), arch.number) > 0;
}

}  // namespace

Arch nearest_supported(const Toolchain& toolchain, Arch arch) {
  for (const Arch runnable : arch.runnable()) {
    if (supports(toolchain, runnable)) return runnable;
  }
  return arch;
}

void check_supported(const Toolchain& toolchain, Arch arch) {
  if (supports(toolchain, arch)) return;
  std::vector<std::string> names;
  for (const int number : Nvrtc::open(toolchain).architectures())
    names.push_back(Arch{number}.name());
  fail(ErrorKind::no_compiler,
       "{} cannot compile for {}; it supports {}. Set FUSEJIT_NVRTC to another",
       toolchain.id.name(), arch.name(), join(names, ", "));
}

Binary compile(const Toolchain& toolchain, const Program& program, Arch arch) {
  const ForkBarrier no_fork;
  const ExitBarrier no_exit;
  check_supported(toolchain, arch);
  if (program.builtin) return compile_after("", toolchain, program, arch);
  // Read first, so that an edit during the compile counts as a change afterwards.
  std::vector<ToolkitHeader> headers = toolkit_headers_of(program, toolchain);
  Binary binary = compile_users(toolchain, program, arch);
  binary.toolkit_headers = std::move(headers);
  return binary;
}

Module compile_module(const Toolchain& toolchain, const Program& program, Arch arch,
                      const std::vector<std::string>& kernels) {
  const ForkBarrier no_fork;
  const ExitBarrier no_exit;
  check_supported(toolchain, arch);
  Compilation compilation(Nvrtc::open(toolchain), program);
  run_or_fail(compilation, toolchain, program, arch, kernels);

  Module module{compilation.cubin(), compilation.ptx(), {}};
  for (const std::string& name : kernels) {
    const std::string symbol = compilation.lowered(name);
    module.kernels.push_back({symbol, {}});
    if (!name.starts_with('&'))
      module.kernels.back().parameter_sizes = read_parameter_sizes(module.ptx, symbol);
  }
  return module;
}

std::string compile_to_ptx(const Toolchain& toolchain, const Program& program, Arch arch) {
  const ForkBarrier no_fork;
  const ExitBarrier no_exit;
  Compilation compilation(Nvrtc::open(toolchain), program);
  std::vector<std::string> flags = flags_for(toolchain, program, arch);
  flags.front() = replace_all(flags.front(), "=sm_", "=compute_");
  if (compilation.run({program.entry}, flags) != NVRTC_SUCCESS)
    fail(ErrorKind::compile, "cannot compile {}:\n{}", program.describe(), compilation.log());
  return compilation.ptx();
}

}  // namespace fusejit
