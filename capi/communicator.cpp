#include <algorithm>

#include "capi/handles.hpp"
#include "capi/tensor.hpp"

using namespace fusejit;
using namespace fusejit::capi;

namespace {

/// Gathers texts of any lengths with the caller's function, which takes equal ones.
struct Gatherer {
  std::vector<std::string> operator()(std::string mine) const {
    constexpr std::uint64_t longest_text = 1 << 24;
    const std::uint64_t length = mine.size();
    std::vector<std::uint64_t> lengths(ranks);
    gather(&length, lengths.data(), sizeof length);
    const std::uint64_t longest = std::ranges::max(lengths);
    if (lengths[rank] != length || longest > longest_text)
      fail(ErrorKind::communication, "all_gather did not give each rank's bytes, in order");

    mine.resize(longest);
    std::string all(longest * ranks, '\0');
    gather(mine.data(), all.data(), longest);
    std::vector<std::string> texts;
    for (const std::uint64_t each : lengths)
      texts.push_back(all.substr(texts.size() * longest, each));
    return texts;
  }

  void gather(const void* mine, void* all, std::size_t size) const {
    if (const int result = function(context, mine, all, size); result != 0)
      fail(ErrorKind::communication, "all_gather failed with {}", result);
  }

  fusejit_all_gather function;
  void* context;
  int rank, ranks;
};

CommunicatorOptions options_from(const fusejit_communicator_options& given) {
  CommunicatorOptions options{.device = given.device,
                              .timeout = std::chrono::milliseconds(given.timeout_ms),
                              .peer_memory = given.peer_memory,
                              .nccl = given.nccl};
  if (given.dtype_count == 0) return options;
  options.dtypes.clear();
  for (const fusejit_dtype each : std::span(&required(given.dtypes, "dtypes"), given.dtype_count))
    options.dtypes.push_back(from_dlpack(each));
  return options;
}

}  // namespace

fusejit_communicator_options fusejit_communicator_defaults() {
  return {.device = FUSEJIT_CURRENT_DEVICE,
          .dtypes = nullptr,
          .dtype_count = 0,
          .timeout_ms = 30'000,
          .peer_memory = true,
          .nccl = true};
}

fusejit_status fusejit_communicator_create(const fusejit_engine* engine, int32_t rank, int32_t size,
                                           fusejit_all_gather all_gather, void* context,
                                           const fusejit_communicator_options* options,
                                           fusejit_communicator** communicator) {
  return create(communicator, [&] {
    const Gatherer gatherer{&required(all_gather, "all_gather"), context, rank, size};
    return Communicator(required(engine, "engine").engine, rank, size, gatherer,
                        options != nullptr ? options_from(*options) : CommunicatorOptions());
  });
}

fusejit_status fusejit_communicator_check(const fusejit_communicator* communicator) {
  return guarded([&] { required(communicator, "communicator").communicator.check(); });
}

void fusejit_communicator_destroy(fusejit_communicator* communicator) { delete communicator; }
