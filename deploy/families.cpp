#include "deploy/families.hpp"

#include "deploy/json_file.hpp"

namespace fusejit {
namespace {

constexpr const char* families_text =
#include "families.inc"
    ;

Family family_named(const JsonFile::Node& all, const std::string& name) {
  const JsonFile::Node its = all[name];
  Family family = its.has("like") ? family_named(all, its["like"].scalar()) : Family();
  for (const auto& [field, value] : its["defaults"].members())
    family.defaults[field] = value.scalar();
  if (its.has("ops")) family.ops = its["ops"].json();
  return family;
}

}  // namespace

const std::map<std::string, Family>& all_families() {
  static const auto families = [] {
    const JsonFile file(families_text, "families.json");
    std::map<std::string, Family> all;
    for (const auto& [name, its] : file.root().members())
      all[name] = family_named(file.root(), name);
    return all;
  }();
  return families;
}

}  // namespace fusejit
