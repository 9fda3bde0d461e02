#include "tests/helpers.hpp"

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <latch>
#include <thread>

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "jit/toolchain.hpp"
#include "support/hash.hpp"
#include "support/process.hpp"

namespace fusejit::test {
namespace {

Environment current_environment() {
  Environment variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    variables[text.substr(0, text.find('='))] = text.substr(text.find('=') + 1);
  }
  return variables;
}

std::vector<char*> c_strings(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (std::size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

}  // namespace

std::string missing(const std::string& text, const std::vector<std::string>& parts) {
  for (const std::string& part : parts) {
    if (!contains(text, part)) return formatted("'{}' is not in: {}", part, text);
  }
  return "";
}

std::string unmet(const std::function<void()>& work, ErrorKind kind,
                  const std::vector<std::string>& parts) {
  try {
    work();
    return "nothing was thrown";
  } catch (const Error& error) {
    return error.kind() == kind ? missing(error.what(), parts)
                                : std::string("another kind of error: ") + error.what();
  }
}

void clear_settings() {
  for (const auto& [name, value] : current_environment()) {
    if (name.starts_with("FUSEJIT_") && name != "FUSEJIT_NVRTC") unsetenv(name.c_str());
  }
}

fs::path build_folder() { return fs::read_symlink("/proc/self/exe").parent_path(); }

fs::path source_folder() {
  // A build folder that was copied elsewhere with its repository still finds it.
  return is_folder(SOURCE_FOLDER) ? SOURCE_FOLDER : build_folder().parent_path().parent_path();
}

std::string slurp(const fs::path& path) { return read_file(path, UINT32_MAX); }

Scratch::Scratch() {
  std::string name = fs::temp_directory_path() / "fusejit-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail_io("create", name);
  path_ = fs::canonical(name);
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path Scratch::write(const fs::path& name, std::string_view text) const {
  fs::create_directories((path_ / name).parent_path());
  File(path_ / name, O_WRONLY | O_CREAT | O_TRUNC).write(text);
  return path_ / name;
}

Config Scratch::config() const {
  Config config = Config::from_environment();
  config.cache_dir = path_ / "cache";
  return config;
}

std::vector<fs::path> Scratch::files(const fs::path& folder, std::string_view suffix) const {
  std::vector<fs::path> found;
  for (const std::string& name : list_folder(path_ / folder)) {
    const fs::path path = path_ / folder / name;
    if (is_file(path) && name.ends_with(suffix)) found.push_back(path);
    if (!is_folder(path)) continue;
    for (const fs::path& below : files(path, suffix)) found.push_back(below);
  }
  return found;
}

std::string stderr_of(const std::function<void()>& work) {
  struct Redirect {
    int saved = dup(STDERR_FILENO);
    ~Redirect() {
      dup2(saved, STDERR_FILENO);
      close(saved);
    }
  };
  const Scratch scratch;
  const Redirect restore;
  dup2(File(scratch / "err", O_WRONLY | O_CREAT).descriptor(), STDERR_FILENO);
  work();
  return slurp(scratch / "err");
}

void wait_for(const std::function<bool()>& condition) {
  for (const Stopwatch watch; !condition();) {
    if (watch.elapsed() > std::chrono::minutes(1)) throw std::runtime_error("waited in vain");
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

void in_threads(int count, const std::function<void(int)>& work) {
  std::latch start(count);
  std::vector<std::jthread> threads(static_cast<std::size_t>(count));
  for (int i = 0; std::jthread & thread : threads) {
    thread = std::jthread([&, index = i++] {
      start.arrive_and_wait();
      CHECK_NOTHROW(work(index));
    });
  }
}

Process::Process(std::vector<std::string> command, const Environment& environment,
                 const fs::path& working_folder) {
  Environment merged = environment;
  merged.merge(current_environment());
  std::vector<std::string> variables;
  for (const auto& [name, value] : merged) {
    if (!value.empty()) variables.push_back(formatted("{}={}", name, value));
  }
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, 1, (output_ / "out").c_str(), O_WRONLY | O_CREAT,
                                   0600);
  posix_spawn_file_actions_addopen(&actions, 2, (output_ / "err").c_str(), O_WRONLY | O_CREAT,
                                   0600);
  posix_spawn_file_actions_addchdir_np(&actions, working_folder.c_str());
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  errno = posix_spawnp(&pid_, command[0].c_str(), &actions, &attributes, c_strings(command).data(),
                       c_strings(variables).data());
  if (errno != 0) fail_io("start", command[0]);
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
}

Process::~Process() {
  if (pid_ == 0) return;
  signal(SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void Process::signal(int number) const { kill(-pid_, number); }

Result Process::wait() {
  int status = 0;
  waitpid(std::exchange(pid_, 0), &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), slurp(output_ / "out"),
          slurp(output_ / "err")};
}

Environment sandbox(const Scratch& scratch, Environment changes) {
  changes.try_emplace("FUSEJIT_CACHE_DIR", scratch / "cache");
  changes.try_emplace("LD_LIBRARY_PATH", build_folder() / "stand_in");
  return changes;
}

Result run_cli(const Scratch& scratch, std::vector<std::string> arguments, Environment changes) {
  arguments.insert(arguments.begin(), build_folder() / "../fusejit");
  return Process(arguments, sandbox(scratch, std::move(changes)), scratch.path()).wait();
}

Result run_probe(const Scratch& scratch, std::vector<std::string> arguments, Environment changes) {
  arguments.insert(arguments.begin(), build_folder() / "probe");
  return Process(arguments, sandbox(scratch, std::move(changes)), scratch.path()).wait();
}

fs::path copy_nvrtc(const fs::path& folder, bool other_build) {
  const Toolchain real = find_toolchain(Config::from_environment().nvrtc);
  const fs::path library = folder / real.library.filename();
  fs::create_directories(folder);
  fs::copy_file(real.builtins, folder / real.builtins.filename());
  std::string bytes = slurp(real.library);
  if (other_build) {
    const std::string_view note("\3\0\0\0GNU\0", 8);
    bytes.at(bytes.find(note) + note.size()) ^= 1;
  }
  File(library, O_WRONLY | O_CREAT).write(bytes);
  return library;
}

}  // namespace fusejit::test
