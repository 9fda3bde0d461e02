#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "ops/core/op.hpp"
#include "support/text.hpp"

namespace fusejit::cli {
namespace {

const char* name_of(Variable::Type type) {
  constexpr std::array names{"integer", "real", "boolean", "dtype", "choice"};
  return names.at(static_cast<std::size_t>(type));
}

std::string help_of(const Variable& param) {
  return param.type == Variable::Type::activation ? join(param.choices(), ", ") : param.help;
}

Json default_of(const Variable& param) {
  if (param.fallback.empty() || param.follows >= 0) return nullptr;
  const bool is_name =
      param.type == Variable::Type::dtype || param.type == Variable::Type::activation;
  return is_name ? Json(param.fallback) : Json::parse(param.fallback);
}

Json listing_of(const Op& op) {
  Json params = Json::array();
  for (const Variable& param : op.signature.parameters()) {
    params.push_back({{"name", param.name},
                      {"type", name_of(param.type)},
                      {"required", param.fallback.empty()},
                      {"default", default_of(param)},
                      {"default_from", param.follows >= 0 ? Json(param.fallback) : Json()},
                      {"choices", param.choices()},
                      {"help", help_of(param)}});
  }
  Json lines = Json::array();
  for (const std::string& line : split(op.signature.text, "\n")) lines.push_back(trim(line));
  return {{"op", op.name}, {"summary", op.summary}, {"params", params}, {"signature", lines}};
}

void print(const Op& op) {
  print_line(formatted("{}: {}", op.name, op.summary));
  std::vector<std::vector<std::string>> rows{{"", "PARAMETER", "TYPE", "DEFAULT", "MEANING"}};
  for (const Variable& param : op.signature.parameters()) {
    rows.push_back({"", param.name, name_of(param.type),
                    param.fallback.empty()
                        ? "(required)"
                        : formatted("{}{}", param.follows >= 0 ? "as " : "", param.fallback),
                    help_of(param)});
  }
  print_table(rows);
}

}  // namespace

int ops(const std::string& name, bool json) {
  std::vector chosen = named_ops();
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
