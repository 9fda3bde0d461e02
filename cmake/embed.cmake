# Writes OUTPUT, a C++ file that holds the device code in FOLDER with each file's digest.
# Run as: cmake -DFOLDER=templates -DOUTPUT=embedded.cpp -P embed.cmake

function(embed_file name text)
  string(SHA256 digest "${text}")
  string(REGEX MATCHALL "\n#include \"[^\"]+\"" includes "${text}")
  string(REGEX REPLACE "\n#include \"([^\"]+)\";?" "\\1 " includes "${includes}")
  string(APPEND rows
    "    {\"${name}\", R\"embedded(${text})embedded\"sv, \"${digest}\", \"${includes}\"},\n")
  set(rows "${rows}" PARENT_SCOPE)
endfunction()

macro(embed_folder folder prefix)
  set(rows "")
  file(GLOB names RELATIVE "${folder}" ${ARGN})
  foreach(name IN LISTS names)
    file(READ "${folder}/${name}" text)
    embed_file("${prefix}${name}" "${text}")
  endforeach()
endmacro()

embed_folder("${FOLDER}" templates/ "${FOLDER}/*/*.cuh" "${FOLDER}/*/*.h")
set(templates "${rows}")

embed_folder("${FOLDER}/std" fusejit/ "${FOLDER}/std/*")
foreach(name IN LISTS names)
  if(name MATCHES "^c(.+)$")  # <cstdint> is also <stdint.h>
    embed_file("${CMAKE_MATCH_1}.h" "#include <fusejit/${name}>\n")
  endif()
endforeach()
string(SHA256 standard_digest "${rows}")

file(WRITE "${OUTPUT}" "#include \"templates/embedded.hpp\"

namespace fusejit {
namespace {

using namespace std::string_view_literals;

constexpr EmbeddedFile templates[] = {
${templates}};

constexpr EmbeddedFile standard_headers[] = {
${rows}};

}  // namespace

std::span<const EmbeddedFile> embedded_templates() { return templates; }
std::span<const EmbeddedFile> embedded_standard_headers() { return standard_headers; }
std::string_view standard_headers_digest() { return \"${standard_digest}\"; }

}  // namespace fusejit
")
