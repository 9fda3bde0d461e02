#include "cli/remote_survey.hpp"

#include <algorithm>
#include <set>

#include "cache/remote_record.hpp"
#include "cli/output.hpp"
#include "support/error.hpp"
#include "support/process.hpp"
#include "support/text.hpp"

namespace fusejit::cli {
namespace {

constexpr auto patience = std::chrono::seconds(10);
constexpr std::size_t sample_size = 20;

/// Reads sizes alone, in two round trips.
void count_builds(Redis& redis, const std::vector<std::string>& keys, RemoteSurvey& found) {
  std::vector<RedisCommand> listings, sizes;
  for (const std::string& key : keys) listings.push_back({"HKEYS", key});
  const std::vector<RedisReply> fields = redis.ask_all(listings);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    for (const RedisReply& field : fields[i].items())
      sizes.push_back({"HSTRLEN", keys[i], field.text()});
  }
  found.kernel_count += sizes.size();
  for (const RedisReply& size : redis.ask_all(sizes))
    found.bytes += static_cast<std::uint64_t>(size.number());
}

void check_builds(const RemoteCache& remote, Redis& redis, const std::string& key,
                  RemoteSurvey& found) {
  const RedisReply records = redis.ask({"HGETALL", key});
  found.checked += records.items().size() / 2;
  remote.open(key, records, [&](const Error& error) {
    ++found.refused;
    found.last_refusal = error.what();
  });
}

}  // namespace

std::string RemoteSurvey::contents() const {
  return formatted("{}{}, {}", is_complete ? "" : "at least ", counted(kernel_count, "kernel"),
                   format_size(bytes));
}

RemoteSurvey survey(const RemoteCache& remote) {
  RemoteSurvey found;
  try {
    Redis redis = remote.connect();
    std::set<std::string> seen;  // A scan may name a key twice.
    std::string cursor = "0";
    for (const Stopwatch watch; !found.is_complete && watch.elapsed() < patience;) {
      const RedisReply page =
          redis.ask({"SCAN", cursor, "MATCH", std::string(remote_kernels) + '*', "COUNT", "1000"});
      std::vector<std::string> keys;
      for (const RedisReply& key : page[1].items()) {
        if (!seen.insert(key.text()).second) continue;
        keys.push_back(key.text());
        if (seen.size() <= sample_size) check_builds(remote, redis, key.text(), found);
      }
      count_builds(redis, keys, found);
      cursor = page[0].text();
      found.is_complete = cursor == "0";
    }
  } catch (const Error& error) {
    found.error = error.what();
  }
  return found;
}

std::string write_problem(const RemoteCache& remote) {
  try {
    const std::string token = random_token(), key = std::string(remote_leases) + token;
    Redis redis = remote.connect();
    redis.ask_all({{"SET", key, token, "NX", "PX", "1"}, {"GET", key}, {"DEL", key}});
    redis.ask_all({{"HSET", key, token, token}, {"DEL", key}});
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace fusejit::cli
