#define FMT_HEADER_ONLY
#include "support/format.hpp"

namespace fusejit {

std::string formatted_list(fmt::string_view format, fmt::format_args args) {
  return fmt::vformat(format, args);
}

}  // namespace fusejit
