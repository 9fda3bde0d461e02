#include "cache/remote_cache.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <thread>

#include "cache/remote_record.hpp"
#include "support/error.hpp"
#include "support/file.hpp"
#include "support/log.hpp"
#include "support/process.hpp"
#include "support/text.hpp"

namespace fusejit {
namespace {

using namespace std::chrono_literals;
using Clock = Deadline::clock;

constexpr int pause_in_timeouts = 30;

void warn_once(std::atomic<bool>& warned, const std::string& message) {
  warned.exchange(true) ? log::info("{}", message) : log::warn("{}", message);
}

}  // namespace

/// Forked workers share it, so that together they wait once and warn once.
struct RemoteCache::Health {
  std::atomic<Deadline> paused_until, read_only_until;
  std::atomic<std::chrono::nanoseconds> lateness;  ///< Prompt answers work it off.
  std::atomic<bool> warned_of_failure, warned_of_record, warned_of_size;
};

/// Many share a mapping, since a process has few to spare and Python's Engines are never destroyed.
std::shared_ptr<RemoteCache::Health> RemoteCache::new_health() {
  struct Block {
    std::atomic<std::size_t> taken;
    std::array<Health, 1000> places;
  };
  const ForkBarrier barrier;
  static constinit std::mutex mutex;
  static auto& block = *new std::shared_ptr(make_shared_with_forks<Block>());
  for (const std::scoped_lock lock(mutex);; block = make_shared_with_forks<Block>()) {
    if (const std::size_t place = block->taken++; place < block->places.size())
      return {block, &block->places[place]};
  }
}

RemoteCache::RemoteCache(const Config& config)
    : url_(within("remote", [&] { return RedisUrl::parse(config.remote); })),
      ca_file_(config.remote_ca_file),
      secret_(trim(config.remote_secret)),
      is_read_only_(config.remote_read_only),
      timeout_(config.remote_timeout),
      expiry_(config.remote_expiry),
      lease_time_(std::min<std::chrono::milliseconds>(config.lock_timeout, 24h)),
      health_(new_health()) {
  if (secret_.empty() && !config.remote_secret.empty()) reject("the remote's secret is blank");
  if (secret_.empty() && !config.remote_run_unsigned_code) {
    reject(
        "the remote has no secret. Set FUSEJIT_REMOTE_SECRET (remote_secret) to one long random "
        "text on every machine; or, to let whoever can write to {} run code on your GPUs, set "
        "FUSEJIT_REMOTE_RUN_UNSIGNED_CODE (remote_run_unsigned_code)",
        name());
  }
  if (!ca_file_.empty() && !url_.uses_tls)
    reject("the remote has a CA file, but its URL does not start with rediss://, so it has no TLS");
  if (!ca_file_.empty() && !is_file(ca_file_))
    reject("the remote's CA file, {}, is not a file", ca_file_.string());
  if (timeout_ < 1ms || timeout_ > 1h) reject("the remote's timeout must be from 1 ms to an hour");
  if (expiry_ < 0ms || expiry_ > std::chrono::years(100))
    reject("the remote's expiry must be from 0, for never, to 100 years");
}

bool RemoteCache::is_paused() const { return Clock::now() < health_->paused_until.load(); }

/// Code that would run anywhere but on the GPU travels only with a signature.
bool RemoteCache::may_share(const Key& key) const {
  return !secret_.empty() || key["kind"] == "op" || key["kind"] == "kernel";
}

bool RemoteCache::may_write() const {
  return !is_read_only_ && Clock::now() >= health_->read_only_until.load();
}

void RemoteCache::pause(std::atomic<Deadline>& until, std::string_view what,
                        std::string_view why) const {
  const auto length = pause_in_timeouts * timeout_;
  until = Clock::now() + length;
  health_->lateness = 0ns;
  warn_once(health_->warned_of_failure,
            formatted("{} the remote cache {} for {:g} s: {}", what, name(),
                      std::chrono::duration<double>(length).count(), why));
}

bool RemoteCache::attempt(const std::function<void(Redis&)>& work) const {
  if (is_paused()) return false;
  try {
    const ForkBarrier barrier;  // OpenSSL takes locks.
    Redis redis = connect();
    work(redis);
    // A miss takes six exchanges, so a server that just makes each limit is far too slow.
    health_->lateness = std::max(health_->lateness.load() + redis.lateness(), 0ns);
    if (health_->lateness.load() > timeout_)
      pause(health_->paused_until, "going without", "it answers too slowly");
    return true;
  } catch (const RedisRefusal& refusal) {
    if (refusal.is_about_one_key) {
      warn_once(health_->warned_of_record,
                formatted("ignoring a key in {}: {}", name(), refusal.what()));
    } else if (refusal.is_about_writing) {
      pause(health_->read_only_until, "only reading", refusal.what());
    } else {
      pause(health_->paused_until, "going without", refusal.what());
    }
  } catch (const std::exception& error) {
    pause(health_->paused_until, "going without", error.what());
  }
  return false;
}

std::vector<Entry> RemoteCache::open(const std::string& key, const RedisReply& records,
                                     const std::function<void(const Error&)>& refused) const {
  std::vector<Entry> entries;
  for (std::size_t i = 0; i < records.items().size(); i += 2) {
    const std::string &field = records[i].text(), &record = records[i + 1].text();
    try {
      entries.push_back(open_record(record, {key, field}, secret_));
    } catch (const Error& error) {
      refused(error);
    }
  }
  return entries;
}

std::vector<Entry> RemoteCache::open(const Key& key, const RedisReply& records) const {
  const std::string place = RecordPlace::key_of(key.id());
  std::string problem;
  std::vector<Entry> entries = open(place, records, [&](const Error& error) {
    problem = formatted("ignoring {} in {}: {}", place, name(), error.what());
  });
  for (Entry& entry : entries) {
    entry.key = key;
    entry.is_unverified = secret_.empty();
  }
  // Beside a good build it costs nothing, and no compile would come to replace it.
  if (!problem.empty())
    entries.empty() ? warn_once(health_->warned_of_record, problem) : log::info("{}", problem);
  return entries;
}

void RemoteCache::renew(Redis& redis, const std::string& key) const {
  if (expiry_ > 0ms && may_write())
    redis.ask({"PEXPIRE", key, std::to_string(expiry_.count())}).number();
}

std::vector<Entry> RemoteCache::find(const Key& key) const {
  std::vector<Entry> entries;
  if (!may_share(key)) return entries;
  attempt([&](Redis& redis) {
    const std::string name = RecordPlace::key_of(key.id());
    entries = open(key, redis.ask({"HGETALL", name}));
    if (!entries.empty()) renew(redis, name);
  });
  return entries;
}

Store::Receipt RemoteCache::publish(const Entry& entry) const {
  if (is_read_only_ || !may_share(entry.key) || (entry.is_unverified && !secret_.empty()))
    return {Publication::not_wanted};
  if (!may_write()) return {Publication::failed};
  Publication result = Publication::failed;
  const bool worked = attempt([&](Redis& redis) {
    const RecordPlace place = RecordPlace::of(entry);
    const auto is_this = [&](const Entry& other) {
      // One that does not list its headers is worth less to everyone.
      return RecordPlace::of(other) == place &&
             (other.binary.toolkit_headers || !entry.binary.toolkit_headers);
    };
    if (std::ranges::any_of(open(entry.key, redis.ask({"HGETALL", place.key})), is_this)) {
      result = Publication::already_there;
    } else if (std::string record = seal_record(entry, secret_);
               record.size() <= max_record_bytes) {
      redis.ask({"HSET", place.key, place.field, std::move(record)}).number();
      result = Publication::done;
    } else {
      return warn_once(health_->warned_of_size,
                       formatted("{} is not published, because it is over {}", entry.key["name"],
                                 format_size(max_record_bytes)));
    }
    renew(redis, place.key);
  });
  return {worked ? result : Publication::failed};
}

Store::Turn RemoteCache::await_turn(const Key& key, const Take& take) const {
  Turn lease;
  if (lease_time_ <= 0ms || !may_share(key)) return lease;
  attempt([&](Redis& redis) {
    const std::string kernel = RecordPlace::key_of(key.id());
    const std::string name = std::string(remote_leases) + hex(key.id()), token = random_token();
    const bool only_reads = !may_write();
    const RedisCommand claim =
        only_reads
            ? RedisCommand{"GET", name}
            : RedisCommand{"SET", name, token, "NX", "PX", std::to_string(lease_time_.count())};
    const Deadline deadline = Clock::now() + 2 * lease_time_;
    for (auto nap = 5ms; Clock::now() < deadline; nap = std::min(nap * 3 / 2, 100ms)) {
      // A holder publishes before it lets go, so in this order its build is never missed.
      const std::vector<RedisReply> replies = redis.ask_all({claim, {"HGETALL", kernel}});
      const bool is_free = replies[0].is_nil() == only_reads;
      if (is_free && !only_reads)
        lease = Turn(this, [this, name, token](const void*) { release(name, token); });
      if (take(open(key, replies[1])) || is_free) return;
      if (ForkBarrier::is_in_the_way()) break;
      std::this_thread::sleep_for(nap);
    }
    log::info("no longer waiting for another machine to compile {}", key["name"]);
  });
  return lease;
}

/// If it expires between these two commands, another's is deleted, which costs only a compile.
void RemoteCache::release(const std::string& lease, const std::string& token) const {
  attempt([&](Redis& redis) {
    const RedisReply holder = redis.ask({"GET", lease});
    if (!holder.is_nil() && holder.text() == token) redis.ask({"DEL", lease});
  });
}

}  // namespace fusejit
