"""What each key of TRL's `GRPOConfig` is called in a recipe. The nearest spelling would often train differently."""

from collections.abc import Collection

_UNDER_GRPO = """
    learning_rate lr_scheduler_type warmup_steps weight_decay adam_epsilon max_grad_norm temperature top_p top_k beta
    num_iterations epsilon delta epsilon_high importance_sampling_level scale_rewards loss_type
    mask_truncated_completions vllm_importance_sampling_correction vllm_importance_sampling_clip_max
"""
_COUNTERPARTS = {
    **{key: f"grpo.{key}" for key in _UNDER_GRPO.split()},
    **{
        key: f"{key}, at the top of the recipe"
        for key in ("seed", "report_to", "chat_template_kwargs", "reward_weights")
    },
    **dict.fromkeys(("output_dir", "resume_from_checkpoint", "run_name"), "--out (in Python, out=)"),
    **dict.fromkeys(
        ("per_device_train_batch_size", "gradient_accumulation_steps", "generation_batch_size"),
        "grpo.tasks_per_step, which is batch size x accumulation x devices / num_generations",
    ),
    **dict.fromkeys(("bf16", "fp16"), "compute.dtype"),
    **dict.fromkeys(("gradient_checkpointing", "activation_checkpointing"), "compute.gradient_checkpointing"),
    **dict.fromkeys(("eval_steps", "eval_strategy"), "eval.every"),
    **dict.fromkeys(("save_steps", "save_strategy"), "checkpoint.every"),
    **dict.fromkeys(("push_to_hub", "hub_model_id"), "drillyard export RUN --push REPO"),
    **dict.fromkeys(("use_vllm", "vllm_mode"), "vllm.mode"),
    **dict.fromkeys(("vllm_server_base_url", "vllm_server_host", "vllm_server_port"), "vllm.url"),
    "max_steps": "grpo.steps",
    "num_train_epochs": "grpo.epochs",
    "num_generations": "grpo.group_size",
    "max_completion_length": "grpo.max_turn_tokens for one turn, and grpo.max_episode_tokens with the prompt",
    "max_tool_calling_iterations": "grpo.max_turns, which counts every turn",
    "vllm_importance_sampling_cap": "grpo.vllm_importance_sampling_clip_max",
    "vllm_enable_sleep_mode": "vllm.sleep",
    "vllm_gpu_memory_utilization": "vllm.gpu_memory_utilization",
    "vllm_max_model_length": "grpo.max_episode_tokens",
    "save_total_limit": "checkpoint.keep",
    "load_best_model_at_end": "drillyard export RUN --best",
    "do_eval": "eval.episodes",
    "use_cpu": "compute.device",
    "fsdp": "compute.fsdp",
}
# A name that ends in `_` stands for all that begin with it.
_WITHOUT = """
    accelerator_config activation_checkpointing_kwargs adam_beta1 adam_beta2 auto_find_batch_size
    average_tokens_across_devices batch_eval_metrics bf16_full_eval cache_implementation cast_lm_head_to_fp32 data_seed
    dataloader_ ddp_ debug deepspeed disable_dropout disable_tqdm do_predict do_train ds3_gather_for_generation
    enable_jit_checkpoint entropy_ eval_accumulation_steps eval_delay eval_do_concat_batches eval_on_start
    eval_use_gather_object fp16_full_eval fsdp_config full_determinism generation_kwargs gradient_checkpointing_kwargs
    greater_is_better hub_ ignore_data_skip include_ label_names label_smoothing_factor length_column_name
    liger_kernel_config local_rank log_ logging_ lr_scheduler_kwargs metric_for_best_model min_p model_init_kwargs
    multi_objective_aggregation neftune_noise_alpha num_completions_to_print num_generations_eval
    off_policy_mask_threshold optim optim_ pad_to_multiple_of parallelism_config per_device_eval_batch_size
    prediction_loss_only project ref_model_ remove_unused_columns repetition_penalty
    restore_callback_states_from_checkpoint router_aux_loss_coef sapo_ save_on_each_node save_only_model shuffle_dataset
    skip_memory_metrics steps_per_generation sync_ref_model tf32 top_entropy_quantile torch_ trackio_
    train_sampling_strategy transformers_continuous_batching_config trust_remote_code use_adaptive_entropy
    use_bias_correction_kl use_cache use_liger_kernel use_transformers_ vespo_ vllm_group_port
    vllm_importance_sampling_clip_min vllm_importance_sampling_mode vllm_model_impl vllm_server_timeout
    vllm_structured_outputs_regex vllm_tensor_parallel_size
"""


def trl_advice(key: str, known: Collection[str]) -> str | None:
    """A sentence on `key`, if it is one of TRL's. `known` are the keys of the table in which it was found."""
    if counterpart := _COUNTERPARTS.get(key):
        here = counterpart.removeprefix("grpo.")
        return f"It is TRL's: use {here if here in known else counterpart}."
    if any(key == name or (name.endswith("_") and key.startswith(name)) for name in _WITHOUT.split()):
        return "It is TRL's, and Drillyard has none like it: remove it."
    return None
