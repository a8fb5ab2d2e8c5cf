"""Keys that the trainers write, and that change nothing in what a draft computes."""

_BOOKKEEPING = """
    _attn_implementation _name_or_path _torchspec_version algorithm auto_map bos_token_id dtype
    eos_token_id has_own_lm_head lilicorr_enabled mask_token model_type pad_token_id schema_version
    speculators_config speculators_version target_model_type target_text_model_type
    tie_word_embeddings torch_dtype transformers_version use_cache
"""
_TRAINING = """
    attention_dropout ce_loss_alpha conv_projection_init_std flex_attention_backend
    initial_context_length initializer_range l1_loss_alpha loss_decay_gamma max_anchors num_anchors
    stage_gradient_checkpointing target_logit_scale target_logit_softcap
"""
# These serve only heads and backbones that are refused, or show in a tensor's shape.
_OF_OTHER_FAMILIES = """
    confidence_head_bias dspark_draft_topk kv_lora_rank mla_use_output_gate pure_draft_prefix_len
    q_lora_rank qk_nope_head_dim qk_rope_head_dim shift_label v_head_dim
"""
_COPIED_FROM_THE_TARGET = """
    decoder_sparse_step hidden_size_per_layer_input mlp_bias mlp_only_layers moe_intermediate_size
    n_routed_experts norm_topk_prob num_experts num_experts_per_tok num_kv_shared_layers
    num_local_experts output_router_logits pretraining_tp router_aux_loss_coef
    top_k_experts use_bidirectional_attention use_double_wide_mlp vocab_size_per_layer_input
"""
# A window's size is read only where something turns the window on.
_SWITCHED_OFF = "sliding_window swa_window_size conv_group_size selector_top_k dspark_bonus_anchor"

HARMLESS = frozenset(
    (
        _BOOKKEEPING + _TRAINING + _OF_OTHER_FAMILIES + _COPIED_FROM_THE_TARGET + _SWITCHED_OFF
    ).split()
)
