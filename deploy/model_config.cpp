#include "deploy/model_config.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "deploy/manifest_item.hpp"
#include "support/log.hpp"
#include "support/text.hpp"
#include "support/value.hpp"

namespace fusejit {
namespace {

constexpr const char* float_tag = "__float__";

std::string with_tagged_floats(std::string_view text) {
  constexpr std::array<std::string_view, 3> words{"-Infinity", "Infinity", "NaN"};
  std::string tagged;
  for (bool in_string = false; !text.empty();) {
    std::size_t length = in_string && text[0] == '\\' ? 2 : 1;
    const auto is_next = [&](std::string_view each) { return text.starts_with(each); };
    const auto word = in_string ? words.end() : std::ranges::find_if(words, is_next);
    if (word != words.end()) {
      length = word->size();
      tagged += formatted(R"({{"{}": "{}"}})", float_tag, *word);
    } else {
      in_string ^= text[0] == '"';
      tagged += text.substr(0, length);
    }
    text.remove_prefix(std::min(length, text.size()));
  }
  return tagged;
}

/// What one of transformers' quantizers makes of the type that a model is loaded in.
struct Quantizer {
  std::vector<DType> keeps;
  std::vector<DType> otherwise;  ///< What it casts to, or tells the user to choose from.
  bool is_certain = true;        ///< transformers skips a method spelled "AWQ"; others apply it.
};

/// None if the model's quantizer, if it has one, keeps every type.
std::optional<Quantizer> quantizer_of(const JsonFile::Node& root) {
  using enum DType;
  static const std::map<std::string, Quantizer> quantizers{{"awq", {{fp16, fp32}, {fp16}}},
                                                           {"fbgemm_fp8", {{bf16}, {bf16}}},
                                                           {"fp_quant", {{bf16}, {bf16}}},
                                                           {"higgs", {{fp16, bf16}, {fp16, bf16}}},
                                                           {"spqr", {{fp16}, {fp16}}}};
  auto config = nested_config(root, "quantization_config");
  if (!config || config->json().empty())
    config = nested_config(nested_config(root, "text_config"), "quantization_config");
  for (const char* key : {"load_in_4bit", "load_in_8bit"}) {
    // These choose bitsandbytes, whatever the method is.
    if (const auto flag = optional_field(config, key); flag && flag->json() == true) return {};
  }
  if (!config || !config->has("quant_method")) return {};
  const std::string method = name_in((*config)["quant_method"]);
  const auto found = quantizers.find(lower(trim(method)));
  if (found == quantizers.end()) return {};
  return Quantizer{found->second.keeps, found->second.otherwise, method == found->first};
}

std::optional<DType> saved_dtype(const JsonFile::Node& root) {
  for (const auto& config : {std::optional(root), nested_config(root, "text_config")}) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (const auto given = optional_field(config, key)) {
        const std::string name = name_in(*given);
        return given->check([&] { return parse_dtype(name); });
      }
    }
  }
  return {};
}

}  // namespace

JsonFile read_model_config(const fs::path& path) {
  std::string bytes = read_file(path, max_manifest_bytes);
  const std::string text = within(path.string(), [&] { return decode_text(std::move(bytes)); });
  return {with_tagged_floats(text), path, JsonFile::RepeatedKey::last_wins};
}

std::optional<JsonFile::Node> optional_field(const std::optional<JsonFile::Node>& config,
                                             const std::string& key) {
  if (!config || !config->has(key) || (*config)[key].json().is_null()) return std::nullopt;
  return (*config)[key];
}

std::optional<JsonFile::Node> nested_config(const std::optional<JsonFile::Node>& config,
                                            const std::string& key) {
  auto nested = optional_field(config, key);
  if (nested && (!nested->json().is_object() || nested->has(float_tag)))
    refuse_field(*nested, "an object");
  return nested;
}

void refuse_field(const JsonFile::Node& field, std::string_view wanted) {
  const nlohmann::json& json = field.json();
  const std::string found = field.has(float_tag)   ? field[float_tag].scalar()
                            : json.is_structured() ? formatted("this {}", json.type_name())
                                                   : json.dump();
  field.refuse(formatted("{} is not {}", found, wanted));
}

std::string name_in(const JsonFile::Node& field) {
  if (!field.json().is_string()) refuse_field(field, "a name");
  return field.scalar();
}

std::vector<DType> model_dtypes(const JsonFile::Node& root, std::optional<DType> chosen) {
  const std::optional<DType> loaded = chosen ? chosen : saved_dtype(root);
  const std::optional<Quantizer> quantizer = quantizer_of(root);
  if (quantizer && (!loaded || std::ranges::count(quantizer->keeps, *loaded) == 0)) {
    std::vector<DType> dtypes = quantizer->otherwise;
    // Whoever chooses a type may cast the model back to it, or run it with other code.
    if (loaded && (chosen || !quantizer->is_certain)) dtypes.push_back(*loaded);
    return dtypes;
  }
  if (!loaded)
    log::warn("the config names no dtype, so it is taken to be fp32; --dtype gives another");
  return {loaded.value_or(DType::fp32)};
}

}  // namespace fusejit
