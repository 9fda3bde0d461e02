/// The subcommands. main.cpp fills in their options; each returns the exit code.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fusejit/error.hpp"

namespace fusejit::cli {

constexpr int exit_success = 0;
constexpr int exit_failure = 1;    ///< Something failed, is missing or is damaged.
constexpr int exit_bad_input = 2;  ///< The arguments, settings or input files are wrong.

/// Thrown when a signal ends a run.
struct Interrupted {
  int signal;
};

/// Runs `read`. A file that it cannot open is a wrong argument, rather than a failure.
template <class Read>
auto as_input(Read read) {
  try {
    return read();
  } catch (const Error& error) {
    throw Error(error.kind() == ErrorKind::io ? ErrorKind::invalid_argument : error.kind(),
                error.what());
  }
}

struct BuildOptions {
  std::vector<std::string> files;
  std::vector<std::string> ops;
  std::vector<std::string> archs;
  std::string dtype;
  int tensor_parallel = 1;
  bool training = false;
  unsigned jobs = 0;
  bool check = false;
  std::string output;
  std::string depfile;
  bool json = false;
};
int warm(const BuildOptions& options);
int pack(const BuildOptions& options);

struct ListOptions {
  std::string op;
  std::vector<std::string> archs;
  std::vector<std::string> params;
  std::string sort = "op";
  bool reverse = false;
  bool json = false;
};
int cache_ls(const ListOptions& options);
int bundle_ls(const std::string& path, const ListOptions& options);

struct ShowOptions {
  std::string id;
  std::string compiler;
  bool source = false;
  std::string cubin;
  bool json = false;
};
int cache_show(const ShowOptions& options);
int cache_diff(const std::string& left, const std::string& right, bool json);
int cache_stats(bool json);
int cache_verify(bool repair, bool json);

struct PruneOptions {
  std::optional<std::string> max_size;
  std::optional<std::string> older_than;
  std::vector<std::string> archs;
  bool dry_run = false;
  bool json = false;
};
int cache_prune(const PruneOptions& options);
int cache_clear(const PruneOptions& options);

struct BundleOptions {
  std::vector<std::string> files;
  std::string output;
  bool json = false;
};
int bundle_verify(const BundleOptions& options);
int bundle_merge(const BundleOptions& options);
int bundle_extract(const BundleOptions& options);

int ops(const std::string& name, bool json);
int doctor(bool json);

}  // namespace fusejit::cli
