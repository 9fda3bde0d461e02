// tests/python/test_model_configs.py checks each family against transformers.
#include "tests/helpers.hpp"

namespace fusejit::test {
namespace {

struct Models {
  std::string derived(std::string_view config, const ModelOptions& options = {}) const {
    return Manifest::from_model(scratch.write("model/config.json", config), options).to_json();
  }

  Scratch scratch;
};

std::string listed(const std::vector<std::string>& ops) {
  Manifest manifest;
  for (const std::string& op : ops) manifest.add_op(op);
  return manifest.to_json();
}

constexpr const char* llama = R"({"model_type": "llama", "hidden_size": 64, "rms_norm_eps": 1e-05,
                                  "intermediate_size": 256, "torch_dtype": "bfloat16"})";

}  // namespace

TEST_CASE_FIXTURE(Models, "a config gives its norm and its gate in the chosen type and shard") {
  CHECK_EQ(derived(llama),
           listed({"rms_norm hidden=64 dtype=bf16 eps=1e-5 round_before_weight=true",
                   "act_and_mul width=256 dtype=bf16"}));
  CHECK_EQ(derived(llama, {.dtype = DType::fp16, .tensor_parallel = 4, .training = true}),
           listed({"rms_norm hidden=64 dtype=fp16 eps=1e-5 round_before_weight=true",
                   "rms_norm_backward hidden=64 dtype=fp16 eps=1e-5 weight_grad=true,false",
                   "act_and_mul width=64 dtype=fp16", "act_and_mul_backward width=64 dtype=fp16"}));
}

TEST_CASE_FIXTURE(Models, "a config may be nested and may hold Python's Infinity") {
  CHECK_EQ(derived(formatted(R"({{"model_type": "llava", "text_config": {}}})", llama)),
           derived(llama));
  CHECK_HAS(derived(R"({"model_type": "mamba2", "dtype": "float16", "note": "\"NaN",
                        "time_step_limit": [-Infinity, Infinity], "state_size": null})"),
            R"("state_size": 128)");
}

TEST_CASE_FIXTURE(Models, "Gemma's gelu gives the gate in both forms") {
  CHECK_HAS(derived(R"({"model_type": "gemma", "dtype": "float16", "hidden_act": "gelu"})"),
            R"("gelu")", R"("gelu_tanh")");
  CHECK_FALSE(contains(
      derived(R"({"model_type": "gemma", "dtype": "float16", "hidden_act": "silu"})"), "gelu"));
}

TEST_CASE_FIXTURE(Models, "a config is read as Python reads it") {
  CHECK_HAS(derived(R"({"model_type": "llama", "dtype": "float16", "dtype": "bfloat16"})"), "bf16");
  const fs::path comma = scratch.write("config.json", "{\"limit\": Infinity,\n\"a\": 1,}");
  CHECK_ERROR(Manifest::from_file(comma), invalid_argument, "config.json:2", "a comma too many");
}

TEST_CASE_FIXTURE(Models, "a config's faults are named") {
  const auto with = [](const char* field) {
    return formatted(R"({{"model_type": "llama", "dtype": "bfloat16", {}}})", field);
  };
  CHECK_ERROR(derived(R"({"model_type": "gpt2"})"), invalid_argument, "'gpt2'", "gemma3,",
              "FUSEJIT_RECORD");
  CHECK_ERROR(derived(R"({"d_model": 768})"), invalid_argument, "model_type", "FUSEJIT_RECORD");
  CHECK_ERROR(derived(with(R"("hidden_size": "64 eps=1")")), invalid_argument, "hidden_size");
  CHECK_ERROR(derived(with(R"("hidden_size": 0)")), invalid_argument, "positive whole number");
  CHECK_ERROR(derived(llama, {.tensor_parallel = 3}), invalid_argument, "among 3 ranks");
  CHECK_ERROR(derived(llama, {.dtype = DType::int8}), invalid_argument, "int8");
  CHECK_HAS(stderr_of([&] { derived(with(R"("hidden_act": "mish")")); }), "no activation 'mish'");
  CHECK_HAS(stderr_of([&] { derived(R"({"model_type": "mamba", "conv_kernel": 9})"); }),
            "taken to be fp32", "a layer is left out");
}

TEST_CASE_FIXTURE(Models, "warm and pack take a model's folder or its config") {
  scratch.write("model/config.json", llama);
  const Result packed = run_cli(scratch, {"pack", "model", "--tp", "2", "--dtype", "fp16", "--arch",
                                          "90", "-o", "m.fjb", "--depfile", "m.d"});
  REQUIRE_EQ(packed.code, 0);
  CHECK_HAS(slurp(scratch / "m.d"), "model/config.json");
  const auto check = [&](const std::string& ranks) {
    return run_cli(scratch,
                   {"warm", "--check", "model/config.json", "m.fjb", "--tp", ranks, "--dtype",
                    "fp16", "--arch", "90"},
                   {{"FUSEJIT_CACHE_SIZE", "0"}})
        .code;
  };
  CHECK_EQ(check("2"), 0);
  CHECK_EQ(check("4"), 1);
  const Result unused = run_cli(scratch, {"warm", "m.fjb", "--training"});
  CHECK_EQ(unused.code, 2);
  CHECK_HAS(unused.err, "a model's config");
  CHECK_HAS(run_cli(scratch, {"warm", "typo/config.json", "--training"}).err, "typo/config.json");
}

}  // namespace fusejit::test
