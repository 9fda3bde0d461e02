"""A small config for any of transformers' causal language models, by the usual names of sizes."""

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# These need more than sizes: other packages, other inputs, or fields that have no default.
_UNBUILT = """blt cohere_compass_text dbrx dots3_note dots3_note_text gemma3n gemma4_assistant
    gemma4_unified_assistant git kolibri1_1 musicgen musicgen_melody reformer""".split()
ALL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - _UNBUILT)

_SIZES = {
    96: "vocab_size vocab_size_per_layer_input",
    64: """hidden_size d_model n_embd n_embed emb_dim embedding_size word_embed_proj_dim lru_width
        attention_hidden_size embedding_dim d_embed input_embedding_size output_embedding_size""",
    136: """intermediate_size ffn_dim n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim
        ffn_hidden_size intermediate_size_mlp mlp_intermediate_size shared_intermediate_size
        dense_intermediate_size""",
    40: """moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size""",
    32: "kv_lora_rank q_lora_rank o_lora_rank",
    16: """head_dim v_head_dim kv_channels mamba_d_head mamba_head_dim mamba_d_state state_size
        ssm_state_size linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input
        global_head_dim index_head_dim d_head swa_head_dim linear_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads chunk_size
        mamba_chunk_size""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads
        encoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts
        moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads zero_expert_num
        num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers""",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts",
    1: "n_group topk_group first_k_dense_replace n_groups",
    0: "pad_token_id bos_token_id eos_token_id decoder_start_token_id",
}
_BY_NAME = {name: size for size, names in _SIZES.items() for name in names.split()}

_CHANGES = {
    "axk1 deepseek_v3 youtu longcat_flash": {"head_dim": 8},
    "cpmant": {"init_std": 0.02},  # At its default of 1, gradients magnify fp32's roundings.
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glm5_next_text": {"qk_rope_head_dim": 0, "linear_num_heads": 4},
    "glm5_next_vision": {"depth": 1, "out_hidden_size": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "hunyuan_v1_dense hunyuan_v1_moe ministral": {"head_dim": 16},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "kimi_linear": {
        "num_experts_per_token": 2,
        "layer_types": ["linear_attention", "full_attention"] * 2,
    },
    "lfm2 lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config):
    fields = config.to_dict()
    small = {name: _BY_NAME[name] for name in fields.keys() & _BY_NAME if type(fields[name]) is int}
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), transformers.PreTrainedConfig):
            small[name] = _shrunk(inner) | {"model_type": inner.model_type}
    for families, changes in _CHANGES.items():
        small |= changes if config.model_type in families.split() else {}
    return small


def small_config(family):
    kind = transformers.CONFIG_MAPPING[family]
    return kind(**_shrunk(kind()))
