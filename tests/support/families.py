"""Settings that make tiny models of many families use what is particular to them, by the path that each takes."""

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6}
FAST = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": {"sliding_window": 8},
    "gemma2": MIXED | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.5, "embedding_multiplier": 2.0},
    "phi3": {"sliding_window": 20},  # longer than the self-check's probe
    "gpt_neox": {},
    "mixtral": EXPERTS,
    "phimoe": EXPERTS,  # its router is a linear layer that returns a tuple
    "deepseek_v3": LATENT | {"num_key_value_heads": 4},  # keys and values of different sizes
    "gemma4_text": {  # layers that reuse the keys and values of others
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "sliding_window": 8,
        "layer_types": MIXED["layer_types"] * 2,
        "global_head_dim": 8,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 4,
    },
}
GENERAL = {
    "bloom": {},
    "mamba": {"state_size": 4, "intermediate_size": ...},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gpt_oss": MIXED | EXPERTS,  # attention sinks
    "llama4_text": EXPERTS | {"num_hidden_layers": 4, "intermediate_size_mlp": 48, "floor_scale": 16},
}
MODELS = FAST | GENERAL
