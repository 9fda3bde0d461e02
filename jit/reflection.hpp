/// Facts about a compiled kernel, read from what NVRTC prints.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fusejit/kernel.hpp"

namespace fusejit {

/// Reads `symbol`'s part of ptxas's report:
///
///     ptxas info    : Compiling entry function 'k' for 'sm_90'
///     ptxas info    : Function properties for k
///     ptxas         .     0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
///     ptxas info    : Used 8 registers, used 1 barriers, 64 bytes smem
Resources read_resources(std::string_view log, const std::string& symbol);

/// None if it is not a C++ name.
std::optional<std::string> demangle(const std::string& symbol);

/// "float*, int", from the lowered name of `fusejit_signature<void (*)(float*, int)>`.
std::string read_signature(const std::string& probe);

/// From the kernel's `.param` declarations. The driver knows them too, but tells their number only
/// by failing, which compute-sanitizer reports as an error.
std::vector<std::uint32_t> read_parameter_sizes(std::string_view ptx, const std::string& symbol);

/// Whether the kernel itself waits for the previous grid; another in the same source may too.
bool waits_for_previous_grid(std::string_view ptx, const std::string& symbol);

/// Whether the kernel, with the functions that it calls, reads the address of the grid's barrier,
/// which only a cooperative launch provides, and has an atomic to arrive there with.
bool syncs_grid(std::string_view ptx, const std::string& symbol);

}  // namespace fusejit
