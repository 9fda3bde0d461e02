#include "cli/workers.hpp"

#include <array>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <list>

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/error.hpp"

namespace fusejit::cli {
namespace {

using Work = std::function<Outcome(std::size_t)>;

/// Calls send or recv until all the bytes have gone through. False if the other end is gone.
template <class Byte, class Call>
bool transfer(Call call, int socket, Byte* at, std::size_t size) {
  while (size > 0) {
    const ssize_t done = TEMP_FAILURE_RETRY(call(socket, at, size, MSG_NOSIGNAL));
    if (done <= 0) return false;
    at += done;
    size -= static_cast<std::size_t>(done);
  }
  return true;
}

bool send_all(int socket, const void* data, std::size_t size) {
  return transfer(send, socket, static_cast<const char*>(data), size);
}

bool receive_all(int socket, void* data, std::size_t size) {
  return transfer(recv, socket, static_cast<char*>(data), size);
}

/// Turns SIGINT and SIGTERM into a descriptor to poll. Workers inherit them blocked.
class Interrupts {
 public:
  Interrupts() {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, &before_);
    descriptor_ = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
    if (descriptor_ < 0) fail_io("watch for", "interrupts");
  }
  ~Interrupts() {
    close(descriptor_);
    sigprocmask(SIG_SETMASK, &before_, nullptr);
  }
  Interrupts(const Interrupts&) = delete;
  Interrupts& operator=(const Interrupts&) = delete;

  int descriptor() const { return descriptor_; }

  std::optional<int> received() const {
    signalfd_siginfo signal{};
    if (read(descriptor_, &signal, sizeof signal) != sizeof signal) return std::nullopt;
    return static_cast<int>(signal.ssi_signo);
  }

 private:
  sigset_t before_{};
  int descriptor_;
};

class Worker {
 public:
  explicit Worker(const Work& work) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      fail_io("connect to", "a worker");
    }
    const pid_t parent = getpid();
    std::fflush(nullptr);
    pid_ = fork();
    if (pid_ < 0) fail_io("start", "a worker");
    if (pid_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() == parent) serve(ends[1], work);
      _exit(0);
    }
    close(ends[1]);
    socket_ = ends[0];
  }
  ~Worker() {
    close(socket_);
    if (pid_ > 0) stop();
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  int socket() const { return socket_; }
  std::size_t job() const { return job_; }
  bool alive() const { return pid_ > 0; }

  void assign(std::size_t job) {
    job_ = job;
    send_all(socket_, &job, sizeof job);  // If it has died, collect() says so.
  }

  Outcome collect() {
    if (Reply reply{}; receive_all(socket_, &reply, sizeof reply)) {
      std::string message(reply.size, '\0');
      if (receive_all(socket_, message.data(), reply.size))
        return {reply.status, std::move(message), reply.publication};
    }
    const int status = stop();
    return {Outcome::Status::failed,
            formatted("the worker process died: {}",
                      WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it exited")};
  }

 private:
  /// Followed by the message.
  struct Reply {
    Outcome::Status status;
    Publication publication;
    std::size_t size;
  };

  static void serve(int socket, const Work& work) noexcept {
    for (std::size_t job = 0; receive_all(socket, &job, sizeof job);) {
      const Outcome outcome = work(job);
      const Reply reply{outcome.status, outcome.publication, outcome.message.size()};
      send_all(socket, &reply, sizeof reply);
      send_all(socket, outcome.message.data(), reply.size);
    }
  }

  int stop() {
    int status = 0;
    kill(pid_, SIGKILL);
    waitpid(std::exchange(pid_, 0), &status, 0);
    return status;
  }

  pid_t pid_ = 0;
  int socket_ = -1;
  std::size_t job_ = 0;
};

}  // namespace

std::optional<int> run_in_workers(std::size_t count, unsigned workers, const Work& work,
                                  const std::function<void(std::size_t, Outcome)>& done) {
  const Interrupts interrupts;
  std::list<Worker> busy;
  std::list<Worker> idle;  // Reaped together at the end, so that no reply waits on an exit.
  for (std::size_t next = 0; next < count || !busy.empty();) {
    while (next < count && busy.size() < workers) busy.emplace_back(work).assign(next++);

    std::vector<pollfd> watched{{interrupts.descriptor(), POLLIN, 0}};
    for (const Worker& worker : busy) watched.push_back({worker.socket(), POLLIN, 0});
    poll(watched.data(), watched.size(), -1);
    if (const auto signal = interrupts.received()) return signal;

    auto following = busy.begin();
    for (const pollfd& event : std::span(watched).subspan(1)) {
      const auto worker = following++;
      if (event.revents == 0) continue;
      done(worker->job(), worker->collect());
      if (!worker->alive()) {
        busy.erase(worker);
      } else if (next < count) {
        worker->assign(next++);
      } else {
        shutdown(worker->socket(), SHUT_WR);
        idle.splice(idle.end(), busy, worker);
      }
    }
  }
  return std::nullopt;
}

}  // namespace fusejit::cli
