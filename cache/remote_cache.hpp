/// The store that a fleet shares, in Redis or Valkey.
///
/// A failure costs one warning, and then the server is left
/// alone for 30 times the time limit, or only read if it was a write that it refused.
/// Each operation has a connection of its own, so there is none to go stale, to share between
/// threads, or to pass on to a forked child.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "cache/redis.hpp"
#include "cache/store.hpp"
#include "fusejit/config.hpp"

namespace fusejit {

class RemoteCache final : public Store {
 public:
  /// A larger record is not published, so that several builds of a kernel fit in one reply.
  static constexpr std::size_t max_record_bytes = Redis::max_reply_bytes / 4;

  /// Checks the settings, and touches no network.
  explicit RemoteCache(const Config& config);

  /// Without a secret, it marks what it finds as unverified, and neither takes nor gives host code.
  std::vector<Entry> find(const Key& key) const override;

  /// What was fetched unsigned is never signed.
  Receipt publish(const Entry& entry) const override;

  /// A turn is a lease, which also ends by expiring. The wait ends if it keeps a fork waiting, or
  /// after two leases' time. So if a holder dies, one waiter takes over and the rest wait for that.
  Turn await_turn(const Key& key, const Take& take) const override;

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
