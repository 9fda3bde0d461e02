// The host's side of the scan, and of a Mamba layer around it, against the stand-in driver.
#include "tests/ops/fake_tensors.hpp"
#include "tests/stand_in/driver.hpp"

namespace fusejit::test::scan_tests {
namespace {

constexpr auto none = std::nullopt;

struct Ops {
  Scratch scratch;
  Engine engine{scratch.config()};
};

Tensor fp32_at(std::uintptr_t buffer, const Dims& shape) {
  return with(at(buffer, shape), DType::fp32);
}

SelectiveScanInputs scan_inputs(std::int64_t batch, std::int64_t channels, std::int64_t length) {
  const Dims shape{batch, channels, length}, by_state{batch, 16, length};
  return {at(1, shape), at(2, shape), fp32_at(3, {channels, 16}), at(4, by_state), at(5, by_state)};
}

/// Every op of a Mamba layer.
void run_layer(const Engine& engine, std::int64_t batch, std::int64_t length, bool channel_last,
               int device) {
  constexpr std::int64_t channels = 4096;
  const auto sequence = [&](std::uintptr_t buffer) {
    const Dims strides = channel_last ? Dims{channels * length, 1, channels} : Dims{};
    return with(at(buffer, {batch, channels, length}, strides), DType::bf16, device);
  };
  const Workspace room{at(30, {}).data, std::size_t{1} << 39};
  const CausalConv1dInputs conv{sequence(1), at(2, {channels, 4})};
  causal_conv1d(engine, nullptr, {sequence(3)}, conv);
  causal_conv1d_backward(engine, nullptr, {sequence(3), at(4, {channels, 4})}, sequence(5), none,
                         conv, room);
  causal_conv1d_update(engine, nullptr, sequence(3), at(4, {batch, channels, 4}),
                       {conv.x, conv.weight});

  SelectiveScanInputs scan = scan_inputs(batch, channels, length);
  scan.u = sequence(1);
  const Tensor checkpoints = fp32_at(6, selective_scan_checkpoints(scan));
  selective_scan(engine, nullptr, {sequence(7), none, checkpoints}, scan);
  selective_scan_backward(engine, nullptr, {sequence(7), sequence(8), fp32_at(9, scan.A.shape)},
                          sequence(10), none, scan, checkpoints, room, {.unordered = channel_last});
  const Tensor x = with(at(1, {batch, channels}), DType::bf16, device);
  const Tensor b = at(2, {batch, 16}, {}, channel_last ? 1 : 0);
  selective_state_update(engine, nullptr, at(7, x.shape), fp32_at(8, {batch, channels, 16}),
                         {x, x, scan.A, b, b});
}

}  // namespace

TEST_CASE_FIXTURE(Ops, "what one Mamba step records serves every length and batch and layout") {
  Config config = scratch.config();
  config.record = scratch / "used.json";
  run_layer(Engine(config), 1, 1, false, 0);
  const Manifest recorded = Manifest::from_file(config.record);
  CHECK_EQ(recorded.size(), 6);
  REQUIRE(warm(engine, recorded, {.archs = {"80,90"}}).failures.empty());

  config.record.clear();
  config.compile = CompileMode::off;
  const Engine frozen(config);
  for (const int device : {0, 2}) {
    for (const bool channel_last : {false, true}) {
      for (std::int64_t batch = 1; batch <= 17; ++batch) {
        for (std::int64_t length = 1; length <= 130; ++length)
          run_layer(frozen, batch, length, channel_last, device);
      }
      CHECK_NOTHROW(run_layer(frozen, 1, 65536, channel_last, device));
      CHECK_NOTHROW(run_layer(frozen, 70000, 2, channel_last, device));
    }
  }
}

TEST_CASE("the scan's workspace and checkpoints stay under four times u and grow linearly") {
  const auto bytes = [](std::int64_t batch, std::int64_t channels, std::int64_t length) {
    const SelectiveScanInputs inputs = scan_inputs(batch, channels, length);
    auto total = static_cast<std::int64_t>(sizeof(float));
    for (const std::int64_t size : selective_scan_checkpoints(inputs)) total *= size;
    return total + static_cast<std::int64_t>(selective_scan_backward_workspace(inputs));
  };
  for (const std::int64_t batch : {1, 3, 64}) {
    for (const std::int64_t channels : {32, 80, 1536, 5120}) {
      for (const std::int64_t length : {1024, 1025, 4099, 65536}) {
        CHECK_LT(bytes(batch, channels, length), 4 * 2 * batch * channels * length);
        CHECK_LE(bytes(batch, channels, 2048 * length), 2048 * bytes(batch, channels, length));
      }
    }
  }
}

TEST_CASE_FIXTURE(Ops, "the scans name the argument that is wrong") {
  const SelectiveScanInputs inputs = scan_inputs(2, 8, 40);
  const Tensor out = at(6, inputs.u.shape), other = at(7, inputs.u.shape);
  CHECK_ERROR(selective_scan(engine, nullptr, {out, at(7, {2, 8, 16})}, inputs), invalid_argument,
              "last_state is bf16; it must be fp32");
  CHECK_ERROR(selective_scan(engine, nullptr, {out, none, fp32_at(7, {2, 8, 16})}, inputs),
              invalid_argument, "checkpoints has shape [2, 8, 16]");
  CHECK_ERROR(selective_scan(engine, nullptr, {at(1, out.shape, {}, 8)}, inputs), invalid_argument,
              "out overlaps u");
  CHECK_ERROR(selective_scan(engine, nullptr, {with(out, DType::bf16, 1)},
                             {inputs.u, with(other, DType::bf16, 0), inputs.A, inputs.B, inputs.C}),
              invalid_argument, "delta is on device 0", "out is on device 1");

  SelectiveScanInputs gated = inputs;
  gated.z = inputs.u;
  const Tensor checkpoints = fp32_at(8, selective_scan_checkpoints(inputs));
  const auto backward = [&](const SelectiveScanGradients& gradients,
                            const SelectiveScanInputs& of) {
    selective_scan_backward(engine, nullptr, gradients, of.u, none, of, checkpoints,
                            {at(9, {}).data, 1 << 20});
  };
  CHECK_ERROR(backward({out, other}, gated), invalid_argument, "z is given, so dz must be too");
  CHECK_ERROR(backward({out, out}, inputs), invalid_argument, "du overlaps ddelta");
  CHECK_ERROR(backward({out, other, at(10, {8, 16})}, inputs), invalid_argument, "dA is bf16");

  const Tensor x = at(1, {2, 6, 4}), b = at(2, {2, 4, 16});
  CHECK_ERROR(selective_state_update(engine, nullptr, at(6, x.shape), fp32_at(7, {2, 6, 4, 16}),
                                     {x, x, fp32_at(3, {6, 4, 16}), b, b}),
              invalid_argument, "6 heads cannot be divided into 4 groups");
  CHECK_ERROR(Manifest().add_op("selective_scan state_size=257 dtype=bf16"), invalid_argument,
              "1 to 256");
}

}  // namespace fusejit::test::scan_tests
