#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "ops/core/op.hpp"

namespace fusejit::cli {
namespace {

const char* name_of(OpParam::Type type) {
  constexpr std::array names{"integer", "real", "boolean", "dtype", "choice"};
  return names.at(static_cast<std::size_t>(type));
}

/// Whether the parameter's default is another parameter's value.
bool follows_another(const Op& op, const OpParam& param) {
  return std::ranges::count(op.params, param.fallback, &OpParam::name) > 0;
}

Json default_of(const Op& op, const OpParam& param) {
  if (param.fallback.empty() || follows_another(op, param)) return nullptr;
  const bool is_name = param.type == OpParam::Type::dtype || param.type == OpParam::Type::choice;
  return is_name ? Json(param.fallback) : Json::parse(param.fallback);
}

Json listing_of(const Op& op) {
  Json params = Json::array();
  for (const OpParam& param : op.params) {
    params.push_back({{"name", param.name},
                      {"type", name_of(param.type)},
                      {"required", param.fallback.empty()},
                      {"default", default_of(op, param)},
                      {"default_from", follows_another(op, param) ? Json(param.fallback) : Json()},
                      {"choices", std::vector(param.choices.begin(), param.choices.end())},
                      {"help", param.help}});
  }
  return {{"op", op.name}, {"summary", op.summary}, {"params", params}};
}

void print(const Op& op) {
  print_line(formatted("{}: {}", op.name, op.summary));
  std::vector<std::vector<std::string>> rows{{"", "PARAMETER", "TYPE", "DEFAULT", "MEANING"}};
  for (const OpParam& param : op.params) {
    rows.push_back(
        {"", std::string(param.name), name_of(param.type),
         param.fallback.empty()
             ? "(required)"
             : formatted("{}{}", follows_another(op, param) ? "as " : "", param.fallback),
         std::string(param.help)});
  }
  print_table(rows);
}

}  // namespace

int ops(const std::string& name, bool json) {
  std::vector chosen(all_ops().begin(), all_ops().end());
  if (!name.empty()) chosen = {&find_op(name)};
  Json list = Json::array();
  for (const Op* op : chosen) {
    list.push_back(listing_of(*op));
    if (json) continue;
    if (op != chosen.front()) print_line("");
    print(*op);
  }
  if (json) print_json({{"ops", list}});
  return exit_success;
}

}  // namespace fusejit::cli
