#include "deploy/manifest_room.hpp"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "deploy/json_editor.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

constexpr std::string_view room_mark = "\t \t  \t\t \t\n";

bool holds_only(std::string_view text, std::string_view characters) {
  return text.find_first_not_of(characters) == std::string_view::npos;
}

/// Whether `rest` is what a killed writer leaves: part of an element, as a comment.
bool is_cut_short(std::string_view rest) {
  rest = trim(rest);
  return (rest == "//" || rest.starts_with("//{")) && !contains(rest, "\n");
}

/// The line at `offset`, with its line break.
std::string read_line(const File& file, std::size_t offset) {
  for (std::size_t count = 256;; count *= 4) {
    std::string bytes = file.read(offset, count);
    if (const auto end = bytes.find('\n'); end != std::string::npos) return bytes.erase(end + 1);
    if (bytes.size() < count) return bytes;
  }
}

}  // namespace

std::vector<Room> Room::find_all(std::string_view text) {
  std::vector<Room> rooms;
  if (!contains(text, room_mark)) return rooms;
  const JsonEditor manifest(text);
  for (const std::string_view name : {"ops", "kernels"}) {
    const JsonSpan* list = manifest.root().find(name);
    if (list == nullptr || !manifest.is_list(*list)) continue;
    const std::size_t mark = manifest.text_of(*list).rfind(room_mark);
    if (mark == std::string_view::npos) continue;

    Room room;
    room.list_ = name;
    room.begin_ = list->begin + mark;
    room.free_ = room.begin_ + room_mark.size();
    room.end_ = list->end - 1;
    const auto rest = [&] { return text.substr(room.free_, room.end_ - room.free_); };
    while (room.take(rest().substr(0, rest().find('\n') + 1))) continue;
    room.list_was_empty_ = room.elements_.size() == list->children.size();
    if (is_cut_short(rest())) room.free_ = room.end_;
    if (holds_only(rest(), " \n")) rooms.push_back(std::move(room));
  }
  std::ranges::sort(rooms, {}, &Room::begin_);
  return rooms;
}

std::string Room::remove_all(std::string_view text, const std::vector<Room>& rooms) {
  std::string kept;
  std::size_t from = 0;
  for (const Room& room : rooms) {
    kept += text.substr(from, room.begin_ - from);
    from = room.end_;
  }
  return kept.append(text.substr(from));
}

std::string Room::add(std::string text, std::string_view list, std::size_t size) {
  const JsonEditor manifest(text);
  const JsonSpan* span = manifest.root().find(list);
  if (span == nullptr || !manifest.is_list(*span) || size <= room_mark.size()) return text;
  std::string room(room_mark);
  room.resize(size - 1, ' ');
  text.insert(span->end - 1, room + '\n');
  return text;
}

bool Room::take(std::string_view line) {
  std::string_view element = trim(line);
  if (element.starts_with(',')) element = trim(element.substr(1));
  if (!element.starts_with('{') || !nlohmann::json::accept(element)) return false;
  elements_.push_back(replace_all(element, "\t", "\n"));
  free_ += line.size();
  return true;
}

bool Room::catch_up(const File& file) {
  if (file.read(begin_, room_mark.size()) != room_mark) return false;
  while (free_ < end_) {
    const std::string start = file.read(free_ - 1, std::min<std::size_t>(5, end_ - free_ + 1));
    if (!start.starts_with('\n')) return false;
    if (holds_only(start, " \n")) break;
    if (!take(read_line(file, free_))) return false;
  }
  return true;
}

bool Room::write(const File& file, const std::string& element) {
  // The offset is even, so that the first two bytes lie in one sector and change together.
  const std::size_t at = next_offset();
  const std::string line = replace_all(element, "\n", "\t") + '\n';
  const std::size_t end = at + 2 + line.size();
  if (end >= end_ || file.read(at, end - at) != std::string(end - at, ' ')) return false;

  file.write(at, "//");
  file.flush();
  file.write(at + 2, line);
  file.flush();
  file.write(at, list_was_empty_ && elements_.empty() ? "  " : ", ");
  elements_.push_back(element);
  free_ = end;
  return true;
}

}  // namespace fusejit
