commands:
  compare:
    defaults:
      --grad-norm-tolerance: '0.05'
      --tolerance: '0.01'
    required:
    - '#1'
    - '#2'
    takes:
    - '#1 text'
    - '#2 text'
    - -h
    - --help
    - --tolerance 0
    - --tolerance 0.5
    - --tolerance 2
    - --grad-norm-tolerance 0
    - --grad-norm-tolerance 0.5
    - --grad-norm-tolerance 2
    - --plot text
  convert:
    defaults: {}
    required:
    - '#1'
    - '#2'
    takes:
    - '#1 text'
    - '#2 text'
    - -h
    - --help
    - --merge
    - --overwrite
    - --tokenizer-name-or-path text
    - --trust-remote-code
  demo:
    defaults:
      --steps: '300'
    required: []
    takes:
    - -h
    - --help
    - --steps 1
    - --steps 2
    - --text text
    - --json
  doctor:
    defaults: {}
    required: []
    takes:
    - -h
    - --help
    - --json
  emulate:
    defaults:
      --memory: '''64GiB'''
    required:
    - '#1'
    takes:
    - '#1 text'
    - '#1 two words'
    - -h
    - --help
    - --memory 4MiB
    - --memory 500MB
    - --memory 1.5GiB
    - --memory 64GB
    - --memory 1TiB
    - --report
    - --memory-error 0:1
    - --memory-error 1:200
  generate:
    defaults:
      --pipeline-model-parallel-size: '1'
      --tensor-model-parallel-size: '1'
    required:
    - '#1'
    - --prompt
    takes:
    - '#1 text'
    - -h
    - --help
    - --prompt text
    - --chat
    - --do-sample
    - --max-new-tokens 1
    - --max-new-tokens 2
    - --num-beams 1
    - --num-beams 2
    - --temperature 1
    - --temperature 2
    - --temperature 0.5
    - --top-k 1
    - --top-k 2
    - --top-p 1
    - --top-p 2
    - --top-p 0.5
    - --seed 1
    - --seed 2
    - --dtype float32
    - --dtype bfloat16
    - --dtype float16
    - --tensor-model-parallel-size 1
    - --tensor-model-parallel-size 2
    - --pipeline-model-parallel-size 1
    - --pipeline-model-parallel-size 2
    - --tokenizer-name-or-path text
    - --trust-remote-code
  patches:
    defaults: {}
    required: []
    takes:
    - -h
    - --help
    - --json
  plan:
    defaults:
      --top: '5'
    required:
    - '#1'
    - --devices
    - --memory
    - --global-batch-size
    takes:
    - '#1 text'
    - -h
    - --help
    - --devices 1
    - --devices 2
    - --memory 4MiB
    - --memory 500MB
    - --memory 1.5GiB
    - --memory 64GB
    - --memory 1TiB
    - --global-batch-size 1
    - --global-batch-size 2
    - --devices-per-node 1
    - --devices-per-node 2
    - --intra-node-bandwidth 1
    - --intra-node-bandwidth 2
    - --intra-node-bandwidth 0.5
    - --inter-node-bandwidth 1
    - --inter-node-bandwidth 2
    - --inter-node-bandwidth 0.5
    - --top 1
    - --top 2
    - --json
    - --plot text
    - --exactly
    - --tensor-model-parallel-size 1
    - --tensor-model-parallel-size 2
    - --pipeline-model-parallel-size 1
    - --pipeline-model-parallel-size 2
    - --expert-model-parallel-size 1
    - --expert-model-parallel-size 2
    - --micro-batch-size 1
    - --micro-batch-size 2
    - --expert-tensor-parallel-size 1
    - --expert-tensor-parallel-size 2
    - --sequence-parallel
    - --no-sequence-parallel
    - --use-distributed-optimizer
    - --no-use-distributed-optimizer
    - --num-layer-list 1,3
    - --num-layers-per-virtual-pipeline-stage 1
    - --num-layers-per-virtual-pipeline-stage 2
    - --recompute-granularity full
    - --recompute-method uniform
    - --recompute-method block
    - --recompute-num-layers 0
    - --recompute-num-layers 1
  preprocess:
    defaults:
      --workers: '1'
    required:
    - --input
    - --output-prefix
    - --tokenizer-name-or-path
    takes:
    - -h
    - --help
    - --input text
    - --input two words
    - --output-prefix text
    - --tokenizer-name-or-path text
    - --json-keys text
    - --json-keys two words
    - --append-eod
    - --workers 1
    - --workers 2
    - --is-instruction-dataset
    - --chat-template text
    - --trust-remote-code
    - --tokenizer-kwargs add_bos_token True
    - --tokenizer-kwargs add_bos_token True pad_token <pad>
    - --tokenizer-not-use-fast
    - --no-tokenizer-not-use-fast
  profile:
    defaults:
      --prof-mbs-list: '[1, 2, 4, 8]'
      --prof-model-name: '''model'''
      --prof-model-size: '''all'''
      --prof-repeat-times: '[50]'
      --prof-warmup-times: '20'
    required:
    - --prof-path
    takes:
    - -h
    - --help
    - --prof-path text
    - --prof-model-name text
    - --prof-model-size text
    - --prof-warmup-times 0
    - --prof-warmup-times 1
    - --prof-repeat-times 1
    - --prof-repeat-times 5 3
    - --prof-mbs-list 1
    - --prof-mbs-list 1 2 4
    - --prof-mbs-limit 1
    - --prof-mbs-limit 2
