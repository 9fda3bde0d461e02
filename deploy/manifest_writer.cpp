// Writes a manifest in one fixed form, with a line for each op, set of parameters and line of
// source, so that manifests diff well and equal ones are equal byte for byte.
#include <cmath>

#include <nlohmann/json.hpp>

#include "deploy/json_editor.hpp"
#include "deploy/manifest_item.hpp"
#include "support/error.hpp"
#include "support/text.hpp"
#include "support/value.hpp"

namespace fusejit {
namespace {

std::string text_json(const std::string& text) {
  return is_utf8(text) ? nlohmann::json(text).dump() : formatted(R"({{"hex": "{}"}})", hex(text));
}

std::string lines_json(const std::string& text) {
  std::vector<std::string> lines;
  for (std::size_t begin = 0; begin <= text.size();) {
    const std::size_t end = std::min(text.find('\n', begin), text.size());
    lines.push_back(text_json(text.substr(begin, end - begin)));
    begin = end + 1;
  }
  return json_block(lines, "[]");
}

/// An op knows its parameters' types. A user's kernel needs them spelled out.
std::string value_json(const Value& value, bool typed) {
  if (const auto* text = std::get_if<std::string>(&variant_of(value))) {
    return typed ? formatted(R"({{"string": {}}})", text_json(*text)) : text_json(*text);
  }
  const std::string text = to_text(value);
  const bool is_number =
      !std::holds_alternative<DType>(variant_of(value)) && !contains(text, "n") && text != "-0";
  std::string json = is_number ? text : '"' + text + '"';  // JSON has no inf or nan, and loses -0.
  if (typed && std::holds_alternative<float>(variant_of(value)))
    return formatted(R"({{"fp32": {}}})", json);
  if (typed && std::holds_alternative<double>(variant_of(value)))
    return formatted(R"({{"fp64": {}}})", json);
  return json;
}

std::string params_json(const Program& program) {
  std::vector<std::string> members;
  if (program.builtin) members.push_back(R"("op": )" + text_json(program.name));
  for (const auto& [name, value] : program.params) {
    members.push_back(formatted(R"("{}": {})", name, value_json(value, !program.builtin)));
  }
  return '{' + join(members, ", ") + '}';
}

/// The members that hold copies of a kernel's source and headers.
std::vector<std::string> copied_sources(const Program& program) {
  if (!program.untracked.empty())
    reject("{} cannot be written down, because {}", program.name, program.untracked);
  std::vector<std::string> headers;
  for (const SourceFile& file : std::span(*program.files).subspan(1)) {
    headers.push_back(formatted(R"("{}{}": {})", virtual_folder, file.name, lines_json(file.text)));
  }
  const SourceFile& source = program.files->front();
  std::vector members{R"("name": )" + text_json(source.name),
                      R"("source": )" + lines_json(source.text)};
  if (!headers.empty()) members.push_back(R"("headers": )" + json_block(headers, "{}"));
  return members;
}

std::string kernel_json(const Program& program, const std::vector<std::string>& params,
                        const std::vector<std::string>& sources) {
  std::vector<std::string> flags;
  for (const std::string& flag : program.flags) flags.push_back(text_json(flag));
  std::vector members{R"("entry": )" + text_json(program.entry),
                      R"("params": )" + json_block(params, "[]")};
  if (!flags.empty()) members.push_back(formatted(R"("flags": [{}])", join(flags, ", ")));
  if (program.arch_specific) members.emplace_back(R"("arch_specific": true)");
  members.insert(members.end(), sources.begin(), sources.end());
  return json_block(members, "{}");
}

}  // namespace

std::string item_json(const ManifestItem& item, const ManifestContents& contents) {
  const Program& program = item.program;
  if (item.op != nullptr) return params_json(program);
  const auto reference = contents.references.find(sources_of(program));
  return kernel_json(
      program, {params_json(program)},
      reference != contents.references.end() ? reference->second : copied_sources(program));
}

std::string Manifest::to_json() const {
  struct Group {
    const Program* program = nullptr;
    std::vector<std::string> params;
  };
  std::map<std::string, Group> groups;  // Specializations of one kernel share their source.
  std::vector<std::string> archs, ops, kernels;
  for (const int number : archs_) archs.push_back(text_json(Arch{number}.name()));
  for (const auto& [identity, item] : items_) {
    if (item->op != nullptr) {
      ops.push_back(params_json(item->program));
      continue;
    }
    Program unspecialized = item->program;
    unspecialized.params.clear();
    Group& group = groups[identity_of(unspecialized)];
    group.program = &item->program;
    group.params.push_back(params_json(item->program));
  }
  kernels.reserve(groups.size());
  for (const auto& [identity, group] : groups)
    kernels.push_back(kernel_json(*group.program, group.params, copied_sources(*group.program)));

  std::string text = json_block({R"("version": 1)", formatted(R"("arch": [{}])", join(archs, ", ")),
                                 R"("ops": )" + json_block(ops, "[]"),
                                 R"("kernels": )" + json_block(kernels, "[]")},
                                "{}") +
                     '\n';
  if (text.size() > max_manifest_bytes)
    reject("the manifest would pass the limit of {}", format_size(max_manifest_bytes));
  return text;
}

}  // namespace fusejit
