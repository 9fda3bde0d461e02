// Derives a manifest from a Hugging Face config.json.
#include "deploy/model.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "cache/bundle.hpp"
#include "deploy/families.hpp"
#include "deploy/model_config.hpp"
#include "fusejit/manifest.hpp"
#include "ops/core/spec.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

using Node = JsonFile::Node;

constexpr const char* advice =
    "With torch and transformers installed, the Python package lists any model's kernels, as "
    "`python -m fusejit`. Or run "
    "the model once with FUSEJIT_RECORD=kernels.json, and give that file";

/// One config's values, as an op's parameters. Nothing but numbers and known names comes out.
class Fields {
 public:
  Fields(const Family& family, std::optional<Node> config, DType dtype, int ranks)
      : family_(family), config_(std::move(config)), dtype_(dtype), ranks_(ranks) {}

  /// Fills in the braces of one of the family's ops. Empty if the model will not call it.
  std::string fill(std::string_view op) const {
    std::string text;
    for (auto open = op.find('{'); open != std::string_view::npos; open = op.find('{')) {
      const auto close = op.find('}', open);
      const std::string filled = value(std::string(op.substr(open + 1, close - open - 1)));
      if (filled.empty()) return {};
      text.append(op.substr(0, open)).append(filled);
      op.remove_prefix(close + 1);
    }
    text += op;
    return contains(text, " dtype=") ? text : formatted("{} dtype={}", text, name_of(dtype_));
  }

 private:
  std::string value(const std::string& name) const {
    if (name == "dtype") return std::string(name_of(dtype_));
    if (name.starts_with("hidden_act")) return activation(name);
    // Some versions of transformers read Gemma's "gelu" as the tanh form.
    if (name == "gemma_act") return word("hidden_act") == "gelu" ? "gelu_tanh" : "";
    if (contains(name, "eps")) return formatted("{}", number(name, "a number from 0 to 2^30"));
    return std::to_string(size(name));
  }

  /// Only a field that is absent has the default. A null is there, and transformers refuses it.
  std::optional<Node> given(const std::string& name) const {
    if (!config_ || !config_->has(name)) return std::nullopt;
    return (*config_)[name];
  }

  /// Empty if the field holds null, a list or an object.
  std::string text(const std::string& name) const {
    const auto field = given(name);
    if (!field) return family_.defaults.at(name);
    return field->json().is_null() || field->json().is_structured() ? "" : field->scalar();
  }

  [[noreturn]] void refuse(const std::string& name, std::string_view wanted) const {
    refuse_field(given(name).value(), wanted);
  }

  std::string word(const std::string& name) const {
    const auto field = given(name);
    return field ? name_in(*field) : text(name);
  }

  bool flag(const std::string& name) const {
    if (const auto field = given(name); field && !field->json().is_boolean())
      refuse(name, "true or false");
    return text(name) == "true";
  }

  double number(const std::string& name, std::string_view wanted) const {
    const double found = parse_number<double>(text(name)).value_or(-1);
    if (std::isnan(found) || found < 0 || found > 1 << 30) refuse(name, wanted);
    return found;
  }

  std::int64_t whole(const std::string& name) const {
    if (name.ends_with("_rank") && text(name) == "auto") return (whole("hidden_size") + 15) / 16;
    constexpr const char* wanted = "a positive whole number up to 2^30";
    const double found = number(name, wanted);
    if (found < 1 || std::trunc(found) != found) refuse(name, wanted);
    return static_cast<std::int64_t>(found);
  }

  std::int64_t size(const std::string& name) const {
    if (name == "mlp_shard") return shard(whole("intermediate_size"));
    if (name == "inner_size") return scaled(whole("hidden_size"), "expand");
    if (name == "adjusted_mlp_size") return adjusted_mlp_size();
    if (name == "adjusted_mlp_shard") return shard(adjusted_mlp_size());
    if (name == "head_size") return head_size();
    return whole(name);
  }

  std::int64_t scaled(std::int64_t size, const std::string& factor) const {
    const double product = static_cast<double>(size) * number(factor, "a positive number");
    if (product < 1) refuse(factor, formatted("a factor that leaves any of {} columns", size));
    return static_cast<std::int64_t>(product);
  }

  std::int64_t shard(std::int64_t width) const {
    if (width % ranks_ != 0)
      reject("the layers' inner width of {} cannot be divided among {} ranks", width, ranks_);
    return width / ranks_;
  }

  /// A null head_dim leaves it to the other fields.
  std::int64_t head_size() const {
    if (optional_field(config_, "head_dim")) return whole("head_dim");
    const std::int64_t hidden = whole("hidden_size");
    const std::int64_t heads = whole("num_attention_heads");
    if (heads > hidden)
      config_.value().refuse(formatted("{} attention heads exceed the hidden_size", heads));
    return hidden / heads;
  }