file_keys:
  --fsdp2-config-path:
  - ''
  - 'sharding_size: auto'
  - 'sharding_size: 1'
  - 'sharding_size: 2'
  - 'ignored_modules: [decoder.layers.0]'
  - 'recompute_modules: [decoder.layers.0]'
  - 'sub_modules_to_wrap: [''decoder.layers.{*}'', torch.nn.Linear]'
  - 'use_reentrant: false'
  - 'reshard_after_forward: true'
  - 'reshard_after_forward: false'
  - 'reshard_after_forward: 2'
  - 'param_dtype: fp16'
  - 'param_dtype: bf16'
  - 'param_dtype: fp32'
  - 'reduce_dtype: fp16'
  - 'reduce_dtype: bf16'
  - 'reduce_dtype: fp32'
  - 'output_dtype: fp16'
  - 'output_dtype: bf16'
  - 'output_dtype: fp32'
  - 'cast_forward_inputs: true'
  - 'cast_forward_inputs: false'
  - 'offload_to_cpu: true'
  - 'offload_to_cpu: false'
  - 'pin_memory: true'
  - 'pin_memory: false'
  - 'num_to_forward_prefetch: 0'
  - 'num_to_forward_prefetch: 2'
  - 'num_to_backward_prefetch: 0'
  - 'num_to_backward_prefetch: 2'
  --patch-config:
  - 'patch: {}'
  - 'model_id: gpt'
  - 'predictor: {}'
  - 'ae: {}'
  - 'text_encoder: {}'
  - 'image_encoder: {}'
  - 'text_decoder: {}'
  - 'patch: {bridge_patch: false, muon_optimizer: false}'
  - '{patch: {ae_float32: true}, ae: {dtype: bf16}}'
  - '{patch: {infer_fa: true}, generation_config: {kv_cache: true}}'
  - 'image_encoder: {tp: 1, cp: 2, pp: 1}'
json_output:
  demo:
    backend: str
    emulated: bool
    first_loss: number
    held_out_loss: number
    last_loss: number
    tokens_per_second: number
  doctor:
    backend: str
    checks:
      each:
        detail: str
        name: str
        remedy: str
        status: str
    emulated: bool
    ok: bool
    version: number
  patches:
    each:
      action: str
      reason: str
      status: str
      target: str
  plan:
    each:
      basis: object
      flags: str
      layers:
        each: number
      layout:
        chunks: number
        distributed_optimizer: bool
        dp: number
        ep: number
        has_experts: bool
        micro_batch: number
        micro_batches: number
        pp: number
        recomputed: number
        sp: bool
        tp: number
      memory_bytes:
        each: number
      step_seconds: number
