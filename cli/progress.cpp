#include "cli/progress.hpp"

#include <cstdio>

#include <unistd.h>

#include "cli/output.hpp"
#include "support/process.hpp"

namespace fusejit::cli {

Progress::Progress(std::size_t total)
    : total_(total), terminal_(isatty(STDERR_FILENO) != 0 && environment("TERM") != "dumb") {
  draw();
}

Progress::~Progress() { erase(); }

void Progress::report(const Job& job, const Outcome& outcome) {
  const std::string count = formatted("[{}/{}]", ++done_, total_);
  if (outcome.status == Outcome::Status::failed) {
    erase();
    const bool repeated = outcome.message == std::exchange(last_failure_, outcome.message);
    print_note(formatted("{} FAILED {}: {}", count, job.describe(),
                         repeated ? "for the same reason" : outcome.message));
  } else if (outcome.status == Outcome::Status::compiled && !terminal_) {
    print_note(formatted("{} compiled {}", count, job.describe()));
  }
  draw();
}

void Progress::draw() const {
  constexpr std::size_t width = 30;
  if (!terminal_ || total_ == 0) return;
  const std::string bar(done_ * width / total_, '#');
  std::fputs(formatted("\r[{:{}}] {}/{}", bar, width, done_, total_).c_str(), stderr);
}

void Progress::erase() const {
  if (terminal_) std::fputs("\r\033[K", stderr);
}

}  // namespace fusejit::cli
