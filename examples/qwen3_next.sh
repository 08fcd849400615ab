#!/usr/bin/env bash
# Qwen3-Next 80B-A3B at 32K tokens, on 8 nodes of 8 devices. See launch.sh for the variables.
# It needs Megatron 0.19.
MODEL=(
  --num-layers 48 --hidden-size 2048 --ffn-hidden-size 5120 --num-attention-heads 16
  --group-query-attention --num-query-groups 2 --kv-channels 256 --qk-layernorm
  --attention-output-gate --apply-layernorm-1p
  --experimental-attention-variant gated_delta_net --linear-attention-freq 4
  --linear-num-key-heads 16 --linear-num-value-heads 32
  --linear-key-head-dim 128 --linear-value-head-dim 128 --linear-conv-kernel-dim 4
  --rotary-base 10000000 --rotary-percent 0.25 --norm-epsilon 1e-6
  --max-position-embeddings 262144 --padded-vocab-size 151936
  --num-experts 512 --moe-router-topk 10 --moe-ffn-hidden-size 512 --moe-aux-loss-coeff 0.001
  --moe-shared-expert-intermediate-size 512 --moe-shared-expert-gate --moe-router-dtype fp32
  --seq-length 32768 --global-batch-size $((16 * ${NNODES:-1}))
)
LAYOUT=(
  --tensor-model-parallel-size 2 --sequence-parallel --expert-tensor-parallel-size 1
  --pipeline-model-parallel-size 2
  --expert-model-parallel-size 32 --moe-grouped-gemm --moe-token-dispatcher-type alltoall
  --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
)
TUNED=("${LAYOUT[@]}")
source "$(dirname "$0")/launch.sh"
