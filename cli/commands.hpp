/// The subcommands. main.cpp fills in their options; each returns the exit code.
#pragma once

#include <string>
#include <vector>

namespace fusejit::cli {

constexpr int exit_success = 0;
constexpr int exit_failure = 1;    ///< Something failed, is missing or is damaged.
constexpr int exit_bad_input = 2;  ///< The arguments, settings or input files are wrong.

/// Which kernels to build, and how.
struct BuildOptions {
  std::vector<std::string> ops;
  std::vector<std::string> archs;
  unsigned jobs = 0;
  bool json = false;
};
int warm(const BuildOptions& options);

struct ListOptions {
  std::string op;
  std::vector<std::string> archs;
  std::vector<std::string> params;
  std::string sort = "name";
  bool reverse = false;
  bool json = false;
};
int cache_ls(const ListOptions& options);

int doctor(bool json);

}  // namespace fusejit::cli
