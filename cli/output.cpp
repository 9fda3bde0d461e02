#include "cli/output.hpp"

#include <array>
#include <cstdio>
#include <ctime>

namespace fusejit::cli {
namespace {

/// Stored names may come from anywhere, so they do not get to send the terminal commands.
void print_to(std::FILE* stream, std::string_view line) {
  std::string safe(line);
  for (char& c : safe) {
    if (c >= '\0' && c < ' ' && c != '\n' && c != '\t') c = '?';
  }
  safe += '\n';
  std::fwrite(safe.data(), 1, safe.size(), stream);
}

}  // namespace

void print_line(std::string_view line) { print_to(stdout, line); }

void print_note(std::string_view line) { print_to(stderr, line); }

void print_exactly(std::string_view bytes) { std::fwrite(bytes.data(), 1, bytes.size(), stdout); }

void print_json(const Json& value) {
  print_line(value.dump(2, ' ', false, Json::error_handler_t::replace));
}

void print_table(const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i + 1 < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) line += formatted("{:{}}", row[i], widths[i] + 2);
    print_line(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

std::string counted(std::size_t count, std::string_view noun) {
  return formatted("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string format_age(std::chrono::system_clock::time_point time) {
  const auto minutes = (std::chrono::system_clock::now() - time) / std::chrono::minutes(1);
  if (minutes < 1) return "just now";
  if (minutes < 120) return formatted("{} min ago", minutes);
  const auto hours = minutes / 60;
  return hours < 48 ? formatted("{} h ago", hours) : formatted("{} days ago", hours / 24);
}

std::string format_time(std::chrono::system_clock::time_point time) {
  const std::time_t seconds = std::chrono::system_clock::to_time_t(time);
  std::tm parts{};
  gmtime_r(&seconds, &parts);
  std::array<char, 40> text{};
  std::strftime(text.data(), text.size(), "%FT%TZ", &parts);
  return text.data();
}

}  // namespace fusejit::cli
