// Reads the manifest format, versions 1 and 2, which docs/formats.md describes.
#include <algorithm>

#include "deploy/json_file.hpp"
#include "deploy/manifest_item.hpp"
#include "deploy/model.hpp"
#include "support/file.hpp"
#include "support/text.hpp"
#include "support/value.hpp"

namespace fusejit {
namespace {

using Node = JsonFile::Node;

/// A string, or {"hex": "..."} for bytes that are not UTF-8.
std::string read_text(const Node& node) {
  if (node.json().is_string()) return node.scalar();
  if (!node.has("hex")) node.refuse("expected a string");
  node.allow_only({"hex"});
  const auto bytes = from_hex(node["hex"].scalar());
  if (!bytes) node.refuse("expected pairs of lower-case hexadecimal digits");
  return *bytes;
}

/// One text, or a list of its lines.
std::string read_lines(const Node& node) {
  std::vector<std::string> lines;
  for (const Node& line : node.list()) lines.push_back(read_text(line));
  return join(lines, "\n");
}

template <class Float>
Float read_float(const Node& node) {
  const auto number = parse_number<Float>(trim(node.scalar()));
  if (!number)
    node.refuse(formatted("'{}' is not a number that this type can hold", node.scalar()));
  return *number;
}

/// A user's kernel declares no types, so the value's form gives its type, as a C++ literal's does.
Value read_kernel_value(const Node& node) {
  if (node.json().is_object()) {
    node.allow_only({"fp32", "fp64", "string"});
    if (node.json().size() != 1) node.refuse("expected one of fp32, fp64 and string");
    if (node.has("string")) return read_text(node["string"]);
    return node.has("fp32") ? Value(read_float<float>(node["fp32"]))
                            : read_float<double>(node["fp64"]);
  }
  const std::string text = lower(trim(node.scalar()));
  if (text == "true" || text == "false") return text == "true";
  if (const auto integer = parse_number<std::int64_t>(text)) return *integer;
  if (text.find_first_not_of("-0123456789") != std::string::npos) {
    if (const auto real = parse_number<double>(text)) return *real;
  } else if (!text.empty()) {
    node.refuse("an integer parameter must fit in int64");
  }
  try {
    return parse_dtype(text);
  } catch (const Error& error) {
    node.refuse(formatted(R"({}. For text, write {{"string": "..."}})", error.what()));
  }
}

Key read_extension_key(const Node& node) {
  std::vector<Field> fields;
  for (const Node& field : node.list()) {
    const std::vector<Node> pair = field.list();
    if (pair.size() != 2) field.refuse("expected a label and a value");
    fields.push_back({read_text(pair[0]), read_text(pair[1])});
  }
  Key key(std::move(fields));
  if (!key.is_extension() || key["name"].empty())
    node.refuse(R"(an extension's key has a name, and the kind "host")");
  return key;
}

class Reader {
 public:
  explicit Reader(fs::path folder) : folder_(std::move(folder)) {}

  ManifestContents read(const Node& root) && {
    check_version(root);
    check_keys(root);
    for (const Node& arch : root.list("arch")) {
      for (const std::string& name : split(arch.scalar(), ",; "))
        arch.check([&] { contents_.manifest.add_arch(name); });
    }
    // All is counted before any is expanded, so that too much is refused at once.
    for (const Node& op : root.list("ops")) read_op(op);
    for (const Node& kernel : root.list("kernels")) read_kernel(kernel);
    for (const Node& extension : root.list("extensions")) read_extension(extension);
    for (const auto& [node, expand] : pending_) node.check(expand);
    return std::move(contents_);
  }

 private:
  static void check_keys(const Node& root) {
    root.allow_only({"version", "arch", "ops", "kernels", "extensions", "comment"});
  }

  void check_version(const Node& root) {
    if (!root.has("version")) {
      check_keys(root);
      root.refuse(R"(a manifest starts with "version": 1)");
    }
    const Node given = root["version"];
    const auto version = parse_number<double>(trim(given.scalar()));
    if (version != 1.0 && version != 2.0) {
      given.refuse(formatted("this fusejit reads versions 1 and 2, not {}", given.scalar()),
                   version > 2.0 ? ErrorKind::format : ErrorKind::invalid_argument);
    }
    contents_.version = version == 1.0 ? 1 : 2;
  }

  void count(const Node& node, const std::vector<Choices>& choices) {
    contents_.combinations += node.check([&] { return count_combinations(choices); });
    if (contents_.combinations > ManifestAccess::max_items) {
      node.refuse(
          formatted("the manifest passes the limit of {} combinations", ManifestAccess::max_items));
    }
  }

  void read_graph(const Node& node) {
    node.allow_only({"graph", "comment"});
    if (contents_.version < 2) node.refuse(R"(a graph needs "version": 2)");
    count(node, {});
    pending_.emplace_back(node["graph"], [this, text = read_lines(node["graph"])] {
      contents_.manifest.add_graph(text);
    });
  }

  void read_op(const Node& node) {
    if (node.has("graph")) return read_graph(node);
    const Node name = node["op"];
    const std::string spelled = name.scalar();
    const Op* op = name.check([&] { return &find_op(trim(spelled)); });
    std::vector<Choices> choices;
    for (const auto& member : node.members()) {
      if (member.first == "op" || member.first == "comment") continue;
      const Variable* param = member.second.check([&] { return &op->param(member.first); });
      choices.push_back({member.first, {}});
      for (const Node& value : member.second.list()) {
        const std::string text = value.scalar();
        choices.back().values.push_back(value.check([&] { return param->parse(text); }));
      }
    }
    count(node, choices);
    pending_.emplace_back(
        node, [this, op, choices] { add_combinations(contents_.manifest, *op, choices); });
  }

