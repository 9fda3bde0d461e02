#include <map>

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "native/module.hpp"
#include "support/error.hpp"
#include "support/value.hpp"

namespace fusejit::python {
namespace {

/// The GIL guards this.
std::map<std::int64_t, Communicator>& communicators() {
  static auto& open = *new std::map<std::int64_t, Communicator>;
  return open;
}

nb::tuple open_communicator(std::int64_t number, int rank, int size, const nb::callable& all_gather,
                            int device, const std::vector<std::string>& dtypes,
                            std::int64_t milliseconds, bool peer_memory, bool nccl) {
  CommunicatorOptions options{
      device, {}, std::chrono::milliseconds(milliseconds), peer_memory, nccl};
  for (const std::string& name : dtypes) options.dtypes.push_back(parse_dtype(name));
  const auto gather = [&](const std::string& mine) {
    const nb::gil_scoped_acquire gil;
    const nb::object parts = all_gather(nb::bytes(mine.data(), mine.size()));
    std::vector<std::string> all;
    for (const nb::handle part : parts) {
      if (!nb::isinstance<nb::bytes>(part)) reject("all_gather must return a list of bytes");
      const auto bytes = nb::borrow<nb::bytes>(part);
      all.emplace_back(bytes.c_str(), bytes.size());
    }
    return all;
  };
  const Communicator made = without_gil([&, &engine = current_engine()] {
    return Communicator(engine, rank, size, gather, options);
  });
  communicators().emplace(number, made);
  return nb::make_tuple(made.has_peer_memory(), made.has_nccl());
}

void close_communicator(std::int64_t number) {
  auto last = communicators().extract(number);
  without_gil([&] { last = {}; });
}

}  // namespace

Communicator communicator_of(std::int64_t number) {
  const auto found = communicators().find(number);
  if (found == communicators().end()) reject("the Communicator no longer exists");
  return found->second;
}

void bind_communicators(nb::module_& module) {
  module.def("open_communicator", open_communicator);
  module.def("check_communicator", [](std::int64_t number) { communicator_of(number).check(); });
  module.def("close_communicator", close_communicator);
}

}  // namespace fusejit::python
