#include "jit/source_tree.hpp"

#include <algorithm>
#include <optional>

#include "jit/directives.hpp"
#include "support/error.hpp"
#include "support/file.hpp"
#include "support/hash.hpp"
#include "support/text.hpp"
#include "templates/embedded.hpp"

namespace fusejit {
namespace {

/// The header that users' kernels may include, and the template that it is.
constexpr std::string_view device_header = "fusejit/device.cuh";
constexpr std::string_view device_template = "templates/public/device.cuh";

std::string read_source(const fs::path& path) {
  std::string bytes = read_file(path, max_source_bytes);
  return within(path.string(), [&] { return decode_text(std::move(bytes)); });
}

fs::path resolved(const fs::path& path) {
  std::error_code error;
  fs::path real = fs::canonical(path, error);
  if (error) fail(ErrorKind::io, "cannot open {}: {}", path.string(), error.message());
  return real;
}

bool is_toolkit_header(std::string_view name) {
  constexpr std::string_view beginnings =
      "cuda/ cub/ thrust/ nv/ crt/ cooperative_groups cuda.h cuda_fp cuda_bf16 cuda_tf32 cuda_tile "
      "cuda_runtime cuda_device_runtime_api.h cuda_pipeline cuda_awbarrier cuda_stdint.h "
      "cudaTypedefs.h curand cuComplex.h mma.h math_constants.h math_functions.h builtin_types.h "
      "common_functions.h device_atomic_functions device_functions.h device_launch_parameters.h "
      "device_types.h driver_types.h host_defines.h library_types.h sm_2 sm_3 sm_6 "
      "surface_types.h texture_types.h vector_functions vector_types.h";
  const auto begins_it = [&](const std::string& beginning) { return name.starts_with(beginning); };
  return !contains(name, "../") && std::ranges::any_of(split(beginnings, " "), begins_it);
}

const EmbeddedFile& find_template(std::string_view name) {
  const auto templates = embedded_templates();
  const auto file = std::ranges::find(templates, name, &EmbeddedFile::name);
  if (file == templates.end()) reject("there is no built-in template '{}'", name);
  return *file;
}

SourceFile with_digest(SourceFile file) {
  if (contains(file.text, {"\0", 1})) reject("{} holds a null character", file.origin);
  file.digest = hex(sha256(file.text));
  return file;
}

class TreeReader {
 public:
  TreeReader(const Source& source, const KernelOptions& options)
      : source_(source), options_(options) {
    for (const fs::path& folder : options.include_dirs) {
      if (!is_folder(folder)) reject("the include folder {} does not exist", folder.string());
    }
    for (const auto& [name, text] : options.headers) {
      in_memory_[fs::path(name).lexically_normal()] = &text;
    }
  }

  SourceTree read() && {
    Node main{source_.name(), source_.text(), source_.folder(), {}};
    const fs::path on_disk = source_.folder() / fs::path(source_.name()).filename();
    const bool is_on_disk = !source_.folder().empty() && is_file(on_disk);
    add(is_on_disk ? "file " + resolved(on_disk).string() : "source", std::move(main));
    // Rewriting a file appends the headers that it is the first to include.
    for (std::size_t i = 0; i < nodes_.size(); ++i) tree_.files.push_back(rewrite(i));
    note_macros_in_flags();
    note_tested_names();
    if (!tree_.untracked.empty()) leave_to_nvrtc();
    return std::move(tree_);
  }

 private:
  struct Node {
    std::string origin;
    std::string text;
    fs::path disk_folder;    ///< Where its siblings are, if it is a file.
    fs::path memory_folder;  ///< Likewise among the in-memory headers.
    bool is_template = false;
    std::string name = {};
  };

  /// Files are told apart by `identity`, so that `#pragma once` holds however they are reached.
  std::string add(const std::string& identity, Node node) {
    std::string base = fs::path(node.origin).filename();
    std::ranges::replace_if(
        base, [](char c) { return !is_word_char(c) && c != '.' && c != '-'; }, '_');
    if (base.find_first_not_of('.') == std::string::npos) base = "kernel.cu";
    node.name = unique_name(base);
    if (node.text.starts_with("\xEF\xBB\xBF")) node.text.erase(0, 3);
    nodes_.push_back(std::move(node));
    return names_[identity] = nodes_.back().name;
  }

