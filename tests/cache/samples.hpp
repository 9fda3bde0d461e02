#pragma once

#include "cache/entry.hpp"

namespace fusejit::test {

/// An entry with made-up contents, told apart by `number`.
inline Entry sample_entry(int number, std::size_t cubin_bytes = 100) {
  return {Key({{"name", "sample"},
               {"kind", "kernel"},
               {"arch", "sm_90"},
               {"param N", std::to_string(number)}}),
          {.cubin = std::string(cubin_bytes, static_cast<char>(number)),
           .symbol = "_Z6sample",
           .signature = "int",
           .parameter_sizes = {4},
           .resources = {10 + number % 100, 2, 3, 4},
           .waits = true,
           .compiler = {13, 0, "abcd", 13000},
           .log = "warning",
           .toolkit_headers = std::vector<ToolkitHeader>{{"mma.h", 5}},
           .syncs_grid = true},
          {{"sample.cu", "text"}},
          std::chrono::microseconds(1234)};
}

}  // namespace fusejit::test
