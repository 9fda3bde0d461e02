/// The store that a fleet shares, in Redis or Valkey.
///
/// It never throws for the server's sake. A failure costs one warning, and then the server is left
/// alone for 30 times the time limit, or only read if it was a write that it refused.
/// Each operation has a connection of its own, so there is none to go stale, to share between
/// threads, or to pass on to a forked child.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "cache/entry.hpp"
#include "cache/redis.hpp"
#include "fusejit/config.hpp"

namespace fusejit {

/// What became of an entry that the remote should have.
enum class Publication : char { not_wanted, already_there, done, failed };

class RemoteCache {
 public:
  /// A larger record is not published, so that several builds of a kernel fit in one reply.
  static constexpr std::size_t max_record_bytes = Redis::max_reply_bytes / 4;

  /// Checks the settings, and touches no network.
  explicit RemoteCache(const Config& config);

  /// Every build of a kernel that can be trusted. Any other is left out, with one warning.
  std::vector<Entry> find(const Key& key) const;

  /// Makes sure that the server has this build, unless the settings say only to read. What
  /// was fetched unsigned is never signed.
  Publication publish(const Entry& entry) const;

  /// Tells the fleet that a kernel is being compiled, until it is destroyed or expires.
  using Lease = std::shared_ptr<void>;

  /// Waits for others who are compiling a kernel, and shows its builds to `take` meanwhile. It
  /// returns once that gives true, the turn has come, a fork is kept waiting, or two leases' time
  /// has passed. So if a holder dies, one waiter takes over and the rest wait for that one. The
  /// lease may be null.
  Lease await_turn(const Key& key, const std::function<bool(std::vector<Entry>)>& take) const;

  /// Whether it is being left alone after a failure.
  bool is_paused() const;

  /// A connection whose failures are the caller's to handle.
  Redis connect() const { return {url_, timeout_, ca_file_}; }

  /// The builds in a reply to HGETALL. `refused` is told why each other one is left out.
  std::vector<Entry> open(const std::string& key, const RedisReply& records,
                          const std::function<void(const Error&)>& refused) const;

  std::string name() const { return url_.name(); }

 private:
  struct Health;

  static std::shared_ptr<Health> new_health();

  bool may_share(const Key& key) const;
  bool may_write() const;
  void pause(std::atomic<Deadline>& until, std::string_view what, std::string_view why) const;
  bool attempt(const std::function<void(Redis&)>& work) const;
  std::vector<Entry> open(const Key& key, const RedisReply& records) const;
  void renew(Redis& redis, const std::string& key) const;
  void release(const std::string& lease, const std::string& token) const;

  RedisUrl url_;
  std::filesystem::path ca_file_;
  std::string secret_;
  bool is_read_only_;
  std::chrono::milliseconds timeout_, expiry_, lease_time_;
  std::shared_ptr<Health> health_;
};

}  // namespace fusejit
