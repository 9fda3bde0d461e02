#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <ostream>
#include <string>
#include <vector>

#include <doctest/doctest.h>
#include <sys/types.h>

#include "fusejit/fusejit.hpp"
#include "support/file.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

/// Checks that the statement throws an Error of this kind, whose message holds each of the texts.
#define CHECK_ERROR(statement, kind, ...)                                                         \
  CHECK_EQ(::fusejit::test::unmet([&] { statement; }, ::fusejit::ErrorKind::kind, {__VA_ARGS__}), \
           std::string())

/// Checks that the text holds each of the parts.
#define CHECK_HAS(text, ...) CHECK_EQ(::fusejit::test::missing(text, {__VA_ARGS__}), std::string())

namespace fusejit::test {

std::string missing(const std::string& text, const std::vector<std::string>& parts);
std::string unmet(const std::function<void()>& work, ErrorKind kind,
                  const std::vector<std::string>& parts);

/// Unsets the FUSEJIT_ variables, except the choice of NVRTC.
void clear_settings();

/// The folder that holds the test programs, and the repository's root.
fs::path build_folder();
fs::path source_folder();

std::string slurp(const fs::path& path);

/// A temporary folder.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }

  /// Writes a file, making its folders.
  fs::path write(const fs::path& name, std::string_view text) const;

  /// Settings with the cache in "cache" here.
  Config config() const;

  /// The regular files below a folder of this one.
  std::vector<fs::path> files(const fs::path& folder, std::string_view suffix = "") const;

 private:
  fs::path path_;
};

/// What `work` writes to standard error.
std::string stderr_of(const std::function<void()>& work);

/// Polls for up to a minute.
void wait_for(const std::function<bool()>& condition);

/// Runs work(0) ... work(count - 1), each in a thread, all released at once.
void in_threads(int count, const std::function<void(int)>& work);

/// Changes to the environment. An empty value unsets the variable.
using Environment = std::map<std::string, std::string>;

struct Result {
  int code;  ///< The exit code, or minus the signal.
  std::string out;
  std::string err;
};

/// A child process in a group of its own, killed if it is never waited for.
class Process {
 public:
  Process(std::vector<std::string> command, const Environment& environment,
          const fs::path& working_folder = ".");
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  void signal(int number) const;
  Result wait();

 private:
  Scratch output_;
  pid_t pid_ = 0;
};

/// The environment of a process whose cache is in `scratch` and whose driver is the stand-in.
Environment sandbox(const Scratch& scratch, Environment changes = {});

/// Runs the command, or tests/probe, in `scratch`.
Result run_cli(const Scratch& scratch, std::vector<std::string> arguments,
               Environment changes = {});
Result run_probe(const Scratch& scratch, std::vector<std::string> arguments,
                 Environment changes = {});

/// A copy of this machine's NVRTC and nothing else, in `folder`. With `other_build`, its build id
/// differs, so that it counts as another compiler.
fs::path copy_nvrtc(const fs::path& folder, bool other_build = false);

}  // namespace fusejit::test
