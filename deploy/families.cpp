#include "deploy/families.hpp"

namespace fusejit {
namespace {

constexpr auto norm = "rms_norm hidden={hidden_size} eps={rms_norm_eps} round_before_weight=true";
constexpr auto head_norm = "rms_norm hidden={head_dim} eps={rms_norm_eps} round_before_weight=true";
constexpr auto gate = "act_and_mul width={mlp_shard} activation={hidden_act}";

constexpr auto gemma_norm = "rms_norm hidden={hidden_size} eps={rms_norm_eps} weight_offset=1";
constexpr auto gemma_head_norm = "rms_norm hidden={head_dim} eps={rms_norm_eps} weight_offset=1";
constexpr auto gemma_gate = "act_and_mul width={mlp_shard} activation={hidden_activation}";

constexpr auto mamba_norm =
    "rms_norm hidden={hidden_size} eps={layer_norm_epsilon} round_before_weight=true";
// The last norm gets the residual stream, which these models keep in fp32.
constexpr auto mamba_last_norm =
    "rms_norm hidden={hidden_size} eps={layer_norm_epsilon} round_before_weight=true dtype=fp32 "
    "weight_dtype={dtype}";
constexpr auto conv = "causal_conv1d width={conv_kernel} activation={hidden_act}";
constexpr auto conv_update = "causal_conv1d_update width={conv_kernel} activation={hidden_act}";
constexpr auto scan = "selective_scan state_size={state_size} delta_softplus=true";
constexpr auto scan_update = "selective_state_update state_size={state_size} dt_softplus=true";
constexpr auto jamba_small_norms =
    "rms_norm hidden={mamba_dt_rank},{mamba_d_state} eps={rms_norm_eps} round_before_weight=true";

Family like_llama(std::string_view model_type, std::string_view intermediate_size) {
  return {model_type,
          {{"hidden_size", "4096"},
           {"intermediate_size", intermediate_size},
           {"hidden_act", "silu"},
           {"rms_norm_eps", "1e-6"}},
          {norm, gate}};
}

Family like_gemma2(std::string_view model_type) {
  return {model_type,
          {{"hidden_size", "2304"},
           {"intermediate_size", "9216"},
           {"hidden_activation", "gelu_pytorch_tanh"},
           {"rms_norm_eps", "1e-6"}},
          {gemma_norm, gemma_gate}};
}

Family like_mamba(std::string_view model_type) {
  return {model_type,
          {{"hidden_size", "768"},
           {"state_size", "16"},
           {"conv_kernel", "4"},
           {"hidden_act", "silu"},
           {"layer_norm_epsilon", "1e-5"}},
          {mamba_norm, mamba_last_norm, conv, conv_update, scan, scan_update}};
}

Family extended(Family family, const Family& more) {
  family.defaults.insert(more.defaults.begin(), more.defaults.end());
  family.ops.insert(family.ops.end(), more.ops.begin(), more.ops.end());
  return family;
}

}  // namespace

// transformers does not shard the last three, so they need their whole gates at any --tp.
std::span<const Family> all_families() {
  static const std::vector<Family> families{
      like_llama("llama", "11008"),
      like_llama("mistral", "14336"),
      like_llama("qwen2", "22016"),
      extended(like_llama("qwen3", "22016"), {"", {{"head_dim", "128"}}, {head_norm}}),
      {"gemma",
       {{"hidden_size", "3072"},
        {"intermediate_size", "24576"},
        {"hidden_act", "gelu_pytorch_tanh"},
        {"rms_norm_eps", "1e-6"}},
       {gemma_norm, gate, "act_and_mul width={mlp_shard} activation={gemma_act}"}},
      like_gemma2("gemma2"),
      extended(like_gemma2("gemma3_text"), {"", {{"head_dim", "256"}}, {gemma_head_norm}}),
      like_mamba("mamba"),
      extended(
          like_mamba("falcon_mamba"),
          {"",
           {{"time_step_rank", "auto"}, {"mixer_rms_eps", "1e-6"}},
           {"rms_norm hidden={time_step_rank},{state_size} eps={mixer_rms_eps} weight=false"}}),
      {"mamba2",
       {{"hidden_size", "4096"},
        {"expand", "2"},
        {"state_size", "128"},
        {"conv_kernel", "4"},
        {"hidden_act", "silu"},
        {"layer_norm_epsilon", "1e-5"}},
       {mamba_norm, mamba_last_norm, conv, conv_update,
        "selective_scan state_size={state_size} dtype=fp32 z=false",
        "selective_state_update state_size={state_size} z=false dt_softplus=true",
        "act_and_mul width={inner_size},{inner_shard} dtype=fp32",
        "rms_norm hidden={inner_size} eps={layer_norm_epsilon} dtype=fp32 weight_dtype={dtype}"}},
      extended(like_llama("jamba", "14336"),
               {"",
                {{"mamba_d_state", "16"}, {"mamba_d_conv", "4"}, {"mamba_dt_rank", "auto"}},
                {"act_and_mul width={intermediate_size} activation={hidden_act}", jamba_small_norms,
                 "causal_conv1d width={mamba_d_conv} activation={hidden_act}",
                 "causal_conv1d_update width={mamba_d_conv} activation={hidden_act}",
                 "selective_scan state_size={mamba_d_state} delta_softplus=true",
                 "selective_state_update state_size={mamba_d_state} dt_softplus=true"}}),
      {"lfm2",
       {{"hidden_size", "2560"},
        {"num_attention_heads", "32"},
        {"intermediate_size", "12288"},
        {"block_auto_adjust_ff_dim", "true"},
        {"block_ffn_dim_multiplier", "1"},
        {"block_multiple_of", "256"},
        {"conv_L_cache", "3"},
        {"norm_eps", "1e-5"}},
       {"rms_norm hidden={hidden_size},{head_size} eps={norm_eps} round_before_weight=true",
        "act_and_mul width={adjusted_mlp_size},{adjusted_mlp_shard}",
        "causal_conv1d width={conv_L_cache}", "causal_conv1d_update width={conv_L_cache}"}},
  };
  return families;
}

const Family& gemma3_vision() {
  static const Family family{
      "siglip_vision_model",
      {{"hidden_size", "768"}, {"layer_norm_eps", "1e-6"}},
      {"rms_norm hidden={hidden_size} eps={layer_norm_eps} weight_offset=1"}};
  return family;
}

}  // namespace fusejit