options:
  adaptive_clip_grad_norm:
    as a keyword:
    - '0.5'
    - 'True'
    - 'False'
    - '0.5'
    - '{}'
    - '{''clip_grad_ema_decay'': 0.9}'
    - '''0.5'''
    - '''0'''
    - None
    in a file:
    - '0.5'
    - 'True'
    - 'False'
    - '0.5'
    - '{}'
    - '{''clip_grad_ema_decay'': 0.9}'
    - '''0.5'''
    - '''0'''
    - None
    in args: None
    in the config: None
  add_dense_bias:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
    in the config: 'False'
  add_rmsnorm_offset:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
    in the config: 'False'
  ae_float32:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
    in the config: 'False'
  clip_grad_async:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
    in the config: 'False'
  context_parallel_algo:
    as a keyword:
    - '''ulysses_cp_algo'''
    - '''megatron_cp_algo'''
    - '''kvallgather_cp_algo'''
    - '''hybrid_cp_algo'''
    - None
    in a file:
    - '''ulysses_cp_algo'''
    - '''megatron_cp_algo'''
    - '''kvallgather_cp_algo'''
    - '''hybrid_cp_algo'''
    - None
    in args: None
    in the config: None
  disable_ops:
    as a keyword:
    - '[]'
    - '[''swiglu'', ''rotary'']'
    - '''attention'''
    - '''decoding'''
    - '''rms_norm'''
    - '''layer_norm'''
    - '''swiglu'''
    - '''gelu'''
    - '''rotary'''
    - '''softmax'''
    - '''adamw'''
    - '''grouped_matmul'''
    - '''permutation'''
    - '''mc2'''
    - '''npu_fusion_attention'''
    - '''npu_rms_norm'''
    - '''npu_rotary_mul'''
    - '''npu_swiglu'''
    - '''swiglu,rotary'''
    - None
    in a file:
    - '[]'
    - '[''swiglu'', ''rotary'']'
    - '''attention'''
    - '''decoding'''
    - '''rms_norm'''
    - '''layer_norm'''
    - '''swiglu'''
    - '''gelu'''
    - '''rotary'''
    - '''softmax'''
    - '''adamw'''
    - '''grouped_matmul'''
    - '''permutation'''
    - '''mc2'''
    - '''npu_fusion_attention'''
    - '''npu_rms_norm'''
    - '''npu_rotary_mul'''
    - '''npu_swiglu'''
    - '''swiglu,rotary'''
    - None
    in args: None
    in the config: None
  embed_layernorm:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
    in the config: 'False'
  embedding_multiplier_scale:
    as a keyword:
    - '1'
    - '0.5'
    - None
    in a file:
    - '1'
    - '0.5'
    - None
    in args: None
    in the config: None
  enable_high_availability:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
  enable_optimizer_state_local_copy:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
  enable_token_rearrange_opt:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
  expert_interval:
    as a keyword:
    - '1'
    - '2'
    - None
    in a file:
    - '1'
    - '2'
    - None
    in args: None
    in the config: None
  fill_neg_inf:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
  fsdp2_config_path:
    as a keyword:
    - '''text'''
    - '''fsdp2.yaml'''
    - None
    in a file:
    - '''text'''
    - '''fsdp2.yaml'''
    - None
    in args: None
    in the config: None
  geglu:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
    in the config: 'False'
  gelu_tanh:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
    in the config: 'False'
  get_dist_model_load_from_pt:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
  hetero_parallel:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
    in the config: 'False'
  hetero_parallel_cp:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
    in the config: 'False'
  infer_fa:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'True'
    in the config: 'True'
  input_embeds_norm:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
    in the config: 'False'
  input_jitter:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'True'
    in the config: 'True'
  is_instruction_dataset:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
  lora_alpha:
    as a keyword:
    - '1'
    - '0.5'
    in a file:
    - '1'
    - '0.5'
    in args: '32.0'
    in the config: '32.0'
  lora_load:
    as a keyword:
    - '''text'''
    - None
    in a file:
    - '''text'''
    - None
    in args: None
  lora_modules_to_save:
    as a keyword:
    - None
    in a file:
    - None
    in args: None
  lora_r:
    as a keyword:
    - '1'
    - '2'
    in a file:
    - '1'
    - '2'
    in args: '16'
    in the config: '16'
  lora_register_forward_hook:
    as a keyword:
    - '[''word_embeddings'']'
    - None
    in a file:
    - '[''word_embeddings'']'
    - None
    in args: None
  lora_target_modules:
    as a keyword:
    - '[''linear_qkv'', ''dense'']'
    - '''linear_qkv'''
    - '''linear_fc1,linear_fc2'''
    - None
    in a file:
    - '[''linear_qkv'', ''dense'']'
    - '''linear_qkv'''
    - '''linear_fc1,linear_fc2'''
    - None
    in args: None
    in the config: None
  module_layouts:
    as a keyword:
    - '{''image_encoder'': {''tp'': 1, ''cp'': 2}}'
    - '''{"image_encoder":{"tp":1,"cp":2,"pp":1}}'''
    - None
    in a file:
    - '{''image_encoder'': {''tp'': 1, ''cp'': 2}}'
    - '''{"image_encoder":{"tp":1,"cp":2,"pp":1}}'''
    - None
    in args: None
    in the config: None
  moe_permutation_async_comm:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
    in the config: 'False'
  moe_train_capacity_factor:
    as a keyword:
    - '1'
    - '0.5'
    - None
    in a file:
    - '1'
    - '0.5'
    - None
    in args: None
    in the config: None
  next_tockens:
    as a keyword:
    - '1'
    - '2'
    - '''0'''
    - '''1'''
    - None
    in a file:
    - '1'
    - '2'
    - '''0'''
    - '''1'''
    - None
    in args: None
  no_shared_storage:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
  noisy_gate_policy:
    as a keyword:
    - '''RSample'''
    - None
    in a file:
    - '''RSample'''
    - None
    in args: None
    in the config: None
  num_layer_list:
    as a keyword:
    - '[1, 3]'
    - '''1,3'''
    - None
    in a file:
    - '[1, 3]'
    - '''1,3'''
    - None
    in args: None
    in the config: None
  optimization_level:
    as a keyword:
    - '0'
    - '1'
    - '2'
    in a file:
    - '0'
    - '1'
    - '2'
    in args: '2'
    in the config: '2'
  output_multiplier_scale:
    as a keyword:
    - '1'
    - '0.5'
    - None
    in a file:
    - '1'
    - '0.5'
    - None
    in args: None
    in the config: None
  peak_tflops:
    as a keyword:
    - '1'
    - '0.5'
    - None
    in a file:
    - '1'
    - '0.5'
    - None
    in args: None
  post_norm:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
    in the config: 'False'
  pre_tockens:
    as a keyword:
    - '1'
    - '2'
    - '''65536'''
    - None
    in a file:
    - '1'
    - '2'
    - '''65536'''
    - None
    in args: None
  profile_level:
    as a keyword:
    - '''level0'''
    - '''level1'''
    - '''level2'''
    in a file:
    - '''level0'''
    - '''level1'''
    - '''level2'''
    in args: '''level0'''
  profile_record_shapes:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
  profile_save_path:
    as a keyword:
    - '''text'''
    in a file:
    - '''text'''
    in args: '''./profile_dir'''
  profile_with_cpu:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
  profile_with_memory:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
  profile_with_stack:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
  scale_grad:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'True'
    in the config: 'True'
  shape_order:
    as a keyword:
    - '''SBH'''
    - '''BSH'''
    - '''BSND'''
    - '''BNSD'''
    in a file:
    - '''SBH'''
    - '''BSH'''
    - '''BSND'''
    - '''BNSD'''
    in args: '''SBH'''
  skip_bias_add:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'True'
    in the config: 'True'
  sliding_window:
    as a keyword:
    - '1'
    - '2'
    - '''0'''
    - '''8'''
    - None
    in a file:
    - '1'
    - '2'
    - '''0'''
    - '''8'''
    - None
    in args: None
    in the config: None
  square_alibi_mask:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
  tokenizer_kwargs:
    as a keyword:
    - '[''add_bos_token'', ''True'']'
    - None
    in a file:
    - '[''add_bos_token'', ''True'']'
    - None
    in args: None
  tokenizer_name_or_path:
    as a keyword:
    - '''text'''
    - None
    in a file:
    - '''text'''
    - None
    in args: None
  tokenizer_not_use_fast:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
  tokenizer_padding_side:
    as a keyword:
    - '''right'''
    - '''left'''
    in a file:
    - '''right'''
    - '''left'''
    in args: '''right'''
  use_deter_comp:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
    in the config: 'False'
  use_fsdp1:
    as a keyword:
    - 'True'
    - 'False'
    - '{}'
    - '{''sharding_strategy'': ''hybrid'', ''forward_prefetch'': True}'
    - '''sharding_strategy=fsdp'''
    - '''sharding_strategy=sdp'''
    - '''sharding_strategy=no'''
    - '''sharding_strategy=hybrid'''
    - '''sharding_strategy=hybrid_zero2'''
    - '''param_dtype=bf16'''
    - '''param_dtype=fp16'''
    - '''param_dtype=fp32'''
    - '''param_dtype=tf32'''
    - '''reduce_dtype=fp32'''
    - '''reduce_dtype=bf16'''
    - '''reduce_dtype=fp16'''
    - '''forward_prefetch=false'''
    - '''forward_prefetch=true'''
    - '''backward_prefetch=backward_pre'''
    - '''backward_prefetch=backward_post'''
    - None
    in a file:
    - 'True'
    - 'False'
    - '{}'
    - '{''sharding_strategy'': ''hybrid'', ''forward_prefetch'': True}'
    - '''sharding_strategy=fsdp'''
    - '''sharding_strategy=sdp'''
    - '''sharding_strategy=no'''
    - '''sharding_strategy=hybrid'''
    - '''sharding_strategy=hybrid_zero2'''
    - '''param_dtype=bf16'''
    - '''param_dtype=fp16'''
    - '''param_dtype=fp32'''
    - '''param_dtype=tf32'''
    - '''reduce_dtype=fp32'''
    - '''reduce_dtype=bf16'''
    - '''reduce_dtype=fp16'''
    - '''forward_prefetch=false'''
    - '''forward_prefetch=true'''
    - '''backward_prefetch=backward_pre'''
    - '''backward_prefetch=backward_post'''
    - None
    in args: None
    in the config: None
  use_fused_cross_entropy:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'True'
    in the config: 'True'
  use_fused_rmsnorm:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'True'
    in the config: 'True'
  use_fused_rotary_pos_emb:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'True'
    in the config: 'True'
  use_fused_swiglu:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'True'
    in the config: 'True'
  use_mc2:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
    in the config: 'False'
  use_partial_rope:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
  valid_vocab_size:
    as a keyword:
    - '1'
    - '2'
    - '''255'''
    - None
    in a file:
    - '1'
    - '2'
    - '''255'''
    - None
    in args: None
    in the config: None
  variable_seq_lengths:
    as a keyword:
    - 'True'
    - 'False'
    in a file:
    - 'True'
    - 'False'
    in args: 'False'
    in the config: 'False'
