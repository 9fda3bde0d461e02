// Ranks as streams of one process, each on its own GPU as far as there are any. Ranks as processes
// are in test_linear_allreduce.py.
#include <thread>

#include "ops/linear/communicator.hpp"
#include "tests/gpu/arrays.hpp"
#include "tests/linear/ranks.hpp"

namespace fusejit::test {
namespace {

using namespace std::chrono_literals;

int device_of(std::size_t rank) {
  int count = 0;
  CUDA(cudaGetDeviceCount(&count));
  return static_cast<int>(rank) % count;
}

struct Ranks {
  explicit Ranks(int size, CommunicatorOptions options = {.timeout = 20s, .nccl = false})
      : all(connect(engine(), size, [&](int rank) {
          CommunicatorOptions own = options;
          own.device = device_of(static_cast<std::size_t>(rank));
          return own;
        })) {
    each([&](std::size_t /*rank*/) { streams.push_back(std::make_unique<SideStream>()); });
  }

  void each(const std::function<void(std::size_t)>& work) const {
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      CUDA(cudaSetDevice(device_of(rank)));
      work(rank);
    }
    CUDA(cudaSetDevice(0));
  }

  void wait() const {
    each([](std::size_t /*rank*/) { CUDA(cudaDeviceSynchronize()); });
  }

  std::vector<Communicator> all;
  std::vector<std::unique_ptr<SideStream>> streams;
};

/// One call's tensors on every rank. They are made first, since allocating waits for the GPU.
class Sum {
 public:
  /// Rank r has inputs + r * uneven of them, and the last rank has the bias.
  Sum(const Ranks& ranks, DType dtype, std::int64_t rows, std::int64_t outputs, std::int64_t inputs,
      std::int64_t uneven = 8)
      : ranks_(ranks), dtype_(dtype) {
    ranks.each([&](std::size_t rank) {
      const std::int64_t own = inputs + static_cast<std::int64_t>(rank) * uneven;
      auto& part = *parts_.emplace_back(new Part{{dtype, {rows, own}},
                                                 {dtype, {outputs, own}},
                                                 {dtype, {outputs}},
                                                 {dtype, {rows, outputs}}});
      for (Array* array : {&part.x, &part.weight, &part.bias})
        array->fill(random_values(array->size(), ++seed_));
      part.workspace = part.room.workspace(linear_allreduce_workspace(inputs_of(rank)));
    });
    ranks.wait();
  }

  Array& x(std::size_t rank) { return parts_[rank]->x; }
  Values out(std::size_t rank) const { return parts_[rank]->out.values(); }

  void call(std::size_t rank) const {
    linear_allreduce(ranks_.all[rank], ranks_.streams[rank]->stream, parts_[rank]->out.tensor(),
                     inputs_of(rank), parts_[rank]->workspace);
  }

  void call_all() const {
    ranks_.each([&](std::size_t rank) { call(rank); });
  }

  void check_result() const {
    ranks_.wait();
    const Values first = out(0), bias = parts_.back()->bias.values();
    Exact exact(first.size());
    ranks_.each([&](std::size_t rank) {
      ranks_.all[rank].check();
      CHECK(parts_[rank]->out.guards_intact());
      CHECK(bits(rank) == bits(0));
      const Values x = parts_[rank]->x.values(), weight = parts_[rank]->weight.values();
      const std::size_t n = bias.size(), k = weight.size() / n;
      for (std::size_t i = 0; i < exact.size(); ++i) {
        for (std::size_t j = 0; j < k; ++j) exact[i] += x[i / n * k + j] * weight[i % n * k + j];
      }
    });
    Values got, finite, terms;
    std::size_t wrong_specials = 0;
    for (std::size_t i = 0; i < exact.size(); ++i) {
      const Bounded sum = exact[i] + bias[i % bias.size()];
      if (!std::isfinite(sum.value)) {
        wrong_specials += std::isnan(sum.value) ? !std::isnan(first[i]) : first[i] != sum.value;
        continue;
      }
      got.push_back(first[i]);
      finite.push_back(sum.value);
      terms.push_back(sum.terms);
    }
    CHECK_EQ(wrong_specials, 0);
    CHECK_LE(worst_error(dtype_, got, finite, terms), 1.0);
  }

