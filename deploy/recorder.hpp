#pragma once

#include "runtime/fetcher.hpp"

namespace fusejit {

/// Adds each request to the manifest that Config::record names. Empty if that names none.
Fetcher::Observer recorder_for(const Config& config);

}  // namespace fusejit
