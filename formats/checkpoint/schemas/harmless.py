"""Keys that the trainers write, and that change nothing in what a draft computes."""

_BOOKKEEPING = """
    _attn_implementation _name_or_path _torchspec_version auto_map bos_token_id dtype eos_token_id
    mask_token model_type pad_token_id pard_token schema_version speculators_config
    speculators_version target_model_type target_text_model_type tie_word_embeddings torch_dtype
    transformers_version use_cache
"""
_TRAINING = """
    attention_dropout ce_loss_alpha conv_projection_init_std flex_attention_backend
    initial_context_length initializer_range l1_loss_alpha loss_decay_gamma max_anchors num_anchors
    stage_gradient_checkpointing target_logit_scale target_logit_softcap
"""
# What these say shows in the tensors, which are checked.
_OF_TENSORS = """
    confidence_head_bias has_lm_head has_own_lm_head num_aux_layers num_target_feature_layers
    v_head_dim
"""
# These serve only heads and backbones that are refused or absent, or only an engine's sampling.
_OF_OTHER_FAMILIES = """
    conv_group_size dspark_bonus_anchor dspark_draft_topk kv_lora_rank mla_use_output_gate
    pure_draft_prefix_len q_lora_rank qk_nope_head_dim qk_rope_head_dim selector_top_k
"""
_COPIED_FROM_THE_TARGET = """
    decoder_sparse_step hidden_size_per_layer_input mlp_bias mlp_only_layers moe_intermediate_size
    n_routed_experts norm_topk_prob num_experts num_experts_per_tok num_kv_shared_layers
    num_local_experts output_router_logits pretraining_tp router_aux_loss_coef sliding_window
    top_k_experts use_bidirectional_attention use_double_wide_mlp vision_config
    vocab_size_per_layer_input
"""

HARMLESS = frozenset((_BOOKKEEPING + _TRAINING + _OF_TENSORS + _OF_OTHER_FAMILIES).split())
# In a draft's own table, such a key would be someone's choice.
HARMLESS_AT_TOP_LEVEL = frozenset(_COPIED_FROM_THE_TARGET.split())