  std::string unique_name(const std::string& base) {
    const int copy = ++namesakes_[base];
    if (copy == 1) return base;
    // NVRTC's time grows faster than the number of files that have one base name.
    return copy <= 32 ? formatted("{}/{}", copy, base)
                      : unique_name(formatted("{}-{}", copy, base));
  }

  std::optional<std::string> from_memory(const fs::path& spelled) {
    const fs::path path = spelled.lexically_normal();
    const auto header = in_memory_.find(path);
    if (header == in_memory_.end()) return std::nullopt;
    const std::string identity = "memory " + path.string();
    if (names_.contains(identity)) return names_[identity];
    return add(identity, {path, *header->second, {}, path.parent_path()});
  }

  std::optional<std::string> from_disk(const fs::path& path) {
    if (!is_file(path)) return std::nullopt;
    const std::string identity = "file " + resolved(path).string();
    if (names_.contains(identity)) return names_[identity];
    return add(identity,
               {path.lexically_normal(), read_source(path), fs::absolute(path).parent_path(), {}});
  }

  /// It joins the tree as a user's header does, so only the kernels that include it depend on it.
  std::string from_templates(std::string_view name) {
    const std::string identity = formatted("template {}", name);
    if (names_.contains(identity)) return names_[identity];
    const std::string origin(name == device_template ? device_header : name);
    return add(identity, {origin, std::string(find_template(name).text), {}, {}, true});
  }

  /// The header's name in the tree, or nothing if it is left to NVRTC: a standard header, or one of
  /// the toolkit's.
  std::optional<std::string> find(const Directives::Include& include, const Node& from) {
    if (from.is_template) return from_templates(include.name);
    const fs::path spelled = include.name;
    if (include.name.starts_with(virtual_folder)) {
      return from_memory(spelled).value_or(include.name.substr(virtual_folder.size()));
    }
    std::optional<std::string> name;
    if (!include.angled) name = from_memory(from.memory_folder / spelled);
    if (!name && !include.angled && !from.disk_folder.empty()) {
      name = from_disk(from.disk_folder / spelled);
    }
    if (!name) name = from_memory(spelled);
    if (!name && spelled.is_absolute()) name = from_disk(spelled);
    if (name || is_standard_header(for_nvrtc(include.name))) return name;
    for (const fs::path& folder : options_.include_dirs) {
      if (auto found = from_disk(folder / spelled)) return found;
    }
    if (include.name == device_header) return from_templates(device_template);
    // The toolkit's folder may be one where other libraries are installed too, like conda's. Those
    // belong in the id and in manifests, so NVRTC is left only the names that the toolkit uses.
    if (is_toolkit_header(include.name)) return std::nullopt;
    return "missing:" + replace_all(include.name, "../", "(up)/");
  }

  static std::string for_nvrtc(const std::string& name) {
    const std::string prefixed = std::string(standard_prefix) + name;
    return is_standard_header(prefixed) ? prefixed : name;
  }

  SourceFile rewrite(std::size_t index) {
    const Node node = nodes_[index];  // A copy: find() grows the vector.
    const std::string_view text = node.text;
    const auto lines = [&](std::size_t begin, std::size_t end) {
      return static_cast<std::size_t>(std::ranges::count(text.substr(begin, end - begin), '\n'));
    };
    const auto place = [&](std::size_t line) { return formatted("{}({})", node.origin, line); };

    const Directives directives = scan_directives(text);
    std::size_t line = 1, counted = 0;
    for (const auto& [name, offset] : directives.conditions) {
      line += lines(counted, offset);
      counted = offset;
      if (!tested_.contains(name)) tested_[name] = place(line);
    }
    for (const auto& macro : directives.macros) note_macro(macro, node.origin);
    if (!directives.opaque.empty() && tree_.untracked.empty()) {
      tree_.untracked =
          place(lines(0, directives.opaque[0]) + 1) + " reads a file without spelling out its name";
    }

    std::string out;
    std::size_t copied = 0;
    for (const Directives::Include& include : directives.includes) {
      const auto name = find(include, node);
      out += text.substr(copied, include.begin - copied);
      // Left in quotes, a toolkit header's name could find a namesake in the virtual folder.
      out += name ? formatted("\"{}{}\"", virtual_folder, *name)
                  : formatted("<{}>", for_nvrtc(include.name));
      for (auto n = lines(include.begin, include.end); n > 0; --n) out += "\\\n";
      copied = include.end;
    }
    out += text.substr(copied);
    return with_digest(
        {node.name,
         std::move(out),
         {},
         node.origin,
         node.disk_folder.empty() ? "" : node.disk_folder / fs::path(node.origin).filename()});
  }

