#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "fusejit/export.hpp"

namespace fusejit {

/// What happens when a kernel is needed and no store has it.
enum class CompileMode {
  on,    ///< Compile it.
  warn,  ///< Compile it, and log what was missing.
  off,   ///< Throw `ErrorKind::not_cached`.
};

/// An Engine's settings. Each comment starts with the variable that from_environment() reads.
/// In a path, a leading ~ is the home folder.
struct Config {
  /// FUSEJIT_CACHE_DIR. Empty means $XDG_CACHE_HOME/fusejit, or else ~/.cache/fusejit.
  std::filesystem::path cache_dir = {};

  /// FUSEJIT_CACHE_SIZE. The disk cache's cap in bytes, from 64 KiB; 0 turns the disk cache off.
  std::uint64_t cache_size = std::uint64_t{1} << 30;

  /// FUSEJIT_BUNDLES, separated by colons. Bundle files, or folders of .fjb files. They are read
  /// before the disk cache.
  std::vector<std::filesystem::path> bundles = {};

  /// FUSEJIT_COMPILE.
  CompileMode compile = CompileMode::on;

  /// FUSEJIT_RECORD. A manifest file to which every op and kernel that is used gets added.
  std::filesystem::path record = {};

  /// FUSEJIT_NVRTC. The NVRTC library or its folder. Empty means search for it.
  std::filesystem::path nvrtc = {};

  /// FUSEJIT_EXACT_COMPILER. Use only cubins that were built by this machine's NVRTC.
  bool exact_compiler = false;

  /// FUSEJIT_PDL. Allow programmatic dependent launch.
  bool dependent_launch = true;

  /// FUSEJIT_LOCK_TIMEOUT. How long to wait for another process's compile of a kernel before
  /// compiling it too. It is also how long a lease in the remote cache lasts.
  std::chrono::milliseconds lock_timeout = std::chrono::seconds(10);

  /// FUSEJIT_REMOTE. A Redis or Valkey server to share kernels through, behind the disk cache:
  /// redis://[user:password@]host:port/database, or rediss:// for TLS. Empty means none.
  std::string remote = {};

  /// FUSEJIT_REMOTE_SECRET. Sign what goes to the remote with this, and take nothing else from it.
  /// A remote needs one.
  std::string remote_secret = {};

  /// FUSEJIT_REMOTE_READ_ONLY. Fetch from the remote, but write nothing to it.
  bool remote_read_only = false;

  /// FUSEJIT_REMOTE_EXPIRY. How long the remote keeps a kernel that is not used; 0 means for ever.
  std::chrono::milliseconds remote_expiry = {};

  /// FUSEJIT_REMOTE_TIMEOUT. How long the remote may take to answer. After a failure it is left
  /// alone for 30 times as long.
  std::chrono::milliseconds remote_timeout = std::chrono::seconds(1);

  /// FUSEJIT_CUBLASLT and FUSEJIT_NCCL. Each library or its folder. Empty means search for it.
  std::filesystem::path cublaslt = {};
  std::filesystem::path nccl = {};

  /// FUSEJIT_REMOTE_CA_FILE. The authorities that a rediss:// server's certificate must come from,
  /// as PEM. Empty means the system's.
  std::filesystem::path remote_ca_file = {};

  /// FUSEJIT_REMOTE_RUN_UNSIGNED_CODE. Allow a remote without a secret, so that whoever can write
  /// to it runs code on this machine's GPUs. With a secret it has no effect.
  bool remote_run_unsigned_code = false;

  /// The defaults, overridden by the variables that are set. Throws on a value it cannot read.
  FUSEJIT_API static Config from_environment();
};

}  // namespace fusejit
