# fusejit_embed_bundle(<target> NAME <name> [MANIFESTS <file>...] [OPS <op>...] [ARCHS <arch>...])
#
# Packs a bundle at build time and links it into <target>. The header <name>.hpp declares
# `std::span<const std::byte> <name>()`, whose result goes to Engine::add_bundle(). The bundle is
# packed again when a manifest, or a source or header that it names, changes.
cmake_policy(PUSH)
cmake_policy(VERSION 3.22)

function(fusejit_embed_bundle target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" NAME "MANIFESTS;OPS;ARCHS")
  if(arg_UNPARSED_ARGUMENTS OR NOT arg_NAME MATCHES "^[A-Za-z_][A-Za-z0-9_]*$"
     OR NOT (arg_MANIFESTS OR arg_OPS))
    message(FATAL_ERROR "usage: fusejit_embed_bundle(<target> NAME <C++ identifier> "
                        "[MANIFESTS <file>...] [OPS <op>...] [ARCHS <arch>...])")
  endif()
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${target}.bundles")
  set(base "${folder}/${arg_NAME}")
  list(TRANSFORM arg_OPS PREPEND --op=)
  list(TRANSFORM arg_ARCHS PREPEND --arch=)
  add_custom_command(OUTPUT "${base}.fjb"
    COMMAND fusejit::cli pack ${arg_MANIFESTS} ${arg_OPS} ${arg_ARCHS}
            --output "${base}.fjb" --depfile "${base}.d"
    DEPENDS fusejit::cli
    DEPFILE "${base}.d"
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMENT "Packing the kernel bundle ${arg_NAME}"
    VERBATIM)

  # The path is a string for the assembler, inside a string for the compiler.
  set(path "${base}.fjb")
  foreach(level assembler compiler)
    string(REGEX REPLACE "([\\\"])" "\\\\\\1" path "${path}")
  endforeach()
  file(CONFIGURE OUTPUT "${base}.hpp" @ONLY CONTENT [[
#pragma once

#include <cstddef>
#include <span>

std::span<const std::byte> @arg_NAME@();
]])
  file(CONFIGURE OUTPUT "${base}.cpp" @ONLY CONTENT [[
#include "@arg_NAME@.hpp"

asm(".pushsection .rodata\n"
    ".global fusejit_begin_@arg_NAME@, fusejit_end_@arg_NAME@\n"
    ".hidden fusejit_begin_@arg_NAME@, fusejit_end_@arg_NAME@\n"
    "fusejit_begin_@arg_NAME@:\n"
    ".incbin \"@path@\"\n"
    "fusejit_end_@arg_NAME@:\n"
    ".popsection");
extern "C" const std::byte fusejit_begin_@arg_NAME@[], fusejit_end_@arg_NAME@[];

std::span<const std::byte> @arg_NAME@() { return {+fusejit_begin_@arg_NAME@, +fusejit_end_@arg_NAME@}; }
]])
  set_source_files_properties("${base}.cpp" PROPERTIES
    OBJECT_DEPENDS "${base}.fjb" SKIP_UNITY_BUILD_INCLUSION ON)
  target_sources(${target} PRIVATE "${base}.cpp" "${base}.fjb")
  target_include_directories(${target} SYSTEM PRIVATE "${folder}")
endfunction()

cmake_policy(POP)