  void note_macro(const Directives::Macro& macro, const std::string& where) {
    tree_.preprocessor_names.try_emplace(macro.name.text, where + " defines it as a macro");
    for (const auto& use : macro.uses) macro_uses_[macro.name.text].push_back(use.text);
  }

  void note_macros_in_flags() {
    for (const std::string& flag : options_.flags) {
      for (const std::string_view prefix : {"-D=", "-D", "--define-macro="}) {
        if (!flag.starts_with(prefix)) continue;
        const std::string line = "#define " + replace_all(flag.substr(prefix.size()), "=", " ");
        note_macro(scan_directives(line).macros.at(0), "the flag " + flag);
        break;
      }
    }
  }

  void note_tested_names() {
    std::vector<std::pair<std::string, std::string>> pending(tested_.begin(), tested_.end());
    while (!pending.empty()) {
      const auto [name, place] = pending.back();
      pending.pop_back();
      tree_.preprocessor_names.try_emplace(name, place + " tests it in a preprocessor condition");
      for (const std::string& use : macro_uses_[name]) {
        if (tested_.emplace(use, place).second) pending.emplace_back(use, place);
      }
    }
  }

  void leave_to_nvrtc() {
    tree_.files = {with_digest({nodes_[0].name, nodes_[0].text, {}, source_.name()})};
    for (const auto& [name, text] : options_.headers) {
      tree_.files.push_back(with_digest({name, text, {}, name}));
    }
    for (const EmbeddedFile& header : embedded_standard_headers()) {
      if (!header.name.starts_with(standard_prefix)) continue;
      const std::string name(header.name.substr(standard_prefix.size()));
      if (options_.headers.contains(name)) continue;
      tree_.files.push_back(with_digest({name, formatted("#include <{}>", header.name), {}}));
    }
    if (const std::string name(device_header); !options_.headers.contains(name)) {
      tree_.files.push_back(with_digest({name, formatted("#include <{}>", device_template), {}}));
      add_template(device_template, tree_.files);
    }
    if (!source_.folder().empty()) tree_.untracked_dirs.push_back(source_.folder());
    for (const fs::path& folder : options_.include_dirs) {
      tree_.untracked_dirs.push_back(resolved(folder));
    }
  }

  const Source& source_;
  const KernelOptions& options_;
  std::map<fs::path, const std::string*> in_memory_;
  std::vector<Node> nodes_;
  std::map<std::string, std::string> names_;   ///< By identity.
  std::map<std::string, int> namesakes_;       ///< How many files have each base name.
  std::map<std::string, std::string> tested_;  ///< With the first place that tests each.
  std::map<std::string, std::vector<std::string>> macro_uses_;
  SourceTree tree_;
};

}  // namespace

Source Source::from_file(const fs::path& path) {
  Source source(read_source(path), path.string());
  source.folder_ = fs::absolute(path).parent_path();
  return source;
}

bool is_standard_header(std::string_view name) {
  return std::ranges::count(embedded_standard_headers(), name, &EmbeddedFile::name) > 0;
}

void add_template(std::string_view name, std::vector<SourceFile>& files) {
  if (std::ranges::count(files, name, &SourceFile::name) > 0) return;
  const EmbeddedFile& file = find_template(name);
  files.push_back({std::string(name), std::string(file.text), std::string(file.digest)});
  for (const std::string& header : split(file.includes, " ")) add_template(header, files);
}

SourceTree read_source_tree(const Source& source, const KernelOptions& options) {
  return TreeReader(source, options).read();
}

}  // namespace fusejit
