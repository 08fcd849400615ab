#!/usr/bin/env bash
# Qwen3 30B-A3B. Its state needs two nodes of 8 devices, or one of 16. See launch.sh for the variables.
MODEL=(
  --num-layers 48 --hidden-size 2048 --ffn-hidden-size 6144 --num-attention-heads 32
  --group-query-attention --num-query-groups 4 --kv-channels 128 --qk-layernorm
  --rotary-base 1000000 --norm-epsilon 1e-6 --max-position-embeddings 40960 --padded-vocab-size 151936
  --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 768 --moe-aux-loss-coeff 0.001
  --moe-router-dtype fp32
)
TUNED=(
  --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 4
  --expert-model-parallel-size 8 --moe-grouped-gemm --moe-token-dispatcher-type alltoall
  --moe-fb-overlap --swap-optimizer
)
LAYOUT=(
  --pipeline-model-parallel-size 2 --expert-model-parallel-size 8
  --moe-grouped-gemm --moe-token-dispatcher-type alltoall
  --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
)
source "$(dirname "$0")/launch.sh"
