/// The ranks of a Communicator as threads of one process.
#pragma once

#include <barrier>
#include <optional>

#include "tests/helpers.hpp"

namespace fusejit::test {

/// Runs work(rank, all_gather) for each rank, and returns what each threw.
inline std::vector<std::string> as_ranks(
    int size, const std::function<void(int, const Communicator::AllGather&)>& work) {
  std::vector<std::string> parts(static_cast<std::size_t>(size)), errors = parts;
  std::barrier meeting(size);
  in_threads(size, [&](int rank) {
    try {
      work(rank, [&](const std::string& mine) {
        parts[static_cast<std::size_t>(rank)] = mine;
        meeting.arrive_and_wait();
        auto all = parts;
        meeting.arrive_and_wait();
        return all;
      });
    } catch (const Error& error) {
      errors[static_cast<std::size_t>(rank)] = error.what();
    }
  });
  return errors;
}

inline std::vector<Communicator> connect(const Engine& engine, int size,
                                         const std::function<CommunicatorOptions(int)>& options) {
  std::vector<std::optional<Communicator>> made(static_cast<std::size_t>(size));
  const auto errors = as_ranks(size, [&](int rank, const Communicator::AllGather& all_gather) {
    made[static_cast<std::size_t>(rank)].emplace(engine, rank, size, all_gather, options(rank));
  });
  REQUIRE_EQ(join(errors, ""), "");
  std::vector<Communicator> all;
  all.reserve(made.size());
  for (const auto& each : made) all.push_back(each.value());
  return all;
}

}  // namespace fusejit::test
