// Writes a manifest in one fixed form, with a line for each op, set of parameters and line of
// source, so that manifests diff well and equal ones are equal byte for byte.
#include <algorithm>

#include <nlohmann/json.hpp>

#include "deploy/json_editor.hpp"
#include "deploy/manifest_item.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "support/value.hpp"

namespace fusejit {
namespace {

using nlohmann::ordered_json;

ordered_json text_json(const std::string& text) {
  return is_utf8(text) ? ordered_json(text) : ordered_json{{"hex", hex(text)}};
}

ordered_json lines_json(const std::string& text) {
  ordered_json lines;
  for (std::size_t begin = 0; begin <= text.size();) {
    const std::size_t end = std::min(text.find('\n', begin), text.size());
    lines.push_back(text_json(text.substr(begin, end - begin)));
    begin = end + 1;
  }
  return lines;
}

ordered_json bare_json(const Value& value) {
  if (const auto* text = std::get_if<std::string>(&variant_of(value))) return text_json(*text);
  // By way of its text, so that a float keeps its own few digits and not a double's.
  const std::string text = to_text(value);
  // JSON has no inf or nan, and loses -0.
  const bool is_literal = text != "-0" && ordered_json::accept(text);
  return is_literal ? ordered_json::parse(text) : ordered_json(text);
}

/// An op knows its parameters' types. A user's kernel needs them spelled out.
ordered_json typed_json(const Value& value) {
  const auto& held = variant_of(value);
  if (std::holds_alternative<std::string>(held)) return {{"string", bare_json(value)}};
  if (std::holds_alternative<float>(held)) return {{"fp32", bare_json(value)}};
  if (std::holds_alternative<double>(held)) return {{"fp64", bare_json(value)}};
  return bare_json(value);
}

ordered_json params_json(const Program& program) {
  ordered_json params = ordered_json::object();
  if (program.builtin) params["op"] = program.name;
  for (const auto& [name, value] : program.params)
    params[name] = program.builtin ? bare_json(value) : typed_json(value);
  return params;
}

/// A fused function has no name or parameters that a reader could know.
ordered_json op_json(const ManifestItem& item) {
  if (item.op->graph.empty()) return params_json(item.program);
  return {{"graph", split(item.op->graph, "\n")}};
}

int version_for(const ManifestItem& item) { return item.op->graph.empty() ? 1 : 2; }

/// The members that hold copies of a kernel's source and headers.
ordered_json copied_sources(const Program& program) {
  if (!program.untracked.empty())
    reject("{} cannot be written down, because {}", program.name, program.untracked);
  const SourceFile& source = program.files->front();
  ordered_json members{{"name", text_json(source.name)}, {"source", lines_json(source.text)}};
  // Their names differ, so they are appended without the search that operator[] makes.
  ordered_json::object_t headers;
  headers.reserve(program.files->size());
  for (const SourceFile& file : std::span(*program.files).subspan(1))
    headers.emplace_back(std::string(virtual_folder) + file.name, lines_json(file.text));
  if (!headers.empty()) members["headers"] = std::move(headers);
  return members;
}

ordered_json kernel_json(const Program& program, ordered_json::array_t params,
                         const ordered_json& sources) {
  ordered_json kernel{{"entry", text_json(program.entry)}, {"params", std::move(params)}};
  for (const std::string& flag : program.flags) kernel["flags"].push_back(text_json(flag));
  if (program.arch_specific) kernel["arch_specific"] = true;
  kernel.update(sources);
  return kernel;
}

ordered_json extension_json(const ManifestExtension& extension) {
  if (!extension.problem.empty()) {
    return {{"name", text_json(std::string(extension.key["name"]))},
            {"problem", text_json(extension.problem)}};
  }
  ordered_json::array_t fields;
  for (const auto& [label, value] : extension.key.fields())
    fields.push_back(ordered_json::array({text_json(label), text_json(value)}));
  return {{"key", std::move(fields)}};
}

/// How many levels of a value have a line for each of their parts.
constexpr int manifest_levels = 5, kernel_levels = 3, op_levels = 0;

int levels_of_member(const std::string& key, int at_most) {
  if (key == "arch" || key == "entry" || key == "flags" || key == "include_dirs") return 0;
  const bool is_list_of_lines = key == "ops" || key == "params" || key == "source" || key == "key";
  return is_list_of_lines ? std::min(at_most, 1) : at_most;
}

/// dump() spreads every level over lines or none, so the upper `levels` are spread here.
std::string laid_out(const ordered_json& value, int levels) {
  if (!value.is_structured()) return value.dump();
  if (value.contains("graph") && value.size() == 1 && value["graph"].is_array() && levels == 0)
    return R"({"graph": )" + laid_out(value["graph"], 1) + '}';
  if (levels == 0)  // A line break is never inside a string.
    return replace_all(replace_all(value.dump(0), ",\n", ", "), "\n", "");
  std::vector<std::string> lines;
  for (const auto& [key, part] : value.items()) {
    lines.push_back(value.is_array()
                        ? laid_out(part, levels - 1)
                        : json_member(key, laid_out(part, levels_of_member(key, levels - 1))));
  }
  return json_block(lines, value.is_array() ? "[]" : "{}");
}

}  // namespace

ManifestElement element_of(Arch arch) { return {"arch", text_json(arch.name()).dump()}; }

ManifestElement element_of(const ManifestExtension& extension) {
  return {"extensions", laid_out(extension_json(extension), kernel_levels), 2};
}

ManifestElement element_of(const ManifestItem& item, const ManifestContents& contents) {
  const Program& program = item.program;
  if (item.op != nullptr) return {"ops", laid_out(op_json(item), op_levels), version_for(item)};
  const auto reference = contents.references.find(sources_of(program));
  const ordered_json sources = reference != contents.references.end()
                                   ? ordered_json::parse(reference->second)
                                   : copied_sources(program);
  ordered_json::array_t params;
  params.push_back(params_json(program));
  return {"kernels", laid_out(kernel_json(program, std::move(params), sources), kernel_levels)};
}

std::string Manifest::to_json() const {
  struct Group {
    const Program* program = nullptr;
    ordered_json::array_t params;
  };
  std::map<std::string, Group> groups;  // Specializations of one kernel share their source.
  ordered_json::array_t archs, ops, kernels;
  int version = 1;
  for (const int number : archs_) archs.emplace_back(Arch{number}.name());
  for (const auto& [identity, item] : items_) {
    if (item->op != nullptr) {
      ops.push_back(op_json(*item));
      version = std::max(version, version_for(*item));
      continue;
    }
    Program unspecialized = item->program;
    unspecialized.params.clear();
    Group& group = groups[identity_of(unspecialized)];
    group.program = &item->program;
    group.params.push_back(params_json(item->program));
  }
  for (auto& [identity, group] : groups) {
    kernels.push_back(
        kernel_json(*group.program, std::move(group.params), copied_sources(*group.program)));
  }

  ordered_json manifest{{"version", extensions_.empty() ? version : 2},
                        {"arch", std::move(archs)},
                        {"ops", std::move(ops)},
                        {"kernels", std::move(kernels)}};
  for (const auto& [identity, extension] : extensions_)
    manifest["extensions"].push_back(extension_json(*extension));
  std::string text = laid_out(manifest, manifest_levels) + '\n';
  if (text.size() > max_manifest_bytes)
    reject("the manifest would pass the limit of {}", format_size(max_manifest_bytes));
  return text;
}

}  // namespace fusejit
