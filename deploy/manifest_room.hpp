/// Blank space at the end of a manifest's list, into which elements are written without rewriting
/// the file. The file is a valid manifest at every moment, and plain JSON between writes:
///
///     "ops": [
///       {"op": ...}
///     (the room's mark, made of tabs and spaces)
///     , {"op": ...}     an element, with tabs for its line breaks
///     //{"op": ...      one that is being written; ", " then replaces the slashes
///     (spaces)
///     ]
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "support/file.hpp"

namespace fusejit {

class Room {
 public:
  /// The rooms in the text of a valid manifest, in order. One that a person has written in is none.
  static std::vector<Room> find_all(std::string_view text);

  /// `text` without the rooms that were found in it, and so without their elements.
  static std::string remove_all(std::string_view text, const std::vector<Room>& rooms);

  /// `text` with a room of `size` bytes in `list`, if it has such a list.
  static std::string add(std::string text, std::string_view list, std::size_t size);

  std::string_view list() const { return list_; }
  const std::vector<std::string>& elements() const { return elements_; }

  /// Reads the elements that others have added. False if `file` has changed in another way.
  bool catch_up(const File& file);

  /// Where the next element goes.
  std::size_t next_offset() const { return free_ + free_ % 2; }

  /// False if it does not fit, or its place has been taken.
  bool write(const File& file, const std::string& element);

 private:
  /// Takes in the element on a line, with its line break. False if there is none.
  bool take(std::string_view line);

  std::string_view list_;
  std::size_t begin_ = 0;
  std::size_t free_ = 0;  ///< The start of the blank line.
  std::size_t end_ = 0;   ///< The list's closing bracket.
  bool list_was_empty_ = false;
  std::vector<std::string> elements_;
};

}  // namespace fusejit
