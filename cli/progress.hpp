#pragma once

#include <cstddef>
#include <string>

#include "deploy/job.hpp"

namespace fusejit::cli {

/// Reports on standard error as jobs end: a bar on a terminal, and elsewhere a line for each
/// compile. Failures are printed either way.
class Progress {
 public:
  explicit Progress(std::size_t total);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void report(const Job& job, const Outcome& outcome);

 private:
  void draw() const;
  void erase() const;

  std::size_t total_;
  std::size_t done_ = 0;
  bool terminal_;
  std::string last_failure_;
};

}  // namespace fusejit::cli
