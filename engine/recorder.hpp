#pragma once

#include "runtime/fetcher.hpp"

namespace fusejit {

/// Adds each request and extension to the manifest that Config::record names. Empty if that names
/// none.
Fetcher::Observer recorder_for(const Config& config);

/// Says that an Engine records no more for now. The files are complete without this, but it may
/// sort them and take out their blank space, as the process's exit does.
void pause_recording();

}  // namespace fusejit
