#include <map>

#include "native/module.hpp"
#include "support/error.hpp"
#include "support/value.hpp"

namespace fusejit::python {
namespace {

/// The GIL guards this. It is never destroyed, since ending one waits for the GPU.
auto& communicators = *new std::map<std::int64_t, Communicator>;

nb::tuple open_communicator(std::int64_t number, int rank, int size, const nb::callable& all_gather,
                            int device, const std::vector<std::string>& dtypes,
                            std::int64_t milliseconds, bool peer_memory, bool nccl) {
  CommunicatorOptions options{
      device, {}, std::chrono::milliseconds(milliseconds), peer_memory, nccl};
  for (const std::string& name : dtypes) options.dtypes.push_back(parse_dtype(name));
  const auto gather = [&](const std::string& mine) {
    const nb::gil_scoped_acquire gil;
    std::vector<std::string> all;
    for (const nb::handle part : all_gather(to_bytes(mine))) {
      if (!nb::isinstance<nb::bytes>(part)) reject("all_gather must return a list of bytes");
      all.push_back(to_string(nb::borrow<nb::bytes>(part)));
    }
    return all;
  };
  const Communicator made = without_gil([&, &engine = current_engine()] {
    return Communicator(engine, rank, size, gather, options);
  });
  communicators.emplace(number, made);
  return nb::make_tuple(made.has_peer_memory(), made.has_nccl());
}

void close_communicator(std::int64_t number) {
  auto last = communicators.extract(number);
  without_gil([&] { last = {}; });
}

}  // namespace

Communicator communicator_of(std::int64_t number) {
  const auto found = communicators.find(number);
  if (found == communicators.end()) reject("the Communicator no longer exists");
  return found->second;
}

void bind_communicators(nb::module_& module) {
  module.def("open_communicator", open_communicator);
  module.def("check_communicator", [](std::int64_t number) { communicator_of(number).check(); });
  module.def("close_communicator", close_communicator);
}

}  // namespace fusejit::python
