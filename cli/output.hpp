/// Results go to standard output, as text or JSON. Progress and problems go to standard error.
#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "support/format.hpp"

namespace fusejit::cli {

using Json = nlohmann::ordered_json;

void print_line(std::string_view line);
void print_note(std::string_view line);
void print_exactly(std::string_view bytes);
void print_json(const Json& value);

/// Rows of cells, printed with the columns aligned.
void print_table(const std::vector<std::vector<std::string>>& rows);

/// "1 kernel", "2 kernels".
std::string counted(std::size_t count, std::string_view noun);

/// "5 min ago".
std::string format_age(std::chrono::system_clock::time_point time);

/// "2026-01-31T12:00:00Z".
std::string format_time(std::chrono::system_clock::time_point time);

}  // namespace fusejit::cli
