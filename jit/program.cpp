#include "jit/program.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "jit/source_tree.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/text.hpp"
#include "support/value.hpp"

namespace fusejit {
namespace {

void check_entry(std::string_view entry) {
  const auto allowed = [](char c) { return is_word_char(c) || contains(":<>, *+-/()", {&c, 1}); };
  const bool starts_well = entry.starts_with("::") || is_identifier(entry.substr(0, 1));
  if (!starts_well || !std::ranges::all_of(entry, allowed) || contains(entry, "//") ||
      contains(entry, "/*")) {
    reject("the entry point {} must name a kernel, like \"scale\" or \"ops::scale<T, 4>\"",
           to_text(std::string(entry)));
  }
}

void check_params(const Params& sorted) {
  for (const Param& param : sorted) {
    if (!is_identifier(param.name)) {
      reject("the parameter name {} is not a C++ identifier", to_text(param.name));
    }
  }
  const auto twice = std::ranges::adjacent_find(sorted, {}, &Param::name);
  if (twice != sorted.end()) reject("the parameter {} is given twice", twice->name);
}

/// Refuses the flags that make NVRTC read what the key does not cover, or produce no cubin.
void check_flag(const std::string& flag) {
  struct Refusal {
    std::string_view names;
    std::string_view advice;
  };
  static constexpr std::array<Refusal, 5> refusals{{
      {"I include-path", "list the folder in include_dirs, so that its headers are tracked"},
      {"include pre-include", "#include the header in the source, so that it is tracked"},
      {"arch gpu-architecture gpu-name", "fusejit chooses the target; see arch_specific"},
      {"pch create-pch use-pch pch-dir options-file optf apply-controls",
       "it reads files that the cache cannot track"},
      {"dc device-c rdc relocatable-device-code dlto dlink-time-opt optix-ir fdevice-syntax-only",
       "it does not produce a cubin that can be launched"},
  }};
  if (std::ranges::any_of(flag, [](char c) { return c == '\n' || c == '\r' || c == '\0'; })) {
    reject("the flag {} holds a line break or a null character", to_text(flag));
  }
  if (flag.starts_with("-D") || flag.starts_with("--define-macro")) return;
  // A flag can carry others, as in "-Xptxas=-O3,--options-file=x".
  for (const std::string& word : split(flag, "=, \t")) {
    if (!word.starts_with('-')) continue;
    const std::string name =
        word.starts_with("-I") ? "I" : word.substr(word.starts_with("--") ? 2 : 1);
    for (const Refusal& refusal : refusals) {
      if (std::ranges::count(split(refusal.names, " "), name) > 0) {
        reject("the flag '{}' is not allowed: {}", flag, refusal.advice);
      }
    }
  }
}

std::string builtin_preamble(const Program& program) {
  std::string text =
      "#include \"templates/core/prelude.cuh\"\nnamespace fusejit {\nstruct Spec {\n";
  for (const Params* list : {&program.params, &program.variant}) {
    for (const auto& [name, value] : *list) {
      // Spec comes ahead of the template, so `struct` declares the types that it names.
      if (const auto* type = std::get_if<std::string>(&variant_of(value))) {
        text += formatted("  using {} = struct {};\n", name, *type);
      } else if (std::holds_alternative<DType>(variant_of(value))) {
        text += formatted("  using {} = struct {};\n", name, to_text(value));
      } else {
        text += formatted("  FUSEJIT_CONSTANT auto {} = {};\n", name, to_literal(value));
      }
    }
  }
  return text + "};\n}  // namespace fusejit\n";
}

std::string user_preamble(const Program& program) {
  std::set<std::string> includes;  // Ahead of the constants, whose names they must not see.
  std::string constants;
  for (const auto& [name, value] : program.params) {
    if (const auto* dtype = std::get_if<DType>(&variant_of(value))) {
      const CudaType type = cuda_type(*dtype);
      if (!type.header.empty()) includes.insert(formatted("#include <{}>\n", type.header));
      constants += formatted("using {} = {};\n", name, type.name);
    } else if (std::holds_alternative<std::string>(variant_of(value))) {
      constants += formatted("__device__ constexpr char {}[] = {};\n", name, to_literal(value));
    } else {
      constants += formatted("constexpr auto {} = {};\n", name, to_literal(value));
    }
  }
  return join({includes.begin(), includes.end()}, "") +
         "template <class Kernel> __global__ void fusejit_signature() {}\n"
         "#pragma nv_diag_suppress 177  // A parameter may go unused.\n" +
         constants + "#pragma nv_diag_default 177\n";
}

}  // namespace

std::string Program::preamble() const {
  // NVRTC names internal symbols after the first external definition. Without one it uses its
  // process id, and no two compiles give the same bytes.
  return "extern \"C\" __device__ void fusejit_anchor() {}\n" +
         (builtin ? builtin_preamble(*this) : user_preamble(*this));
}

std::string Program::describe() const {
  return params.empty() ? name : name + ' ' + to_text(params);
}

Program builtin_program(std::string_view op, std::string_view file, std::string_view kernel,
                        Params params, Params variant) {
  Program program;
  program.name = op;
  program.builtin = true;
  std::vector<SourceFile> files;
  add_template(formatted("templates/{}.cuh", file), files);
  program.files = std::make_shared<const std::vector<SourceFile>>(std::move(files));
  program.entry = formatted("fusejit::{}<fusejit::Spec>", kernel);
  program.params = std::move(params);
  program.variant = std::move(variant);
  program.flags = {"--std=c++17", "--minimal", "--no-source-include"};
  return program;
}

Program with_generated_source(Program program, std::string source) {
  std::vector files = *program.files;
  std::string digest = hex(sha256(source));
  files.insert(files.begin(), {program.name + ".cu", std::move(source), std::move(digest)});
  program.files = std::make_shared<const std::vector<SourceFile>>(std::move(files));
  program.flags.emplace_back("--fmad=false");
  return program;
}

UserKernel::UserKernel(const Source& source, std::string_view entry, const KernelOptions& options) {
  check_entry(entry);
  std::ranges::for_each(options.flags, check_flag);
  SourceTree tree = read_source_tree(source, options);
  program_.name = program_.entry = entry;
  program_.files = std::make_shared<const std::vector<SourceFile>>(std::move(tree.files));
  program_.flags = options.flags;
  program_.arch_specific = options.arch_specific;
  program_.untracked = std::move(tree.untracked);
  program_.untracked_dirs = std::move(tree.untracked_dirs);
  preprocessor_names_ = std::move(tree.preprocessor_names);
}

Program UserKernel::specialize(Params params) const {
  std::ranges::sort(params, {}, &Param::name);
  check_params(params);
  for (const Param& param : params) {
    // A condition would read it as 0, and a macro would hide it, both without a word.
    if (const auto use = preprocessor_names_.find(param.name); use != preprocessor_names_.end()) {
      reject(
          "the parameter {0} is a C++ constant, but {1}; use `if constexpr`, or pass the flag "
          "-D{0}=... instead",
          param.name, use->second);
    }
  }

  Program program = program_;
  program.params = std::move(params);
  return program;
}

}  // namespace fusejit
