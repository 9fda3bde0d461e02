// tests/models/test_model_configs.py checks each family against transformers.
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
  CHECK_EQ(
      derived(llama),
      listed({"patched_rms_norm hidden=64 dtype=bf16 eps=1e-5", "patched_gate width=256 dtype=bf16",
              "patched_rope head_dim=2 dtype=bf16", "cross_entropy classes=32000 dtype=bf16"}));
  CHECK_EQ(derived(llama, {.dtype = DType::fp16, .tensor_parallel = 4, .training = true}),
           listed({"patched_rms_norm hidden=64 dtype=fp16 eps=1e-5 training=false,true",
                   "patched_gate width=64 dtype=fp16 training=false,true",
                   "patched_rope head_dim=2 dtype=fp16 training=false,true",
                   "cross_entropy classes=32000 dtype=fp16",
                   "cross_entropy_backward classes=32000 dtype=fp16"}));
}

TEST_CASE_FIXTURE(Models, "a config may be nested and may hold Python's Infinity") {
  const std::string llava = formatted(R"({{"model_type": "llava", "text_config": {}}})", llama);
  CHECK_HAS(stderr_of([&] { CHECK_EQ(derived(llava), derived(llama)); }), "only the text model's");
  CHECK_HAS(derived(R"({"model_type": "mamba2", "dtype": "float16", "note": "\"NaN",
                        "time_step_limit": [-Infinity, Infinity], "unused": NaN})"),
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
  CHECK_ERROR(derived(with(R"("hidden_act": "mish")")), invalid_argument, "'mish'", "Python");
  CHECK_HAS(stderr_of([&] { derived(R"({"model_type": "mamba", "conv_kernel": 9})"); }),
            "taken to be fp32", "a layer is left out");
}

TEST_CASE_FIXTURE(Models, "an unusable field is refused by its name and value") {
  const std::vector<std::pair<std::string, std::string>> fields{
      {"llama", "hidden_size"},
      {"llama", "rms_norm_eps"},
      {"llama", "hidden_act"},
      {"qwen3", "head_dim"},
      {"gemma2", "hidden_activation"},
      {"falcon_mamba", "time_step_rank"},
      {"mamba2", "expand"},
      {"lfm2", "block_ff_dim"},
      {"lfm2", "block_auto_adjust_ff_dim"}};
  for (const auto& [family, field] : fields) {
    for (const char* value : {"null", "NaN", "Infinity", "-Infinity", "-1"}) {
      const std::string config = formatted(
          "{{\"model_type\": \"{}\", \"dtype\": \"float16\",\n\"{}\": {}}}", family, field, value);
      CHECK_ERROR(derived(config), invalid_argument, "config.json:2",
                  formatted("{}: {} is not", field, value));
    }
  }
}

TEST_CASE_FIXTURE(Models, "a nested config, a type or a factor that is unusable is refused") {
  const auto with = [&](const char* family, const char* field) {
    return derived(formatted(R"({{"model_type": "{}", "dtype": "float16", {}}})", family, field));
  };
  CHECK_ERROR(with("llama", R"("hidden_size": 64.5)"), invalid_argument, "64.5 is not");
  CHECK_ERROR(with("llama", R"("hidden_size": true)"), invalid_argument, "true is not");
  CHECK_ERROR(with("llama", R"("hidden_size": [64])"), invalid_argument, "this array is not");
  CHECK_ERROR(with("llama", R"("hidden_size": {"__float__": "NaN"})"), invalid_argument, "NaN is");
  CHECK_ERROR(with("llama", R"("dtype": NaN)"), invalid_argument, "dtype: NaN is not");
  CHECK_ERROR(with("llama", R"("quantization_config": "awq")"), invalid_argument, "an object");
  CHECK_ERROR(with("gemma3", R"("text_config": NaN)"), invalid_argument, "text_config: NaN");
  CHECK_ERROR(with("gemma3", R"("vision_config": [])"), invalid_argument, "an object");
  CHECK_ERROR(with("gemma3", R"("vision_config": {"hidden_size": null})"), invalid_argument,
              "vision_config.hidden_size: null");
  CHECK_ERROR(with("mamba2", R"("expand": 0)"), invalid_argument, "expand: 0 is not");
  CHECK_ERROR(with("lfm2", R"("hidden_size": 16)"), invalid_argument, "32 attention heads");
  CHECK_ERROR(with("lfm2", R"("block_auto_adjust_ff_dim": "false")"), invalid_argument,
              "true or false");
}

TEST_CASE_FIXTURE(Models, "null keeps the meaning that transformers gives it") {
  CHECK_EQ(derived(R"({"model_type": "gemma3", "dtype": null, "torch_dtype": "float16",
                       "text_config": null, "vision_config": null, "quantization_config": null})"),
           derived(R"({"model_type": "gemma3", "dtype": "float16"})"));
  for (const char* family : {"llama", "mistral", "lfm2"}) {
    const std::string start = formatted(R"({{"model_type": "{}", "dtype": "float16")", family);
    CHECK_EQ(derived(start + R"(, "head_dim": null})"), derived(start + "}"));
  }
  CHECK_HAS(derived(R"({"model_type": "lfm2", "dtype": "float16", "intermediate_size": 1000,
                        "block_ffn_dim_multiplier": null})"),
            R"("width": 666)");
}

TEST_CASE_FIXTURE(Models, "a quantized model gets the type that it runs in") {
  const auto in = [&](DType dtype) { return derived(R"({"model_type": "llama"})", {dtype}); };
  const std::string awq = R"("quantization_config": {"quant_method": "awq"})";
  const std::string saved = R"({"model_type": "llama", "dtype": "bfloat16", )" + awq + "}";
  CHECK_EQ(derived(saved), in(DType::fp16));
  CHECK_EQ(derived(R"({"model_type": "llama", )" + awq + "}"), in(DType::fp16));
  CHECK_EQ(derived(R"({"model_type": "llava", "text_config": )" + saved + "}"), in(DType::fp16));
  CHECK_EQ(derived(R"({"model_type": "llava", "quantization_config": {"quant_method": "gptq"},
                       "text_config": )" +
                   saved + "}"),
           in(DType::bf16));
  CHECK_EQ(derived(saved, {DType::fp32}), in(DType::fp32));
  CHECK_HAS(derived(saved, {DType::bf16}), "fp16", "bf16");
  const auto with_method = [&](const std::string& method) {
    return derived(R"({"model_type": "llama", "dtype": "bfloat16", "quantization_config": )"
                   R"({"quant_method": )" +
                   method + "}}");
  };
  CHECK_HAS(with_method(R"("AWQ")"), "fp16", "bf16");
  CHECK_EQ(with_method(R"("awq", "load_in_4bit": true)"), in(DType::bf16));
  CHECK_ERROR(with_method("null"), invalid_argument, "quant_method: null is not a name");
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