  Source read_source(const Node& node) const {
    if (node.has("file") == node.has("source"))
      node.refuse(R"(a kernel needs either "file" or "source")");
    if (node.has("source")) {
      return {read_lines(node["source"]), node.has("name") ? read_text(node["name"]) : "kernel.cu"};
    }
    if (node.has("name")) node["name"].refuse(R"(it goes with "source"; a file has its own name)");
    const fs::path path = folder_ / read_text(node["file"]);
    return node["file"].check([&] { return Source::from_file(path); });
  }

  KernelOptions read_options(const Node& node) const {
    KernelOptions options;
    for (const Node& folder : node.list("include_dirs"))
      options.include_dirs.push_back(folder_ / read_text(folder));
    for (const Node& flag : node.list("flags")) options.flags.push_back(read_text(flag));
    if (node.has("headers")) {
      for (const auto& [name, text] : node["headers"].members())
        options.headers[name] = read_lines(text);
    }
    if (node.has("arch_specific")) {
      const std::string text = node["arch_specific"].scalar();
      options.arch_specific = node["arch_specific"].check([&] { return parse_bool(text); });
    }
    return options;
  }

  void note_references(const Node& node, const Program& program) {
    bool reads_files = false;
    for (const SourceFile& file : *program.files) {
      if (file.path.empty()) continue;
      reads_files = true;
      std::error_code error;
      contents_.files[fs::canonical(file.path, error)] = fs::last_write_time(file.path, error);
    }
    if (!reads_files) return;
    nlohmann::json members;
    for (const char* key : {"file", "name", "source", "headers", "include_dirs"}) {
      if (node.has(key)) members[key] = node[key].json();
    }
    contents_.references.try_emplace(sources_of(program), members.dump());
  }

  void read_kernel(const Node& node) {
    node.allow_only({"entry", "file", "source", "name", "params", "headers", "include_dirs",
                     "flags", "arch_specific", "comment"});
    const std::string entry = read_text(node["entry"]);
    const Source source = read_source(node);
    const KernelOptions options = read_options(node);
    const auto kernel =
        node.check([&] { return std::make_shared<const UserKernel>(source, entry, options); });
    note_references(node, kernel->specialize({}));

    const auto add = [&](const Node& place, const std::vector<Choices>& choices) {
      count(place, choices);
      pending_.emplace_back(place, [this, kernel, choices] {
        for_each_combination(choices, [&](const Params& params) {
          ManifestAccess::add(contents_.manifest, kernel->specialize(params));
        });
      });
    };
    if (node.list("params").empty()) add(node, {});
    for (const Node& params : node.list("params")) {
      std::vector<Choices> choices;
      for (const auto& [name, values] : params.members()) {
        choices.push_back({name, {}});
        for (const Node& value : values.list())
          choices.back().values.push_back(read_kernel_value(value));
      }
      add(params, choices);
    }
  }

  void read_extension(const Node& node) {
    if (contents_.version < 2) node.refuse(R"(an extension needs "version": 2)");
    count(node, {});
    ManifestExtension extension;
    if (node.has("problem")) {
      node.allow_only({"name", "problem", "comment"});
      extension = {Key({{"name", read_text(node["name"])}}), read_text(node["problem"])};
      if (extension.problem.empty()) node["problem"].refuse("it is empty");
    } else {
      node.allow_only({"key", "comment"});
      extension.key = read_extension_key(node["key"]);
    }
    ManifestAccess::add(contents_.manifest, std::move(extension));
  }

  fs::path folder_;
  ManifestContents contents_;
  std::vector<std::pair<Node, std::function<void()>>> pending_;
};

}  // namespace

ManifestContents parse_contents(std::string bytes, const std::string& name,
                                const fs::path& folder) {
  if (bytes.size() > max_manifest_bytes)
    reject("{}: a manifest holds at most {}", name, format_size(max_manifest_bytes));
  const JsonFile file(std::move(bytes), name);
  return Reader(folder).read(file.root());
}

Manifest parse_manifest(std::string bytes, const std::string& name, const fs::path& folder) {
  return parse_contents(std::move(bytes), name, folder).manifest;
}

std::pair<std::string, ManifestContents> read_manifest(const fs::path& path) {
  std::string bytes = read_file(path, max_manifest_bytes);
  for (int attempt = 1;; ++attempt) {
    try {
      ManifestContents contents = parse_contents(bytes, path, path.parent_path());
      return {std::move(bytes), std::move(contents)};
    } catch (const Error&) {
      // A read that a recording process overtakes gets the end of an element without its start.
      std::string again = read_file(path, max_manifest_bytes);
      if (again == bytes || attempt == 10) throw;
      bytes = std::move(again);
    }
  }
}

Manifest Manifest::from_json(std::string_view text) {
  return parse_manifest(std::string(text), "manifest", ".");
}

Manifest Manifest::from_file(const fs::path& path) {
  if (Bundle::is_bundle(path) || path.extension() == ".fjb") return manifest_of(Bundle(path));
  if (!model_config_at(path).empty()) return from_model(path);
  return read_manifest(path).second.manifest;
}

Manifest manifest_of(const Bundle& bundle) {
  Manifest manifest = parse_manifest(bundle.manifest(), bundle.name() + "'s manifest", ".");
  if (!bundle.is_file()) return manifest;
  Manifest placed;
  for (const auto& [identity, extension] : ManifestAccess::extensions(manifest))
    ManifestAccess::add(placed,
                        {extension->key, extension->problem, {fs::absolute(bundle.name())}});
  return std::move(manifest.add(placed));
}

}  // namespace fusejit