  /// LFM2's. A null multiplier skips the rounding up, too.
  std::int64_t adjusted_mlp_size() const {
    const std::string name = given("block_ff_dim") ? "block_ff_dim" : "intermediate_size";
    if (!flag("block_auto_adjust_ff_dim")) return whole(name);
    const std::int64_t reduced = 2 * whole(name) / 3;
    if (reduced == 0) refuse(name, "2 or more");
    const std::string factor = "block_ffn_dim_multiplier";
    if (const auto field = given(factor); field && field->json().is_null()) return reduced;
    const std::int64_t step = whole("block_multiple_of");
    return (scaled(reduced, factor) + step - 1) / step * step;
  }

  std::string activation(const std::string& name) const {
    static const std::map<std::string, std::string> ours{{"silu", "silu"},
                                                         {"swish", "silu"},
                                                         {"relu", "relu"},
                                                         {"gelu", "gelu"},
                                                         {"gelu_pytorch_tanh", "gelu_tanh"}};
    const auto found = ours.find(word(name));
    if (found != ours.end()) return found->second;
    throw UnlistedModel(
        formatted("the activation '{}' is not one of silu, relu, gelu and gelu_pytorch_tanh. {}",
                  word(name), advice));
  }

  const Family& family_;
  std::optional<Node> config_;
  DType dtype_;
  int ranks_;
};

/// What training adds to a line of Family::ops. Nothing for an update, which has no gradient.
std::string backward_of(const std::string& line) {
  std::vector<std::string> words = split(line, " ");
  if (words[0].ends_with("_update")) return {};
  if (words[0].starts_with("patched_")) return line + " training=true";
  words[0] += "_backward";
  return join(words, " ");
}

void add_family(Manifest& manifest, const Family& family, const std::optional<Node>& config,
                DType dtype, const ModelOptions& options) {
  const Fields fields(family, config, dtype, options.tensor_parallel);
  for (const std::string& op : family.ops) {
    const std::string forward = fields.fill(op);
    if (forward.empty()) continue;
    try {
      manifest.add_op(forward);
      if (const std::string backward = backward_of(forward); options.training && !backward.empty())
        manifest.add_op(backward);
    } catch (const Error& error) {
      log::warn("a layer is left out, as fusejit.patch() would leave it: {}", error.what());
    }
  }
}

const Family& find_family(const JsonFile& file, const std::string& model_type) {
  std::vector<std::string> known{"gemma3"};
  for (const auto& [name, family] : all_families()) {
    if (contains(name, " ")) continue;
    if (name == model_type) return family;
    known.push_back(name);
  }
  std::ranges::sort(known);
  throw UnlistedModel(formatted("{}: the model type '{}' is not one of {}. {}", file.name(),
                                model_type, join(known, ", "), advice));
}

JsonFile config_at(const fs::path& path) {
  return read_model_config(is_folder(path) ? path / "config.json" : path);
}

}  // namespace

fs::path model_config_at(const fs::path& path) {
  if (is_folder(path)) return path / "config.json";
  if (!is_file(path) || Bundle::is_bundle(path)) return {};
  try {
    const JsonFile file = read_model_config(path);
    const bool is_manifest = file.root().has("ops") || file.root().has("kernels");
    if (!is_manifest && (file.root().has("model_type") || path.filename() == "config.json"))
      return path;
  } catch (const Error&) {
    if (path.filename() == "config.json") return path;  // Either reader will say what is wrong.
  }
  return {};
}

std::vector<DType> model_dtypes(const fs::path& path, std::optional<DType> chosen) {
  return model_dtypes(config_at(path).root(), chosen);
}

bool lists_only_text(const fs::path& path) {
  const JsonFile file = config_at(path);
  const auto model_type = optional_field(file.root(), "model_type");
  return model_type && name_in(*model_type) != "gemma3" &&
         optional_field(nested_config(file.root(), "text_config"), "model_type");
}

Manifest Manifest::from_model(const fs::path& path, const ModelOptions& options) {
  if (options.tensor_parallel < 1)
    reject("tensor_parallel is {}; it must be at least 1", options.tensor_parallel);
  const JsonFile file = config_at(path);
  const Node root = file.root();
  if (!optional_field(root, "model_type"))
    root.refuse(formatted("a model's config must have a model_type. {}", advice));

  std::string model_type = name_in(root["model_type"]);
  const bool is_gemma3 = model_type == "gemma3";
  std::optional<Node> text = nested_config(root, "text_config");
  if (is_gemma3) {
    model_type = "gemma3_text";
  } else if (const auto inner = optional_field(text, "model_type")) {
    model_type = name_in(*inner);
  } else {
    text = root;
  }
  const Family& family = find_family(file, model_type);
  if (lists_only_text(path)) {
    log::warn(
        "{}: only the text model's kernels are listed, and fusejit.patch() takes other layers too; "
        "record a run, or use the Python package where transformers can build this model",
        file.name());
  }

  Manifest manifest;
  for (const DType dtype : model_dtypes(root, options.dtype)) {
    check_storage_type(file.name() + ": the dtype", dtype);
    add_family(manifest, family, text, dtype, options);
    if (is_gemma3)
      add_family(manifest, all_families().at("gemma3 vision"), nested_config(root, "vision_config"),
                 dtype, options);
  }
  return manifest;
}

}  // namespace fusejit
