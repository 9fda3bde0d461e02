/// What `warm` and `pack` share: reading their inputs, and running their jobs.
#pragma once

#include <functional>
#include <vector>

#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "deploy/job.hpp"

namespace fusejit::cli {

struct Inputs {
  Manifest manifest;              ///< All of the inputs together.
  std::vector<fs::path> bundles;  ///< Those of the files that are bundles.
  std::vector<Arch> bundle_archs;
};

Inputs read_inputs(const BuildOptions& options);

/// Runs `work` on each job in worker processes, with progress on standard error.
std::vector<Outcome> run_jobs(Fetcher& fetcher, const std::vector<Job>& jobs, unsigned workers,
                              Outcome (*work)(Fetcher&, const Job&));

/// Prints the failures that the report has so far, as run_jobs() does its own.
void print_failures(const WarmReport& report);

Json to_json(const WarmReport& report);
std::string to_text(const WarmReport& report);

}  // namespace fusejit::cli