python_names:
  Adaptation:
    attributes:
    - backend
    - emulated
    - megatron_path
    - megatron_version
    - patches
    - report
    - undo
    report:
      defaults: {}
      required: []
      takes: []
    undo:
      defaults: {}
      required: []
      takes: []
  Adaptation.patches:
  - target
  - status
  - reason
  DistributedDataParallel.start_param_sync:
  - dense
  - moe
  MegatronNpuError:
  - MegatronNpuError
  - Exception
  - BaseException
  - object
  auto.adaptation: true
  exec_adaptation:
    defaults:
      backend: None
      config: None
    required: []
    takes:
    - backend=
    - config=
    - '**'
  generation's **settings:
    defaults:
      do_sample: 'False'
      eos_token_ids: ()
      max_new_tokens: '128'
      num_beams: '1'
      seed: None
      temperature: '1.0'
      top_k: '50'
      top_p: '1.0'
    required: []
    takes:
    - max_new_tokens=
    - eos_token_ids=
    - do_sample=
    - temperature=
    - top_k=
    - top_p=
    - seed=
    - num_beams=
  generation.Generator:
    __init__:
      defaults: {}
      required:
      - model
      - tokenizer
      - eos_token_ids
      takes:
      - model at 0
      - model=
      - tokenizer at 1
      - tokenizer=
      - eos_token_ids at 2
      - eos_token_ids=
    from_pretrained:
      defaults:
        dtype: None
        pipeline_model_parallel_size: '1'
        tensor_model_parallel_size: '1'
        tokenizer_name_or_path: None
        trust_remote_code: 'False'
      required:
      - checkpoint
      takes:
      - checkpoint at 0
      - checkpoint=
      - tensor_model_parallel_size=
      - pipeline_model_parallel_size=
      - dtype=
      - tokenizer_name_or_path=
      - trust_remote_code=
    generate:
      defaults:
        chat: 'False'
      required:
      - prompt
      takes:
      - prompt at 1
      - prompt=
      - chat=
      - '**'
    stream:
      defaults:
        chat: 'False'
      required:
      - prompt
      takes:
      - prompt at 1
      - prompt=
      - chat=
      - '**'
  generation.generate:
    defaults: {}
    required:
    - model
    - prompt
    takes:
    - model at 0
    - model=
    - prompt at 1
    - prompt=
    - '**'
  generation.stream:
    defaults: {}
    required:
    - model
    - prompt
    takes:
    - model at 0
    - model=
    - prompt at 1
    - prompt=
    - '**'
  legacy GPTModel.from_pretrained:
    defaults:
      pretrained_model_name_or_path: None
    required:
    - model_provider
    takes:
    - model_provider at 1
    - model_provider=
    - pretrained_model_name_or_path at 2
    - pretrained_model_name_or_path=
  legacy GPTModel.generate:
    defaults:
      max_length: '128'
      stream: 'False'
    required:
    - input_ids
    takes:
    - input_ids at 1
    - input_ids=
    - max_length=
    - stream=
    - '**'
  megatron_npu:
  - Adaptation
  - MegatronNpuError
  - exec_adaptation
  mixed_layout.Encoder:
    __init__:
      defaults:
        seed: '1234'
      required:
      - name
      - config
      - build
      takes:
      - name at 0
      - name=
      - config at 1
      - config=
      - build at 2
      - build=
      - seed at 3
      - seed=
    forward:
      defaults: {}
      required:
      - x
      takes:
      - x at 1
      - x=
    get_extra_state:
      defaults: {}
      required: []
      takes: []
    set_extra_state:
      defaults: {}
      required:
      - state
      takes:
      - state at 1
      - state=
    train_with:
      defaults: {}
      required:
      - model
      - model_optimizer
      takes:
      - model at 1
      - model=
      - model_optimizer at 2
      - model_optimizer=
    zero_grad_buffer:
      defaults: {}
      required: []
      takes: []
  parallel_state:
  - get_expert_parallel_group
  - get_expert_parallel_rank
  - get_expert_parallel_world_size
