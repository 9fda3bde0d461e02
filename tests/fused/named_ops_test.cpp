// The generated built-in ops by name, against the stand-in driver. The pointers are made up.
#include "tests/ops/fake_tensors.hpp"
#include "tests/stand_in/driver.hpp"

namespace fusejit::test::named_ops {

TEST_CASE("a bundle of generated ops, packed by name, serves their calls with compiling off") {
  const Scratch scratch;
  scratch.write("m.json", R"({"version": 1, "ops": [
      {"op": "layer_norm", "hidden": 64, "dtype": "bf16"},
      {"op": "layer_norm_backward", "hidden": 64, "dtype": "bf16"},
      {"op": "rope", "head_dim": 64, "pairs": 16, "dtype": "bf16"},
      {"op": "rope_backward", "head_dim": 64, "pairs": 16, "dtype": "bf16"},
      {"op": "cross_entropy", "classes": 64, "dtype": "bf16", "ignore_index": -1, "soft_cap": 30},
      {"op": "cross_entropy_backward", "classes": 64, "dtype": "bf16"}]})");
  const auto packed = run_cli(
      scratch, {"pack", "m.json", "--arch", "90", "-o", "b.fjb", "--op",
                "softmax hidden=64 dtype=bf16", "--op", "softmax_backward hidden=64 dtype=bf16",
                "--op", "quantize_fp8 hidden=64 dtype=bf16 group_size=8,16,64"});
  INFO(packed.err);
  REQUIRE_EQ(packed.code, 0);
  CHECK_HAS(Manifest::from_file(scratch / "b.fjb").to_json(), R"("op": "softmax_backward")");

  const Engine engine(
      {.cache_dir = {}, .bundles = {scratch / "b.fjb"}, .compile = CompileMode::off});
  for (const std::int64_t rows : {1, 9000}) {
    const Tensor x = at(1, {rows, 64}, {}, rows % 2), out = at(2, {rows, 64}),
                 dy = at(3, {rows, 64});
    const LayerNormInputs inputs{x, at(4, {64}), at(5, {64})};
    layer_norm(engine, nullptr, out, inputs);
    layer_norm_backward(engine, nullptr, {out, at(6, {64}), at(7, {64})}, dy, inputs,
                        {at(8, {}).data, 1 << 24});
    for (const Tensor& table : {at(4, {16}), at(4, {rows, 16})}) {
      rope(engine, nullptr, out, x, table, table);
      rope(engine, nullptr, out, dy, table, table, {.inverse = true});
    }
    softmax(engine, nullptr, out, x);
    softmax_backward(engine, nullptr, out, dy, x);
    const Tensor labels = with(at(4, {rows, 1}), DType::int64);
    const Tensor losses = with(at(5, {rows, 1}), DType::fp32);
    cross_entropy(engine, nullptr, losses, x, labels, {.ignore_index = -1, .soft_cap = 5});
    cross_entropy_backward(engine, nullptr, out, losses, x, labels);
    for (const int groups : {1, 4, 8}) {
      quantize_fp8(engine, nullptr, with(out, DType::fp8_e4m3),
                   with(at(5, {rows, groups}), DType::fp32), x);
    }
  }
  CHECK_GT(engine.counters().bundle_hits, 20);
}

TEST_CASE("generated ops are listed, and their parameters checked") {
  const Scratch scratch;
  CHECK_HAS(run_cli(scratch, {"ops"}).out, "\nlayer_norm: ", "\nrope_backward: ", "\nsoftmax: ",
            "\ncross_entropy: ", "\nquantize_fp8: ");
  CHECK_HAS(run_cli(scratch, {"ops", "cross_entropy", "--json"}).out, "-100");
  for (const auto& [op, message] : std::vector<std::pair<std::string, std::string>>{
           {"layer_nrom", "did you mean 'layer_norm'"},
           {"softmax dtype=bf16", "needs the parameter hidden"},
           {"softmax hidden=8 dtype=int32", "fp32, fp16 or bf16"},
           {"rope head_dim=64 pairs=33 dtype=bf16", "at most half"},
           {"cross_entropy classes=8 dtype=bf16 label_smoothing=2", "0 to 1"},
           {"cross_entropy classes=8 dtype=bf16 label_dtype=fp32", "must be integers"},
           {"quantize_fp8 hidden=64 dtype=bf16 group_size=0", "group_size is 0"},
           {"quantize_fp8 hidden=64 dtype=bf16 group_size=48", "do not make a row"}}) {
    const std::string text = op;
    CHECK_ERROR(Manifest().add_op(text), invalid_argument, message);
  }
}

TEST_CASE("the generated ops may work in place at any width") {
  const Scratch scratch;
  const Engine engine(scratch.config());
  for (const std::int64_t width : {6, 16, 300000}) {
    CAPTURE(width);
    const Tensor x = at(1, {3, width}), weight = at(2, {width}), angle = at(3, {width / 2});
    const auto launches = stand_in::launches();
    layer_norm(engine, nullptr, x, {x, weight});
    const Tensor residual = at(8, {3, width});
    layer_norm(engine, nullptr, x, {x, weight, {}, residual}, residual);
    layer_norm_backward(engine, nullptr, {x, at(6, {width})}, x, {x, weight},
                        {at(7, {}).data, 1 << 26});
    for (const bool interleaved : {false, true}) {
      if (width % 16 == 0) rope(engine, nullptr, x, x, angle, angle, {.interleaved = interleaved});
    }
    softmax(engine, nullptr, x, x);
    cross_entropy_backward(engine, nullptr, x, with(at(4, {3, 1}), DType::fp32), x,
                           with(at(5, {3, 1}), DType::int32));
    CHECK_GE(stand_in::launches(), launches + 3);
  }
}

}  // namespace fusejit::test::named_ops