 private:
  struct Part {
    Array x, weight, bias, out;
    Arrays room{0};
    Workspace workspace = {};
  };

  LinearAllreduceInputs inputs_of(std::size_t rank) const {
    const Part& part = *parts_[rank];
    return {part.x.tensor(), part.weight.tensor(),
            part.bias.tensor_if(rank + 1 == ranks_.all.size())};
  }

  std::string bits(std::size_t rank) const {
    const Array& out = parts_[rank]->out;
    std::string bytes(out.size() * (dtype_ == DType::fp32 ? 4 : 2), '\0');
    CUDA(cudaMemcpy(bytes.data(), out.tensor().data, bytes.size(), cudaMemcpyDefault));
    return bytes;
  }

  const Ranks& ranks_;
  DType dtype_;
  std::vector<std::unique_ptr<Part>> parts_;
  unsigned seed_ = 0;
};

bool is_poisoned(const Values& values) {
  return std::ranges::all_of(values, [](double value) { return std::isnan(value); });
}

}  // namespace

// A sanitizer runs one kernel at a time, so ranks would wait for each other in vain.
TEST_SUITE_BEGIN("ranks");

TEST_CASE("linear_allreduce matches fp64 through changing sizes and types") {
  for (const int size : {2, 3, 4, 8}) {
    const Ranks ranks(size);
    const std::array sums{
        Sum(ranks, DType::bf16, 1, 4096, 64),   Sum(ranks, DType::fp32, 16, 111, 256),
        Sum(ranks, DType::fp16, 16, 8192, 8),   Sum(ranks, DType::bf16, 3, 1, 100, 3),
        Sum(ranks, DType::fp32, 2, 1000, 0, 4), Sum(ranks, DType::bf16, 9, 20000, 8, 0),
        Sum(ranks, DType::bf16, 0, 8, 8),       Sum(ranks, DType::fp16, 100, 2000, 8, 0)};
    const auto compiles = engine().counters().compiles;
    for (int round = 0; round < 3; ++round) {
      for (const Sum& sum : sums) sum.call_all();
    }
    for (const Sum& sum : sums) sum.check_result();
    CHECK_EQ(engine().counters().compiles, compiles);
  }
}

TEST_CASE("linear_allreduce replays 1000 times in graphs") {
  const Kernel twist = engine().kernel(R"(
      __global__ void twist(unsigned short* x) { x[threadIdx.x] ^= 0x8000; })",
                                       "twist");
  for (const int size : {2, 4, 8}) {
    const Ranks ranks(size);
    std::array sums{Sum(ranks, DType::bf16, 1, 4096, 64), Sum(ranks, DType::bf16, 12, 512, 128),
                    Sum(ranks, DType::fp16, 2, 33, 40)};
    std::vector<cudaGraphExec_t> graphs(ranks.all.size());
    ranks.each([&](std::size_t rank) {
      twist.preload();
      cudaStream_t stream = ranks.streams[rank]->stream;
      cudaGraph_t graph = nullptr;
      CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
      // The inputs change in every replay, so a stale packet would show.
      for (Sum& sum : sums) {
        twist.launch({.block = 32, .stream = stream}, sum.x(rank).tensor().data);
        sum.call(rank);
      }
      CUDA(cudaStreamEndCapture(stream, &graph));
      CUDA(cudaGraphInstantiate(&graphs[rank], graph, 0));
      CUDA(cudaGraphUpload(graphs[rank], stream));
    });
    ranks.wait();
    for (int replay = 1; replay <= 1000; ++replay) {
      ranks.each([&](std::size_t rank) {
        CUDA(cudaGraphLaunch(graphs[rank], ranks.streams[rank]->stream));
      });
      if (replay % 125 != 0) continue;
      for (const Sum& sum : sums) sum.check_result();
    }
  }
}