training_flags:
  parsed:
  - --position-embedding-type alibi
  - --position-embedding-type deepseek4
  - --rotary-base 1e6
  - --rotary-base 500000.0
  - --rotary-base 100.5
  - --distributed-backend hccl
  - --distributed-backend npu:hccl,cpu:gloo
  - --tokenizer-type PretrainedFromHF
  - --tokenizer-type MagistralTokenizer
  - --moe-router-load-balancing-type softmax_topk
  - --moe-router-load-balancing-type pai_megatron_aux_loss
  - --moe-router-load-balancing-type sparsemixer_topk
  - --moe-router-score-function sqrtsoftplus
  - --optimization-level 0
  - --optimization-level 1
  - --optimization-level 2
  - --use-fused-rmsnorm
  - --no-use-fused-rmsnorm
  - --use-fused-swiglu
  - --no-use-fused-swiglu
  - --use-fused-rotary-pos-emb
  - --no-use-fused-rotary-pos-emb
  - --use-fused-cross-entropy
  - --no-use-fused-cross-entropy
  - --disable-ops attention
  - --disable-ops decoding
  - --disable-ops rms_norm
  - --disable-ops layer_norm
  - --disable-ops swiglu
  - --disable-ops gelu
  - --disable-ops rotary
  - --disable-ops softmax
  - --disable-ops adamw
  - --disable-ops grouped_matmul
  - --disable-ops permutation
  - --disable-ops mc2
  - --disable-ops npu_fusion_attention
  - --disable-ops npu_rms_norm
  - --disable-ops npu_rotary_mul
  - --disable-ops npu_swiglu
  - --disable-ops swiglu,rotary
  - --use-mc2
  - --no-use-mc2
  - --context-parallel-algo ulysses_cp_algo
  - --context-parallel-algo megatron_cp_algo
  - --context-parallel-algo kvallgather_cp_algo
  - --context-parallel-algo hybrid_cp_algo
  - --sliding-window 0
  - --sliding-window 8
  - --pre-tockens 65536
  - --next-tockens 0
  - --next-tockens 1
  - --shape-order SBH
  - --shape-order BSH
  - --shape-order BSND
  - --shape-order BNSD
  - --square-alibi-mask
  - --no-square-alibi-mask
  - --fill-neg-inf
  - --no-fill-neg-inf
  - --use-partial-rope
  - --no-use-partial-rope
  - --moe-permutation-async-comm
  - --no-moe-permutation-async-comm
  - --input-jitter
  - --no-input-jitter
  - --moe-train-capacity-factor 1
  - --moe-train-capacity-factor 2
  - --moe-train-capacity-factor 0.5
  - --expert-interval 1
  - --expert-interval 2
  - --noisy-gate-policy RSample
  - --enable-token-rearrange-opt
  - --no-enable-token-rearrange-opt
  - --num-layer-list 1,3
  - --use-deter-comp
  - --no-use-deter-comp
  - --post-norm
  - --no-post-norm
  - --embed-layernorm
  - --no-embed-layernorm
  - --input-embeds-norm
  - --no-input-embeds-norm
  - --embedding-multiplier-scale 1
  - --embedding-multiplier-scale 2
  - --embedding-multiplier-scale 0.5
  - --output-multiplier-scale 1
  - --output-multiplier-scale 2
  - --output-multiplier-scale 0.5
  - --add-rmsnorm-offset
  - --no-add-rmsnorm-offset
  - --geglu
  - --no-geglu
  - --gelu-tanh
  - --no-gelu-tanh
  - --add-dense-bias
  - --no-add-dense-bias
  - --skip-bias-add
  - --no-skip-bias-add
  - --valid-vocab-size 255
  - --lora-target-modules linear_qkv
  - --lora-target-modules linear_qkv dense
  - --lora-target-modules linear_fc1,linear_fc2
  - --lora-r 1
  - --lora-r 2
  - --lora-alpha 1
  - --lora-alpha 2
  - --lora-alpha 0.5
  - --lora-load text
  - --lora-modules-to-save text
  - --lora-modules-to-save two words
  - --lora-register-forward-hook word_embeddings input_layernorm
  - --fsdp2-config-path fsdp2.yaml
  - --use-fsdp1
  - --use-fsdp1 sharding_strategy=fsdp
  - --use-fsdp1 sharding_strategy=sdp
  - --use-fsdp1 sharding_strategy=no
  - --use-fsdp1 sharding_strategy=hybrid
  - --use-fsdp1 sharding_strategy=hybrid_zero2
  - --use-fsdp1 param_dtype=bf16
  - --use-fsdp1 param_dtype=fp16
  - --use-fsdp1 param_dtype=fp32
  - --use-fsdp1 param_dtype=tf32
  - --use-fsdp1 reduce_dtype=fp32
  - --use-fsdp1 reduce_dtype=bf16
  - --use-fsdp1 reduce_dtype=fp16
  - --use-fsdp1 forward_prefetch=false
  - --use-fsdp1 forward_prefetch=true
  - --use-fsdp1 backward_prefetch=backward_pre
  - --use-fsdp1 backward_prefetch=backward_post
  - --scale-grad
  - --no-scale-grad
  - --get-dist-model-load-from-pt
  - --no-get-dist-model-load-from-pt
  - --adaptive-clip-grad-norm
  - --adaptive-clip-grad-norm 0.5
  - --adaptive-clip-grad-norm 0
  - --enable-high-availability
  - --no-enable-high-availability
  - --enable-optimizer-state-local-copy
  - --no-enable-optimizer-state-local-copy
  - --clip-grad-async
  - --no-clip-grad-async
  - --ae-float32
  - --no-ae-float32
  - --infer-fa
  - --no-infer-fa
  - --hetero-parallel
  - --no-hetero-parallel
  - --hetero-parallel-cp
  - --no-hetero-parallel-cp
  - --module-layouts {"image_encoder":{"tp":1,"cp":2,"pp":1}}
  - --tokenizer-name-or-path text
  - --tokenizer-kwargs add_bos_token True
  - --tokenizer-kwargs add_bos_token True pad_token <pad>
  - --tokenizer-not-use-fast
  - --no-tokenizer-not-use-fast
  - --tokenizer-padding-side right
  - --tokenizer-padding-side left
  - --is-instruction-dataset
  - --no-is-instruction-dataset
  - --variable-seq-lengths
  - --no-variable-seq-lengths
  - --no-shared-storage
  - --peak-tflops 1
  - --peak-tflops 2
  - --peak-tflops 0.5
  - --profile-level level0
  - --profile-level level1
  - --profile-level level2
  - --profile-with-cpu
  - --no-profile-with-cpu
  - --profile-with-stack
  - --no-profile-with-stack
  - --profile-with-memory
  - --no-profile-with-memory
  - --profile-record-shapes
  - --no-profile-record-shapes
  - --profile-save-path text
  - --patch-config model.json
  - --trust-remote-code
  - --padded-vocab-size 1
  - --padded-vocab-size 2
  - --first-k-dense-replace 1
  - --first-k-dense-replace -1
  - --noop-layers 3
  - --noop-layers 0,3
  - --n-shared-experts 1
  - --n-shared-experts 2
  - --norm-topk-prob
  - --seq-aux
  - --router-gating-in-fp32
  - --rope-scaling-type llama3
  - --rope-scaling-type yarn
  - --rope-scaling-original-max-position-embeddings 1
  - --rope-scaling-original-max-position-embeddings 2
  - --beta-fast 1
  - --beta-fast 2
  - --beta-fast 0.5
  - --beta-slow 1
  - --beta-slow 2
  - --beta-slow 0.5
  - --rope-scaling-mscale 1
  - --rope-scaling-mscale 2
  - --rope-scaling-mscale 0.5
  - --rope-scaling-mscale-all-dim 1
  - --rope-scaling-mscale-all-dim 2
  - --rope-scaling-mscale-all-dim 0.5
  - --handler-name GeneralPretrainHandler
  - --workers 1
  - --workers 2
  - --json-keys text
  - --append-eod
  - --swap-optimizer
  - --reuse-fp32-param
  - --gemm-gradient-accumulation-fusion
  - --moe-alltoall-overlap-comm
  - --moe-fb-overlap
  - --use-ascend-coc
  - --coc-fused-kernel
  - --mla-fa-without-pad
  - --mtp-mem-efficient-logits
  - --enable-hf2mg-convert
  - --model-type-hf text
  - --enable-dsa-indexer
  - --index-topk 1
  - --index-topk 2
  - --indexer-loss-coeff 1
  - --indexer-loss-coeff 2
  - --indexer-loss-coeff 0.5
  - --use-sparse-flash-attn
  valid:
  - --position-embedding-type alibi
  - --rotary-base 1e6
  - --rotary-base 500000.0
  - --rotary-base 100.5
  - --distributed-backend hccl
  - --distributed-backend npu:hccl,cpu:gloo
  - --tokenizer-type PretrainedFromHF
  - --moe-router-load-balancing-type softmax_topk
  - --optimization-level 0
  - --optimization-level 1
  - --optimization-level 2
  - --use-fused-rmsnorm
  - --no-use-fused-rmsnorm
  - --use-fused-swiglu
  - --no-use-fused-swiglu
  - --use-fused-rotary-pos-emb
  - --no-use-fused-rotary-pos-emb
  - --use-fused-cross-entropy
  - --no-use-fused-cross-entropy
  - --disable-ops attention
  - --disable-ops decoding
  - --disable-ops rms_norm
  - --disable-ops layer_norm
  - --disable-ops swiglu
  - --disable-ops gelu
  - --disable-ops rotary
  - --disable-ops softmax
  - --disable-ops adamw
  - --disable-ops grouped_matmul
  - --disable-ops permutation
  - --disable-ops mc2
  - --disable-ops npu_fusion_attention
  - --disable-ops npu_rms_norm
  - --disable-ops npu_rotary_mul
  - --disable-ops npu_swiglu
  - --disable-ops swiglu,rotary
  - --use-mc2
  - --no-use-mc2
  - --context-parallel-algo ulysses_cp_algo
  - --context-parallel-algo megatron_cp_algo
  - --context-parallel-algo kvallgather_cp_algo
  - --context-parallel-algo hybrid_cp_algo
  - --sliding-window 0
  - --sliding-window 8
  - --pre-tockens 65536
  - --next-tockens 0
  - --next-tockens 1
  - --shape-order SBH
  - --shape-order BSH
  - --shape-order BSND
  - --shape-order BNSD
  - --square-alibi-mask
  - --no-square-alibi-mask
  - --fill-neg-inf
  - --no-fill-neg-inf
  - --no-use-partial-rope
  - --moe-permutation-async-comm
  - --no-moe-permutation-async-comm
  - --input-jitter
  - --no-input-jitter
  - --moe-train-capacity-factor 1
  - --moe-train-capacity-factor 2
  - --moe-train-capacity-factor 0.5
  - --expert-interval 1
  - --expert-interval 2
  - --noisy-gate-policy RSample
  - --enable-token-rearrange-opt
  - --no-enable-token-rearrange-opt
  - --num-layer-list 1,3
  - --use-deter-comp
  - --no-use-deter-comp
  - --post-norm
  - --no-post-norm
  - --embed-layernorm
  - --no-embed-layernorm
  - --input-embeds-norm
  - --no-input-embeds-norm
  - --embedding-multiplier-scale 1
  - --embedding-multiplier-scale 2
  - --embedding-multiplier-scale 0.5
  - --output-multiplier-scale 1
  - --output-multiplier-scale 2
  - --output-multiplier-scale 0.5
  - --add-rmsnorm-offset
  - --no-add-rmsnorm-offset
  - --geglu
  - --no-geglu
  - --gelu-tanh
  - --no-gelu-tanh
  - --add-dense-bias
  - --no-add-dense-bias
  - --skip-bias-add
  - --no-skip-bias-add
  - --valid-vocab-size 255
  - --lora-target-modules linear_qkv
  - --lora-target-modules linear_qkv dense
  - --lora-target-modules linear_fc1,linear_fc2
  - --lora-r 1
  - --lora-r 2
  - --lora-alpha 1
  - --lora-alpha 2
  - --lora-alpha 0.5
  - --lora-register-forward-hook word_embeddings input_layernorm
  - --fsdp2-config-path fsdp2.yaml
  - --use-fsdp1
  - --use-fsdp1 sharding_strategy=fsdp
  - --use-fsdp1 sharding_strategy=sdp
  - --use-fsdp1 sharding_strategy=no
  - --use-fsdp1 sharding_strategy=hybrid
  - --use-fsdp1 sharding_strategy=hybrid_zero2
  - --use-fsdp1 param_dtype=bf16
  - --use-fsdp1 param_dtype=fp16
  - --use-fsdp1 param_dtype=fp32
  - --use-fsdp1 param_dtype=tf32
  - --use-fsdp1 reduce_dtype=fp32
  - --use-fsdp1 reduce_dtype=bf16
  - --use-fsdp1 reduce_dtype=fp16
  - --use-fsdp1 forward_prefetch=false
  - --use-fsdp1 forward_prefetch=true
  - --use-fsdp1 backward_prefetch=backward_pre
  - --use-fsdp1 backward_prefetch=backward_post
  - --scale-grad
  - --no-scale-grad
  - --get-dist-model-load-from-pt
  - --no-get-dist-model-load-from-pt
  - --adaptive-clip-grad-norm
  - --adaptive-clip-grad-norm 0.5
  - --adaptive-clip-grad-norm 0
  - --enable-high-availability
  - --no-enable-high-availability
  - --enable-optimizer-state-local-copy
  - --no-enable-optimizer-state-local-copy
  - --clip-grad-async
  - --no-clip-grad-async
  - --ae-float32
  - --no-ae-float32
  - --infer-fa
  - --no-infer-fa
  - --hetero-parallel
  - --no-hetero-parallel
  - --hetero-parallel-cp
  - --no-hetero-parallel-cp
  - --module-layouts {"image_encoder":{"tp":1,"cp":2,"pp":1}}
  - --tokenizer-name-or-path text
  - --tokenizer-kwargs add_bos_token True
  - --tokenizer-kwargs add_bos_token True pad_token <pad>
  - --tokenizer-not-use-fast
  - --no-tokenizer-not-use-fast
  - --tokenizer-padding-side right
  - --tokenizer-padding-side left
  - --is-instruction-dataset
  - --no-is-instruction-dataset
  - --variable-seq-lengths
  - --no-variable-seq-lengths
  - --no-shared-storage
  - --peak-tflops 1
  - --peak-tflops 2
  - --peak-tflops 0.5
  - --profile-level level0
  - --profile-level level1
  - --profile-level level2
  - --profile-with-cpu
  - --no-profile-with-cpu
  - --profile-with-stack
  - --no-profile-with-stack
  - --profile-with-memory
  - --no-profile-with-memory
  - --profile-record-shapes
  - --no-profile-record-shapes
  - --profile-save-path text
  - --patch-config model.json
  - --trust-remote-code
  - --padded-vocab-size 1
  - --padded-vocab-size 2
  - --first-k-dense-replace 1
  - --first-k-dense-replace -1
  - --noop-layers 3
  - --noop-layers 0,3
  - --n-shared-experts 1
  - --n-shared-experts 2
  - --norm-topk-prob
  - --seq-aux
  - --router-gating-in-fp32
  - --rope-scaling-type llama3
  - --rope-scaling-mscale-all-dim 1
  - --handler-name GeneralPretrainHandler
  - --workers 1
  - --workers 2
  - --json-keys text
  - --append-eod
  - --swap-optimizer
  - --reuse-fp32-param
  - --gemm-gradient-accumulation-fusion
  - --moe-alltoall-overlap-comm
  - --moe-fb-overlap
  - --use-ascend-coc
  - --coc-fused-kernel
  - --mla-fa-without-pad
  - --mtp-mem-efficient-logits
