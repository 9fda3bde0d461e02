// The ranks meet in two rounds. In the first, each says what it has to offer. Then each tries both
// routes, and in the second says how that went. So all of them see the same facts, and draw the
// same conclusions.
#include "ops/linear/communicator.hpp"

#include <algorithm>

#include "cache/bytes.hpp"
#include "ops/core/spec.hpp"
#include "runtime/engine_state.hpp"
#include "support/log.hpp"

namespace fusejit {
namespace {

constexpr int max_ranks = std::size(ExchangeArgs{}.inboxes);
constexpr std::string_view protocol = "fusejit communicator 3";

/// The message of what `work` threw, or nothing.
std::string problem_with(auto work) {
  try {
    work();
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

/// Keeps the first rank's problem.
void note(std::string& first, int rank, std::string_view problem) {
  if (first.empty() && !problem.empty()) first = formatted("rank {}: {}", rank, problem);
}

}  // namespace

/// What a rank says in a round.
struct CommunicatorState::Greeting {
  auto texts() {
    return std::array{&problem,       &no_peer_memory, &no_nccl,   &nccl_id,
                      &inbox.machine, &inbox.process,  &inbox.gpu, &inbox.ipc_handle};
  }

  std::string encode() {
    ByteWriter writer;
    for (const std::string* text : texts()) writer.string(*text);
    return writer.u64(inbox.context).u64(inbox.address).take();
  }

  void decode(ByteReader reader) {
    for (std::string* text : texts()) *text = reader.string();
    inbox.context = reader.u64();
    inbox.address = reader.u64();
  }

  std::string problem, no_peer_memory, no_nccl, nccl_id;
  PeerBlock inbox;
};

CommunicatorState::CommunicatorState(const Engine& engine, int rank, int size,
                                     const Communicator::AllGather& all_gather,
                                     const CommunicatorOptions& options)
    : engine(engine), dtypes(options.dtypes), timeout_(options.timeout) {
  if (size < 1 || size > max_ranks || rank < 0 || rank >= size) {
    reject("Communicator: rank {} of {} is given; there may be 1 to {} ranks, counted from 0", rank,
           size, max_ranks);
  }
  exchange.rank = rank;
  exchange.ranks = size;
  exchange.capacity = capacity;

  // A rank that cannot get ready still has to tell the others, who would wait for it.
  Greeting mine;
  std::exception_ptr own_failure;
  try {
    mine = prepare(DeviceScope(nullptr, options.device), options);
  } catch (const Error& error) {
    mine.problem = error.what();
    own_failure = std::current_exception();
  }
  const std::vector<Greeting> greetings = meet(all_gather, mine);
  if (own_failure) std::rethrow_exception(own_failure);
  if (!problem_.empty()) fail(ErrorKind::communication, "Communicator: {}", problem_);

  const Greeting outcome = connect(DeviceScope(nullptr, device), greetings);
  meet(all_gather, outcome);
  if (!no_nccl.empty()) nccl.reset();
  if (!no_peer_memory.empty() && !no_nccl.empty()) {
    fail(ErrorKind::communication,
         "Communicator: the ranks have no route. Peer memory: {}. NCCL: {}", no_peer_memory,
         no_nccl);
  }
  if (!no_peer_memory.empty()) log::info("all-reduces go without peer memory: {}", no_peer_memory);
  if (!no_nccl.empty()) log::info("all-reduces go without NCCL: {}", no_nccl);
}

/// One round. A problem that any rank reports becomes that of all.
auto CommunicatorState::meet(const Communicator::AllGather& all_gather, Greeting mine)
    -> std::vector<Greeting> {
  const auto head = [&](int rank) {
    return formatted("{}: rank {} of {}\n", protocol, rank, exchange.ranks);
  };
  const std::vector<std::string> all = all_gather(head(exchange.rank) + mine.encode());
  if (std::ssize(all) != exchange.ranks) {
    fail(ErrorKind::communication, "the all-gather gave {} parts for {} ranks", all.size(),
         exchange.ranks);
  }
  std::vector<Greeting> greetings;
  for (int rank = 0; const std::string_view part : all) {
    if (!part.starts_with(head(rank))) {
      fail(ErrorKind::communication,
           "part {0} of the all-gather is not from rank {0} of {1}; the ranks must agree on their "
           "order, their number and the version of fusejit",
           rank, exchange.ranks);
    }
    Greeting& its = greetings.emplace_back();
    its.decode(ByteReader(part.substr(head(rank).size())));
    note(problem_, rank, its.problem);
    note(no_peer_memory, rank, its.no_peer_memory);
    note(no_nccl, rank++, its.no_nccl);
  }
  return greetings;
}

CommunicatorState::Greeting CommunicatorState::prepare(const DeviceScope& scope,
                                                       const CommunicatorOptions& options) {
  if (timeout_.count() <= 0 || timeout_ > std::chrono::years(1))
    reject("Communicator: the timeout is {} ms; it must be 1 ms to a year", timeout_.count());
  if (dtypes.empty()) reject("Communicator: dtypes is empty; it needs at least one");
  device = scope.device().ordinal;
  const Op& op = find_op("linear_allreduce");
  for (const DType dtype : dtypes) {
    const Spec spec(op, {{"dtype", dtype}});
    for (const Spec::Variant variant : spec.variants(scope.device().arch)) {
      const auto plan = [&](Arch arch) { return spec.plan(variant, arch); };
      state_of(engine).load(scope, plan).preload(scope);
    }
  }
  op.prepare(scope, engine.config());

  const std::size_t inbox_bytes =
      2 * sizeof(std::uint64_t) * capacity * static_cast<std::size_t>(exchange.ranks);
  PeerMemory& own =
      *shares.emplace_back(PeerMemory::allocate(scope, sizeof(RankState), sizeof(RankReport)));
  exchange.state = static_cast<RankState*>(own.on_device());
  exchange.report = static_cast<RankReport*>(own.on_host());
  exchange.timeout_ns = static_cast<std::uint64_t>(std::chrono::nanoseconds(timeout_).count());

  Greeting greeting;
  greeting.no_peer_memory = problem_with([&] {
    if (!options.peer_memory) reject("peer_memory is off");
    greeting.inbox = own.offer(scope, inbox_bytes);
  });
  greeting.no_nccl = problem_with([&] {
    if (!options.nccl) reject("nccl is off");
    nccl.emplace(engine.config().nccl);
    if (exchange.rank == 0) greeting.nccl_id = nccl->new_id();
  });
  return greeting;
}

/// Tries each route that is still open, and says how that went for this rank.
CommunicatorState::Greeting CommunicatorState::connect(const DeviceScope& scope,
                                                       const std::vector<Greeting>& greetings) {
  const PeerBlock& mine = greetings.at(static_cast<std::size_t>(exchange.rank)).inbox;
  const PeerMemory::Share own = shares.front();
  ranks_on_gpu = static_cast<int>(std::ranges::count_if(
      greetings, [&](const Greeting& other) { return other.inbox.gpu == mine.gpu; }));
  Greeting outcome;
  outcome.no_peer_memory = problem_with([&] {
    for (std::size_t peer = 0; peer < greetings.size() && no_peer_memory.empty(); ++peer) {
      within(formatted("rank {} is out of reach", peer), [&] {
        exchange.inboxes[peer] = static_cast<unsigned long long*>(
            own->map(scope, greetings[peer].inbox, exchange.rank, shares));
      });
    }
  });
  outcome.no_nccl = problem_with([&] {
    if (no_nccl.empty())
      nccl->join(greetings[0].nccl_id, exchange.rank, exchange.ranks, timeout_,
                 {own, exchange.report});
  });
  return outcome;
}

void CommunicatorState::check() const {
  const unsigned failure = std::atomic_ref(exchange.report->failure);
  if (failure == RankReport::none) [[likely]]
    return;
  const std::string who = failure < 256 ? "a rank" : formatted("rank {}", failure / 256 - 1);
  const std::string what =
      failure % 256 == RankReport::timed_out
          ? formatted("{} did not make its call within {} ms", who, timeout_.count())
      : failure % 256 == RankReport::mismatched
          ? formatted("{} made a call of another shape or type", who)
          : "NCCL reported an error";
  fail(ErrorKind::communication,
       "linear_allreduce failed on rank {}: {}. Make a new Communicator on every rank",
       exchange.rank, what);
}

Communicator::Communicator(const Engine& engine, int rank, int size, const AllGather& all_gather,
                           const CommunicatorOptions& options)
    : state_(std::make_shared<CommunicatorState>(engine, rank, size, all_gather, options)) {}

int Communicator::rank() const { return state_->exchange.rank; }
int Communicator::size() const { return state_->exchange.ranks; }
bool Communicator::has_peer_memory() const { return state_->no_peer_memory.empty(); }
bool Communicator::has_nccl() const { return state_->no_nccl.empty(); }
void Communicator::check() const { state_->check(); }

}  // namespace fusejit