TEST_CASE("linear_allreduce carries zeros of either sign and infinities and NaN") {
  for (const int size : {2, 4, 8}) {
    const Ranks ranks(size);
    for (const DType dtype : storage_types) {
      Sum sum(ranks, dtype, 6, 64, 8, 0);
      ranks.each([&](std::size_t rank) {
        Values x = sum.x(rank).values();
        std::fill_n(x.begin(), 8, -0.0);
        std::fill_n(x.begin() + 8, 8, rank == 0 ? 0.0 : -0.0);
        if (rank == 1) x[16] = std::nan("");
        if (rank == 0) x[24] = HUGE_VAL;
        x[32] = -HUGE_VAL;
        sum.x(rank).fill(x);
      });
      ranks.wait();
      sum.call_all();
      sum.check_result();
    }
  }
}

TEST_CASE("linear_allreduce waits for a late rank") {
  for (const int size : {2, 4, 8}) {
    const Ranks ranks(size);
    const Sum sum(ranks, DType::bf16, 4, 4096, 32);
    ranks.each([&](std::size_t rank) {
      if (rank + 1 == ranks.all.size()) std::this_thread::sleep_for(300ms);
      sum.call(rank);
      sum.call(rank);
    });
    sum.check_result();
  }
}

TEST_CASE("a missing rank poisons the others' outputs and fails their communicators") {
  for (const int size : {2, 4, 8}) {
    const Ranks ranks(size, {.timeout = 300ms, .nccl = false});
    const Sum sum(ranks, DType::bf16, 4, 4096, 32);
    sum.call_all();
    sum.check_result();
    ranks.each([&](std::size_t rank) {
      if (rank != 1) sum.call(rank);
    });
    ranks.wait();
    ranks.each([&](std::size_t rank) {
      if (rank == 1) return;
      CHECK(is_poisoned(sum.out(rank)));
      CHECK_ERROR(ranks.all[rank].check(), communication, "did not make its call within 300 ms");
      CHECK_ERROR(sum.call(rank), communication, "Make a new Communicator");
    });
  }
}

TEST_CASE("ranks whose calls differ all fail") {
  struct Other {
    DType dtype;
    std::int64_t rows, outputs;
  };
  for (const auto& [dtype, rows, outputs] :
       {Other{DType::bf16, 5, 4096}, Other{DType::bf16, 8, 2048}, Other{DType::fp16, 4, 4096},
        Other{DType::bf16, 0, 4096}}) {
    const Ranks ranks(4);
    const Sum usual(ranks, DType::bf16, 4, 4096, 32), other(ranks, dtype, rows, outputs, 32);
    ranks.each([&](std::size_t rank) { (rank == 2 ? other : usual).call(rank); });
    ranks.wait();
    ranks.each([&](std::size_t rank) {
      CHECK(is_poisoned((rank == 2 ? other : usual).out(rank)));
      CHECK_ERROR(ranks.all[rank].check(), communication, "another shape or type");
    });
  }
}

