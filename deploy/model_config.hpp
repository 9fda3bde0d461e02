/// A Hugging Face config.json, read as transformers reads it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "deploy/json_file.hpp"
#include "fusejit/dtype.hpp"
#include "support/file.hpp"

namespace fusejit {

/// Python writes Infinity and NaN, as in Mamba-2's time_step_limit, though JSON has neither. They
/// become what transformers 5 saves for them, such as {"__float__": "NaN"}.
JsonFile read_model_config(const fs::path& path);

/// A member for which null means the same as its absence.
std::optional<JsonFile::Node> optional_field(const std::optional<JsonFile::Node>& config,
                                             const std::string& key);

/// Likewise, of one that must be an object.
std::optional<JsonFile::Node> nested_config(const std::optional<JsonFile::Node>& config,
                                            const std::string& key);

/// Throws, saying what the field holds and what is `wanted`.
[[noreturn]] void refuse_field(const JsonFile::Node& field, std::string_view wanted);

/// A field that must be a string.
std::string name_in(const JsonFile::Node& field);

/// The types that the model may run in on a GPU. `chosen` takes the place of the config's own.
std::vector<DType> model_dtypes(const JsonFile::Node& root, std::optional<DType> chosen);

}  // namespace fusejit
