#include <algorithm>

#include "deploy/manifest_item.hpp"
#include "ops/fused/fused_op.hpp"
#include "runtime/request.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

/// Where only a program's parameters or identity matter. Every op and kernel can be planned for it.
constexpr Arch any_arch{90};

constexpr std::size_t max_params = 256;

Choices parse_choices(const Op& op, const std::string& word) {
  const auto equals = word.find('=');
  if (equals == std::string::npos) reject("write '{}' as name=value", word);
  Choices choices{word.substr(0, equals), {}};
  const Variable& param = op.param(choices.name);
  for (const std::string& text : split(word.substr(equals + 1), ",")) {
    // "4,096" and "0,5" would otherwise be read as two values each.
    if (param.type != Variable::Type::dtype && text.size() > 1 && text[0] == '0' &&
        is_digit(text[1])) {
      reject("{}: a comma separates values; write numbers like 4096 or 0.5", word);
    }
    choices.values.push_back(within(choices.name, [&] { return param.parse(text); }));
  }
  return choices;
}

}  // namespace

std::string identity_of(const Program& program) {
  if (program.builtin) return program.from_graph ? program.name : program.describe();
  return formatted("{} {}", program.describe(), hex(Request(program, any_arch).key.id()));
}

std::string sources_of(const Program& program) {
  std::string sources;
  for (const SourceFile& file : *program.files)
    sources += formatted("{} {}\n", file.digest, file.name);
  return sources;
}

std::size_t count_combinations(const std::vector<Choices>& choices) {
  if (choices.size() > max_params) reject("a kernel takes at most {} parameters", max_params);
  std::size_t count = 1;
  for (const auto& [name, values] : choices) {
    if (values.empty()) reject("{} has no value", name);
    if (std::ranges::count(choices, name, &Choices::name) > 1) reject("{} is given twice", name);
    count *= values.size();
    if (count > ManifestAccess::max_items) {
      reject("the lists give over {} combinations, which is the limit", ManifestAccess::max_items);
    }
  }
  return count;
}

void for_each_combination(const std::vector<Choices>& choices,
                          const std::function<void(const Params&)>& visit) {
  const std::size_t count = count_combinations(choices);
  for (std::size_t index = 0; index < count; ++index) {
    Params params;
    std::size_t rest = index;
    for (const auto& [name, values] : choices) {
      params.push_back({name, values[rest % values.size()]});
      rest /= values.size();
    }
    visit(params);
  }
}

void add_combinations(Manifest& manifest, const Op& op, const std::vector<Choices>& choices) {
  for_each_combination(choices, [&](const Params& params) {
    Program named;
    named.name = op.name;
    named.builtin = true;
    named.params = Spec(op, params).params();
    ManifestAccess::add(manifest, std::move(named));
  });
}

std::vector<Arch> ManifestAccess::archs(const Manifest& manifest) {
  std::vector<Arch> archs;
  for (const int number : manifest.archs_) archs.push_back({number});
  return archs;
}

void ManifestAccess::add(Manifest& manifest, Program program) {
  ManifestItem item;
  const std::string identity = identity_of(program);
  if (program.builtin) {
    item.op = &find_op(program.name);
    item.program.builtin = true;
    item.program.from_graph = program.from_graph;
    item.program.name = std::move(program.name);
    item.program.params = std::move(program.params);
  } else {
    item.program = std::move(program);
  }
  if (manifest.size() >= max_items && !manifest.items_.contains(identity)) {
    reject("a manifest holds at most {} ops and kernels", max_items);
  }
  manifest.items_.try_emplace(identity, std::make_shared<const ManifestItem>(std::move(item)));
}

void ManifestAccess::add(Manifest& manifest, ManifestExtension extension) {
  const Key& key = extension.key;
  const std::string identity = formatted("{} {} {}", key["name"], hex(key.id()), extension.problem);
  const auto known = manifest.extensions_.find(identity);
  if (known != manifest.extensions_.end()) {
    extension.bundles.insert(known->second->bundles.begin(), known->second->bundles.end());
  } else if (manifest.size() >= max_items) {
    reject("a manifest holds at most {} ops and kernels", max_items);
  }
  manifest.extensions_[identity] = std::make_shared<const ManifestExtension>(std::move(extension));
}

Manifest& Manifest::add_op(std::string_view text) {
  // Spaces may stand around = and after commas.
  std::string tidy = join(split(text, " \t\r\n"), " ");
  for (const auto& [loose, tight] : {std::pair{" =", "="}, {"= ", "="}, {", ", ","}}) {
    tidy = replace_all(tidy, loose, tight);
  }
  const std::vector<std::string> words = split(tidy, " ");
  if (words.empty()) reject("name an op, as in 'rms_norm hidden=4096 dtype=bf16'");

  const Op& op = find_op(words[0]);
  std::vector<Choices> choices;
  for (const std::string& word : std::span(words).subspan(1))
    choices.push_back(parse_choices(op, word));
  Manifest added;  // Apart, so that a failure leaves this one as it was.
  add_combinations(added, op, choices);
  return add(added);
}

Manifest& Manifest::add_graph(std::string_view text) {
  add_combinations(*this, FusedOp::of(fusion::Graph::parse(text)).op(), {});
  return *this;
}

Manifest& Manifest::add_kernel(const Source& source, std::string_view entry, const Params& params,
                               const KernelOptions& options) {
  ManifestAccess::add(*this, user_program(source, entry, params, options));
  return *this;
}

Manifest& Manifest::add_arch(std::string_view arch) {
  for (const Arch each : Arch::parse_list(arch)) ManifestAccess::add(*this, each);
  return *this;
}

Manifest& Manifest::add(const Manifest& other) {
  const auto is_new = [this](const auto& item) { return !items_.contains(item.first); };
  const auto is_new_extension = [this](const auto& each) {
    return !extensions_.contains(each.first);
  };
  const auto added =
      static_cast<std::size_t>(std::ranges::count_if(other.items_, is_new) +
                               std::ranges::count_if(other.extensions_, is_new_extension));
  if (size() + added > ManifestAccess::max_items) {
    reject("a manifest holds at most {} ops and kernels", ManifestAccess::max_items);
  }
  items_.insert(other.items_.begin(), other.items_.end());
  archs_.insert(other.archs_.begin(), other.archs_.end());
  for (const auto& [identity, extension] : other.extensions_)
    ManifestAccess::add(*this, *extension);
  return *this;
}

}  // namespace fusejit