TEST_CASE("linear_allreduce runs in a green context of few multiprocessors") {
  struct GreenApi {
    const SharedLibrary& library;
    FUSEJIT_IMPORT(resource, cuDeviceGetDevResource);
    FUSEJIT_IMPORT(split, cuDevSmResourceSplitByCount);
    FUSEJIT_IMPORT(describe, cuDevResourceGenerateDesc);
    FUSEJIT_IMPORT(create, cuGreenCtxCreate);
    FUSEJIT_IMPORT(create_stream, cuGreenCtxStreamCreate);
  };
  const GreenApi api{Driver::get().library};
  const Ranks ranks(2, {.timeout = 3s, .nccl = false});
  ranks.each([&](std::size_t rank) {
    CUdevResource all{}, few{};
    CUdevResourceDesc description = nullptr;
    CUgreenCtx green = nullptr;
    unsigned groups = 1;
    REQUIRE_EQ(api.resource(device_of(rank), &all, CU_DEV_RESOURCE_TYPE_SM), CUDA_SUCCESS);
    REQUIRE_EQ(api.split(&few, &groups, &all, nullptr, 0, 16), CUDA_SUCCESS);
    REQUIRE_EQ(api.describe(&description, &few, 1), CUDA_SUCCESS);
    REQUIRE_EQ(api.create(&green, description, device_of(rank), CU_GREEN_CTX_DEFAULT_STREAM),
               CUDA_SUCCESS);
    cudaStream_t& stream = ranks.streams[rank]->stream;
    CUDA(cudaStreamDestroy(stream));
    REQUIRE_EQ(api.create_stream(&stream, green, CU_STREAM_NON_BLOCKING, 0), CUDA_SUCCESS);
  });
  const Sum sum(ranks, DType::bf16, 16, 8192, 64);
  sum.call_all();
  sum.check_result();
}

TEST_CASE("ended communicators give their memory back once no graph has it") {
  const auto is_allocated = [](const void* address) {
    cudaPointerAttributes attributes{};
    CUDA(cudaPointerGetAttributes(&attributes, address));
    return attributes.type != cudaMemoryTypeUnregistered;
  };
  Ranks ranks(2);
  const ExchangeArgs buffers = state_of(ranks.all[0]).exchange;
  const Sum sum(ranks, DType::bf16, 4, 4096, 32);
  std::vector<cudaGraphExec_t> graphs(2);
  ranks.each([&](std::size_t rank) {
    cudaGraph_t graph = nullptr;
    CUDA(cudaStreamBeginCapture(ranks.streams[rank]->stream, cudaStreamCaptureModeGlobal));
    sum.call(rank);
    CUDA(cudaStreamEndCapture(ranks.streams[rank]->stream, &graph));
    CUDA(cudaGraphInstantiate(&graphs[rank], graph, 0));
    CUDA(cudaGraphUpload(graphs[rank], ranks.streams[rank]->stream));
    CUDA(cudaGraphDestroy(graph));
  });
  ranks.all = Ranks(2).all;
  REQUIRE(is_allocated(buffers.inboxes[1]));
  ranks.each(
      [&](std::size_t rank) { CUDA(cudaGraphLaunch(graphs[rank], ranks.streams[rank]->stream)); });
  sum.check_result();

  for (cudaGraphExec_t graph : graphs) CUDA(cudaGraphExecDestroy(graph));
  wait_for([&] {  // The driver lets go on a thread of its own.
    PeerMemory::free_unused();
    return !is_allocated(buffers.inboxes[0]) && !is_allocated(buffers.inboxes[1]) &&
           !is_allocated(buffers.report);
  });

  // Calls that are still queued end well.
  const void* inbox = state_of(ranks.all[0]).exchange.inboxes[0];
  const Sum queued(ranks, DType::bf16, 16, 8192, 64);
  for (int round = 0; round < 200; ++round) queued.call_all();
  ranks.all.clear();
  CHECK_FALSE(is_allocated(inbox));
  ranks.all = Ranks(2).all;
  queued.check_result();
}

TEST_SUITE_END();

TEST_CASE("one rank runs either route with the real NCCL") {
  for (const bool peer_memory : {true, false}) {
    const Ranks ranks(1, {.peer_memory = peer_memory});
    REQUIRE(ranks.all[0].has_nccl());
    for (const DType dtype : storage_types) {
      for (const std::int64_t rows : {0, 1, 16, 17}) {
        // The second is not aligned, so cuBLASLt would round it before adding the bias.
        for (const std::int64_t outputs : {520, 111}) {
          const Sum sum(ranks, dtype, rows, outputs, 72);
          sum.call_all();
          sum.check_result();
        }
      }
    }
  }
}

}  // namespace fusejit::test
